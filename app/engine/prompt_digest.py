"""Hashes of a prompt, by which a later prompt can be recognised without keeping any text."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from app.core.events import CacheMiss
from app.core.prompt import Boundary
from app.core.prompt_log import PromptRecord

Hashes = NDArray[np.uint64]

# A prefix is remembered at each multiple of this length, and at each message boundary.
BLOCK = 32
_PASSAGES = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(slots=True, eq=False)
class PromptDigest:
    """A prompt's hashes and, once it has been admitted, what the history made of them."""

    # The hash of the first `i` tokens is at index `i`.
    prefixes: Hashes
    # A few passages' hashes, which match wherever a passage stands, and where each one starts.
    passages: dict[int, int]
    boundaries: list[Boundary]
    # The length without the template's opening of the reply, which the next turn may not repeat.
    end: int
    miss: CacheMiss | None = field(default=None, init=False)
    record: PromptRecord | None = field(default=None, init=False)
    ahead_tokens: int = field(default=0, init=False)

    @classmethod
    def of(cls, tokens: list[int], boundaries: list[Boundary], owner: str) -> "PromptDigest":
        """Digests with different owners have nothing in common."""
        seed = int.from_bytes(hashlib.sha256(owner.encode()).digest()[:8], "little")
        ids: Hashes = np.array([0, *tokens], np.int64).astype(np.uint64)
        mixed = _mix(ids + np.uint64(seed))
        placed = _mix(np.arange(len(ids), dtype=np.uint64) ^ mixed)
        prefixes = _mix(np.cumsum(placed))
        start, end = (
            (boundaries[0].offset, boundaries[-1].offset) if boundaries else (0, len(tokens))
        )
        return cls(prefixes, _sample_passages(mixed[1 : end + 1], start), boundaries, end)

    @property
    def length(self) -> int:
        return len(self.prefixes) - 1

    @property
    def end_hash(self) -> int:
        return int(self.prefixes[self.end])

    def points(self) -> list[int]:
        """The lengths at which the prompt's prefixes are remembered."""
        return [
            *range(BLOCK, self.end, BLOCK),
            *(each.offset for each in self.boundaries),
            self.end,
        ]

    def boundary_before(self, position: int) -> Boundary | None:
        """The start of the message that holds this position. A raw prompt has none."""
        starts = self.boundaries[:-1]
        passed = (each for each in reversed(starts) if each.offset <= position)
        return next(passed, starts[0] if starts else None)


def _mix(values: Hashes) -> Hashes:
    values = (values ^ (values >> np.uint64(31))) * _ODD
    return (values ^ (values >> np.uint64(29))) * _ODD


def _sample_passages(hashes: Hashes, start: int) -> dict[int, int]:
    """The smallest hashes of all runs of 32 tokens, so that similar texts choose the same runs."""
    hashes = hashes[start:]
    if len(hashes) < BLOCK:
        return {}
    for width in (1, 2, 4, 8, 16):
        hashes = _mix(hashes[:-width]) + hashes[width:]
    smallest, offsets = (each[:_PASSAGES] for each in np.unique(hashes, return_index=True))
    return dict(zip(smallest.tolist(), (start + offsets).tolist(), strict=True))
