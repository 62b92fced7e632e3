"""Checkpoints in host memory, for models whose state cannot be rewound.

A checkpoint holds only the sliding windows or the recurrent state at one length. The attention
cells before that length stay in the KV cache, so it is usable for as long as a slot holds them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

_MIN_SPACING = 64
# Copying this many bytes from a GPU takes about as long as prefilling one token.
_BYTES_PER_TOKEN = 2**19
# How many are assumed to fit, until the first one shows their size.
_ASSUMED_COUNT = 16
_DEFAULT_BYTES = 2**31
# In uses.
_LONG_AGO = 2**32


def checkpoint_budget(configured: int | None, free_host_bytes: int) -> int:
    """The host memory that one model's checkpoints may take."""
    return min(_DEFAULT_BYTES, free_host_bytes // 4) if configured is None else configured


@dataclass(slots=True)
class _SlotCheckpoints:
    """One slot's states by length. Slots that share a prefix share its state objects."""

    states: dict[int, memoryview] = field(default_factory=dict)
    # The lengths from which the conversation is likeliest to be resumed.
    anchors: Collection[int] = ()
    last_use: int = 0


class Checkpoints:
    """Each slot's checkpoints. Beyond `max_bytes`, those that would save the least are dropped.

    With `free_host_bytes`, they also give way to whatever takes the host's memory later.
    """

    def __init__(self, max_bytes: int, free_host_bytes: Callable[[], int] | None = None) -> None:
        self._max_bytes = max_bytes
        self._free_host_bytes = free_host_bytes
        self._slots: dict[int, _SlotCheckpoints] = {}
        self._largest = 0
        self._uses = 0

    @property
    def bytes(self) -> int:
        return sum(map(len, self._states().values()))

    @property
    def most(self) -> int:
        """How many checkpoints the budget holds."""
        if not self._largest:
            return _ASSUMED_COUNT if self._max_bytes else 0
        return self._max_bytes // self._largest

    @property
    def spacing(self) -> int:
        """The fewest tokens that a checkpoint must save in order to repay its copy."""
        return max(_MIN_SPACING, self._largest // _BYTES_PER_TOKEN)

    def of(self, slot: int) -> Mapping[int, memoryview]:
        return self._slots[slot].states if slot in self._slots else {}

    def before(self, slot: int, limit: int) -> int:
        """The length of the slot's longest checkpoint up to `limit`, or 0."""
        return max((length for length in self.of(slot) if length <= limit), default=0)

    def anchor(self, slot: int, lengths: Collection[int]) -> None:
        """Note that a request uses the slot, and which of its checkpoints to keep longest."""
        self._uses += 1
        own = self._own(slot)
        own.anchors, own.last_use = lengths, self._uses

    def demote(self, slot: int) -> None:
        """Make the checkpoints that only this slot has the first to be dropped."""
        self._own(slot).last_use = -_LONG_AGO

    def add(self, slot: int, length: int, state: memoryview) -> bool:
        """False if the state is larger than the whole budget."""
        self._largest = max(self._largest, len(state))
        if not 0 < len(state) <= self._max_bytes:
            return False
        self._own(slot).states[length] = state
        limit = self._max_bytes
        if self._free_host_bytes:
            share = checkpoint_budget(None, self._free_host_bytes() + self.bytes)
            limit = min(limit, max(share, len(state)))
        while self.bytes > limit:
            self._drop_least_useful()
        return True

    def share(self, source: int, target: int, limit: int) -> None:
        if shared := {at: state for at, state in self.of(source).items() if at <= limit}:
            own = self._own(target)
            own.states |= shared
            own.anchors = own.anchors or self._slots[source].anchors

    def rewind(self, slot: int, limit: int) -> None:
        if own := self._slots.get(slot):
            own.states = {at: state for at, state in own.states.items() if at <= limit}

    def close(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def _own(self, slot: int) -> _SlotCheckpoints:
        return self._slots.setdefault(slot, _SlotCheckpoints(last_use=self._uses))

    def _states(self) -> dict[int, memoryview]:
        return {id(state): state for own in self._slots.values() for state in own.states.values()}

    def _drop_least_useful(self) -> None:
        worth: defaultdict[int, float] = defaultdict(float)
        for own in self._slots.values():
            for state, saving in _expected_savings(own):
                age = 1 + self._uses - own.last_use
                worth[id(state)] = max(worth[id(state)], saving / age)
        victim = min(worth, key=worth.__getitem__)
        for own in self._slots.values():
            own.states = {at: state for at, state in own.states.items() if id(state) != victim}


def _expected_savings(own: _SlotCheckpoints) -> Iterator[tuple[memoryview, float]]:
    """The tokens that each state saves, times the chance that a request resumes from it.

    An edit is taken to be likelier near the end, so checkpoints thin out towards the start.
    """
    end = max([*own.states, *own.anchors], default=0)
    previous = previous_anchor = 0
    for length, state in sorted(own.states.items()):
        if length in own.anchors:
            yield state, length - previous_anchor
            previous_anchor = length
        else:
            yield state, (length - previous) * _MIN_SPACING / (_MIN_SPACING + end - previous)
        previous = length
