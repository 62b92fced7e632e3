"""What the engine asks of a model, and the plain data that it asks with."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
# Attention can be cut back anywhere, a sliding window only while it is still there, and
# recurrent state (hybrid models' too) never.
MemoryType = Literal["attention", "sliding_window", "recurrent"]

# An image stands in a token list as negative ids, one for each cell. Under M-RoPE it has more
# cells than positions, and the surplus cells have this id.
UNPOSITIONED = -1


class NoRoomError(Exception):
    """The batch was refused and memory is unchanged."""


class StepError(Exception):
    """The batch failed part-way, so its sequences' memory cannot be trusted."""


class Media(Protocol):
    """An encoded part of an image. It is read whole or not at all."""

    @property
    def ids(self) -> list[int]: ...


@dataclass(slots=True)
class Feed:
    """Tokens to append to one slot."""

    slot: int
    position: int
    tokens: list[int]
    # Logits are wanted for this many of the last tokens.
    outputs: int


@dataclass(frozen=True, slots=True)
class Capacity:
    cells: int
    slots: int
    batch_tokens: int
    outputs: int
    memory: MemoryType


class Runner(Protocol):
    """A model and its memory: numbered slots that may share cells."""

    @property
    def capacity(self) -> Capacity: ...

    def run(self, feeds: list[Feed]) -> Logits:
        """One row for each output, in order. The rows may be edited, and last until the next."""

    def run_media(self, slot: int, position: int, media: Media) -> None: ...

    def use_adapter(self, name: str | None) -> None: ...

    def can_rewind(self, slot: int, position: int) -> bool:
        """Whether the slot would be whole if everything from `position` on were removed."""

    def share(self, source: int, target: int, position: int) -> None:
        """Give an empty slot the source's cells before `position`, without copying them."""

    def rewind(self, slot: int, position: int) -> None:
        """Remove everything from `position` on. Rewinding to 0 is always possible."""

    def save(self, slot: int) -> memoryview: ...

    def restore(self, slot: int, state: memoryview) -> bool: ...


def position_of(tokens: list[int], count: int) -> int:
    """The position that follows the first `count` tokens."""
    return count - tokens[:count].count(UNPOSITIONED)
