"""Explains a cache miss by comparing a prompt with the hashes of earlier ones.

A later prompt is recognised by those hashes, so no text is kept.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from app.core.events import CacheMiss, MissCause, PromptSource
from app.core.prompt import Boundary, PromptRecord

Hashes = NDArray[np.uint64]

# A prefix is remembered at each multiple of this length, and at each message boundary.
BLOCK = 32
_PASSAGES = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)

# Each is one turn of a conversation, or a part of one that a request interrupted.
_MOST_RUNS = 64

# Two generations of this many hashes cover a few million tokens, in about 10 MB.
_GENERATION = 2**16
# Sharing and checkpoints stop up to this many tokens short, which is not worth a report.
_SLACK = 8
# A prompt is like a known one if this share of its passages has been seen.
_KNOWN_PASSAGES = 0.25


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
    # The history sets `ahead` and `miss`, and the request's first pass sets `cached`.
    source: PromptSource = field(default_factory=PromptSource, init=False)
    record: PromptRecord | None = field(default=None, init=False)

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


@dataclass(slots=True, eq=False)
class _Run:
    """Tokens that were prefilled in one go, as the hashes of the prefixes that end at them."""

    start: int
    hashes: Hashes
    # It reaches the end of the predicted prompt.
    is_last: bool


class AheadLog:
    """Remembers which tokens were prefilled ahead, until a prompt comes that has them.

    It goes by hashes and not by slots, so that a trip to the disk does not lose the count.
    """

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=_MOST_RUNS)

    def add(self, prompt: PromptDigest, start: int, end: int) -> None:
        if end > start:
            hashes = prompt.prefixes[start + 1 : end + 1].copy()
            self._runs.append(_Run(start, hashes, end == prompt.length))

    def claim(self, prompt: PromptDigest, cached: int) -> tuple[int, bool]:
        """How many of the `cached` tokens were prefilled ahead, and whether a whole prediction was.

        Each token is claimed once. One that the cache has lost since is forgotten.
        """
        used, is_whole = 0, False
        for run in list(self._runs):
            own = prompt.prefixes[run.start + 1 :][: len(run.hashes)]
            if not len(own) or own[0] != run.hashes[0]:
                continue
            common = int(np.count_nonzero(own == run.hashes[: len(own)]))
            used += max(0, min(common, cached - run.start))
            run.start, run.hashes = run.start + common, run.hashes[common:]
            if not len(run.hashes):
                self._runs.remove(run)
                is_whole |= run.is_last and cached >= run.start
        return used, is_whole


class _Seen(NamedTuple):
    """What is known of a prefix."""

    # The cause to report if the cache lacks it.
    if_missing: MissCause
    # A conversation stopped here, so a prompt that goes on from here has only grown.
    is_end: bool = False


class PromptHistory:
    """The prefixes that the model has been given. `earlier` are those of its earlier workers."""

    def __init__(self, earlier: Iterable[PromptRecord] = ()) -> None:
        self._recent: dict[int, _Seen] = {}
        self._older: dict[int, _Seen] = {}
        # Kept apart, since no client has sent these prompts.
        self.ahead = AheadLog()
        for record in earlier:
            self._remember(record, "unloaded")

    def admit(self, prompt: PromptDigest, *, cached: int, matched: int, reusable: int) -> None:
        """Set the prompt's `source` and `record`, and remember it.

        The cache gave `cached` tokens of the `reusable` ones. It holds `matched`, which is more
        where it has the tokens but no checkpoint to resume from.
        """
        known, seen = self._longest_known(prompt)
        ahead, is_foreseen = self.ahead.claim(prompt, cached)
        missed = prompt.length - cached
        if ahead and cached > known:
            # Work ahead makes a change cheaper, and does not move it.
            cached = matched = max(known, cached - ahead)
        miss = not is_foreseen and self._explain(prompt, known, seen, cached, matched, reusable)
        prompt.source = replace(
            prompt.source, ahead=ahead, miss=replace(miss, tokens=missed) if miss else None
        )
        # Naming `known` again clears its `is_end`, now that the conversation has gone past it.
        prefixes = prompt.prefixes[[at for at in (known, *prompt.points()) if at]]
        hashes = prefixes.tobytes() + array("Q", prompt.passages).tobytes()
        prompt.record = PromptRecord(hashes, prompt.end_hash)
        self._remember(prompt.record, "evicted")

    def abandon(self, prompt: PromptDigest, computed: int) -> None:
        """Note that the rest of a prompt was never prefilled, so nothing can have evicted it."""
        for at in prompt.points():
            if at > computed:
                self._recent[int(prompt.prefixes[at])] = _Seen("new", at == prompt.end)

    def _explain(
        self,
        prompt: PromptDigest,
        known: int,
        seen: _Seen,
        cached: int,
        matched: int,
        reusable: int,
    ) -> CacheMiss | None:
        new = CacheMiss("new", cached)
        if not seen.is_end and cached >= known + BLOCK:
            # Only the cache knows this conversation, as after a restart with a kept spill store.
            return None if cached >= prompt.length - cached else new
        # The hashes place a change within a block, and the cache's tokens place it exactly.
        position = matched if known < matched < known + BLOCK else known
        has_grown = seen.is_end or position >= min(prompt.end, prompt.length - 1)
        if not has_grown and not self._is_like_known(prompt, position):
            return new
        boundary = None if has_grown else prompt.boundary_before(position)
        resumable = known if seen.is_end else boundary.offset if boundary else position
        expected = min(resumable, position, reusable, prompt.end)
        lost = expected - cached
        # Where a conversation has both changed and been lost, the costlier of the two is named.
        if lost > _SLACK and (has_grown or lost > prompt.length - position):
            cause = "no_checkpoint" if matched >= expected else seen.if_missing
            return CacheMiss(cause, cached)
        if has_grown:
            return None
        # Chats open with the same instructions, so sharing those makes no known conversation.
        if boundary and boundary.is_first_turn and not self._is_familiar(prompt, position):
            return new
        return CacheMiss("changed", position, boundary.message if boundary else None)

    def _longest_known(self, prompt: PromptDigest) -> tuple[int, _Seen]:
        prefixes = prompt.prefixes
        blocks = range(BLOCK, len(prefixes), BLOCK)
        start = BLOCK * bisect_left(blocks, True, key=lambda at: not self._find(int(prefixes[at])))
        for offset, prefix in reversed(list(enumerate(prefixes[start : start + BLOCK].tolist()))):
            if seen := self._find(prefix):
                return start + offset, seen
        return 0, _Seen("new")

    def _is_like_known(self, prompt: PromptDigest, position: int) -> bool:
        """Whether more is familiar than the words with which the template opens every prompt."""
        starts = [each.offset for each in prompt.boundaries] or [0, prompt.end]
        shares_first_message = len(starts) > 2 and position >= starts[1]
        shares_half = position - starts[0] >= max(_SLACK, prompt.end - position)
        return shares_first_message or shares_half or self._is_familiar(prompt, 0)

    def _is_familiar(self, prompt: PromptDigest, start: int) -> bool:
        """Whether the text from `start` on has been seen, at any position."""
        seen = [bool(self._find(each)) for each, at in prompt.passages.items() if at >= start]
        return sum(seen) > _KNOWN_PASSAGES * len(seen)

    def _find(self, key: int) -> _Seen | None:
        return self._recent.get(key) or self._older.get(key)

    def _remember(self, record: PromptRecord, if_missing: MissCause) -> None:
        if len(self._recent) > _GENERATION:
            self._recent, self._older = {}, self._recent
        self._recent.update(dict.fromkeys(array("Q", record.hashes), _Seen(if_missing)))
        self._recent[record.end] = _Seen(if_missing, is_end=True)
