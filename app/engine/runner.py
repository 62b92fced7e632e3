"""The interfaces through which the engine uses a model: its passes, KV cache and tokens."""

import copy
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from app.core.errors import InvalidRequestError

Logits = NDArray[np.float32]
# Attention can be cut back anywhere, a sliding window only while it is still there, and
# recurrent state (hybrid models' too) never.
MemoryType = Literal["attention", "sliding_window", "recurrent"]

# An image stands in a token list as negative ids, one for each cell. Under M-RoPE it has more
# cells than positions, and the surplus cells have this id.
UNPOSITIONED = -1
SHORTLIST_TOKENS = 128


class NoRoomError(Exception):
    """The batch was refused and memory is unchanged."""

    def __init__(self) -> None:
        super().__init__("there is no room in the KV cache")


class StepError(Exception):
    """The batch failed part-way, so its sequences' memory cannot be trusted."""


class Media(Protocol):
    """An encoded part of an image. It is prefilled whole or not at all."""

    @property
    def ids(self) -> list[int]: ...


@dataclass(slots=True)
class BatchEntry:
    """One sequence's part of a batch: the tokens to append to its slot."""

    slot: int
    position: int
    tokens: list[int]
    # Logits are wanted for this many of the last tokens.
    outputs: int


@dataclass(frozen=True, slots=True)
class Capacity:
    """The limits of a loaded model."""

    # A cell of the KV cache holds one token.
    cells: int
    # A slot is a llama.cpp sequence id.
    slots: int
    # The most tokens, and rows of logits, in one batch.
    batch_tokens: int
    outputs: int
    memory: MemoryType
    # Recurrent state is also kept as it was this many tokens before the end of a short entry.
    snapshots: int = 0
    micro_batch_tokens: int = 0
    # Whether the entries of one batch may differ in length.
    takes_ragged: bool = True

    def can_roll_back(self, entries: int, width: int) -> bool:
        """Whether snapshots cover all but the first token of so many equally long entries.

        They must all be in one micro-batch. Between two, llama.cpp may move a state and leave its
        snapshots behind.
        """
        return width <= self.snapshots + 1 and entries * width <= self.micro_batch_tokens


class Runner(Protocol):
    """A model and its KV cache, in which numbered slots may share cells."""

    @property
    def capacity(self) -> Capacity: ...

    def launch(self, entries: list[BatchEntry]) -> None:
        """Start a forward pass. A GPU may still be computing it when this returns."""

    def launch_media(self, slot: int, position: int, media: Media) -> None:
        """Start a forward pass over one part of an image. It has no outputs."""

    def collect(self) -> Logits:
        """Wait for the pass, and return a row of logits for each output, in order.

        The caller may edit the rows, which stay valid until the next launch.
        """

    def use_adapter(self, name: str | None) -> None: ...

    def can_rewind(self, slot: int, position: int) -> bool:
        """Whether the slot would be whole if everything from `position` on were removed."""

    def share(self, source: int, target: int, position: int) -> None:
        """Give an empty slot the source's cells before `position`, without copying them."""

    def rewind(self, slot: int, position: int) -> None:
        """Remove everything from `position` on. Rewinding to 0 is always possible."""

    def clear(self) -> None:
        """Empty every slot, and zero the cells. A NaN reaches attention even from a free cell."""

    def save(self, slot: int) -> memoryview: ...

    def restore(self, slot: int, state: memoryview) -> bool: ...

    def state_size(self, slot: int) -> int:
        """The bytes that `save` would return."""

    def save_partial(self, slot: int) -> memoryview:
        """Only the part of the slot's state that cannot be rewound: windows and recurrent state."""

    def restore_partial(self, slot: int, state: memoryview) -> bool:
        """Put that part back. The slot must then be rewound to where it was saved, or else to 0."""


class Shortlists(NamedTuple):
    """What a device has found out about each row of a pass's logits."""

    # The tokens with the highest logits, in no order.
    ids: NDArray[np.int32]
    # These show a NaN, on which a device's ranking cannot be trusted.
    sums: Logits


class Shortlister(Protocol):
    """Adds `Shortlists` to a runner's passes, which spares the host from reading whole rows."""

    # For the next pass. One of the same shape as the last may keep to the last one's choice.
    is_wanted: bool

    def collect(self, rows: int) -> Shortlists | None:
        """Those of the pass that has just been collected with so many rows, if it has them."""


class DraftHead(Protocol):
    """A part of a model that guesses its next tokens. Its runner keeps it up to date."""

    def draft(self, entries: list[BatchEntry], count: int) -> list[list[int]]:
        """Up to `count` tokens to follow each entry, which is a slot's one uncomputed token."""


def is_poisoned(rows: Logits) -> bool:
    """Whether a NaN arose inside the model. It then fills a whole row, so a few logits show it.

    The CPU's kernels for K-quants round it to zero, so a row of zeros counts too.
    """
    # Every pass comes here, and for so few numbers Python is faster than numpy.
    if all(sum(map(abs, few)) > 0 for few in rows[:, :: max(1, rows.shape[1] // 4)].tolist()):
        return False
    # Unused tokens may have logits of zero, and reading every row takes as long as sampling it.
    sample = rows[:, :: max(1, rows.shape[1] // 256)]
    if np.abs(sample).max(axis=1).min(initial=1) > 0:
        return False
    return bool(np.isnan(sample).any() or not rows.any(axis=1).all())


def position_of(tokens: list[int], count: int) -> int:
    """The position that follows the first `count` tokens."""
    return count - tokens[:count].count(UNPOSITIONED)


class Vocabulary(Protocol):
    """A model's tokens: their bytes, and which of them are special."""

    size: int
    end_ids: frozenset[int]
    # Control and marker tokens.
    special_ids: frozenset[int]
    # Tokens that the model's authors say must never be sampled.
    suppressed_ids: tuple[int, ...]
    newline_id: int | None

    def piece(self, token: int) -> bytes: ...

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens that spell exactly this text in the middle of a reply, control tokens included."""

    def grammar_tokenizer(self) -> LLTokenizer: ...


def ending_at(vocabulary: Vocabulary, end_ids: frozenset[int]) -> Vocabulary:
    """One job's view of a vocabulary, in which these are end tokens too."""
    if end_ids:
        vocabulary = copy.copy(vocabulary)
        vocabulary.end_ids |= end_ids
    return vocabulary


def check_ids(ids: list[int] | tuple[int, ...], size: int, param: str) -> None:
    """llama.cpp aborts on an id outside the vocabulary, or fails the batch for everyone."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"'{param}' has the token id {token}; this model's ids are 0 to {size - 1}.",
                param=param,
            )
