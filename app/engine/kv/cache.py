"""The KV cache manager: prefix reuse, eviction of idle prefixes, and spilling to disk."""

from collections.abc import Callable
from typing import Protocol

from app.engine.kv.prefix_tree import PrefixTree
from app.engine.runner import Runner, position_of

# Prefilling fewer tokens again is cheaper than a trip to the disk.
MIN_SPILL_TOKENS = 128
# Where idle cells slow every step, they are limited to this many plus a few of the longest idle
# prefix. So short chats cost little, and agents that take turns keep their conversations.
_IDLE_CELLS = 8192
_LONG_IDLE_PREFIXES = 4


class PrefixStore(Protocol):
    """Prefixes that were spilled, so that they outlive eviction and the worker itself."""

    def coverage(self, namespace: str, tokens: list[int]) -> int:
        """How many of these tokens the best entry would give."""

    def take(self, namespace: str, tokens: list[int]) -> tuple[list[int], memoryview] | None:
        """That entry's tokens and state, unless it turns out to be gone or damaged."""

    def put(self, namespace: str, tokens: list[int], save: Callable[[], memoryview]) -> None: ...


class KVCache:
    """Hands out slots, each with the longest prefix of its tokens that is already computed.

    A slot is free, held by a sequence, or idle: kept for its prefix until its room is needed.
    Every change goes to the runner and to the prefix tree together, so the two never disagree.
    """

    def __init__(
        self,
        runner: Runner,
        max_idle: int | None = None,
        store: PrefixStore | None = None,
        *,
        limits_idle_cells: bool = False,
    ) -> None:
        self._runner = runner
        self._store = store
        self.capacity = runner.capacity
        self.rewinds_freely = self.capacity.memory == "attention"
        self._max_idle = self.capacity.slots if max_idle is None else max_idle
        self._limits_idle_cells = limits_idle_cells
        self._tree = PrefixTree()
        self._free = set(range(self.capacity.slots))
        self._held: set[int] = set()
        # Least recently used first.
        self._idle: dict[int, None] = {}
        self.extend = self._tree.extend

    @property
    def used_cells(self) -> int:
        return self._tree.cells

    @property
    def active_cells(self) -> int:
        return self._tree.cells_of(self._held)

    def acquire(self, namespace: str, tokens: list[int]) -> tuple[int, int]:
        """Hold a slot with the longest usable prefix of `tokens`; gives the slot and its length."""
        source, length = self._best_match(namespace, tokens)
        if self._restore(namespace, tokens, length):
            source, length = self._best_match(namespace, tokens)
        if source is not None and self._should_take_over(source, length):
            del self._idle[source]
            self._held.add(source)
            self._rewind(source, tokens, length)
            return source, length
        if source in self._idle:
            self._touch(source)
        slot = self._open(namespace)
        self._held.add(slot)
        if source is not None:
            self._share(source, slot, tokens, length)
        return slot, length

    def release(self, slot: int) -> None:
        """Keep the slot as an idle prefix, unless another slot serves as well."""
        self._held.remove(slot)
        self._idle[slot] = None
        twin = self._twin(slot)
        if twin is not None or not self._tree.length(slot):
            self.discard(slot)
        if twin is not None and twin in self._idle:
            self._touch(twin)

    def discard(self, slot: int) -> None:
        self._held.discard(slot)
        self._idle.pop(slot, None)
        self._runner.rewind(slot, 0)
        self._tree.close(slot)
        self._free.add(slot)

    def try_rewind(self, slot: int, tokens: list[int], length: int) -> bool:
        """Cut a slot back to the first `length` of `tokens`, if its kind of memory allows."""
        possible = self._can_rewind(slot, tokens, length)
        if possible:
            self._rewind(slot, tokens, length)
        return possible

    def fork(self, slot: int, tokens: list[int]) -> int | None:
        """Hold a second slot with this one's present state, which is a prefix of `tokens`."""
        if len(self._held) == self.capacity.slots:
            return None
        fork = self._open(self._tree.namespace(slot))
        self._held.add(fork)
        self._share(slot, fork, tokens, self._tree.length(slot))
        return fork

    def common_prefix(self, namespace: str, tokens: list[int]) -> int:
        """The longest prefix that any slot has computed, whether or not it can be reused."""
        return max(self._tree.matches(namespace, tokens).values(), default=0)

    def make_room(self, cells: int) -> bool:
        while self._tree.cells + cells > self.capacity.cells:
            if not self.evict():
                return False
        return True

    def limit_idle(self) -> None:
        while len(self._idle) > self._max_idle or self._has_too_many_idle_cells():
            self.evict()

    def evict(self) -> bool:
        """Free the least recently used idle slot, if there is one."""
        slot = next(iter(self._idle), None)
        if slot is None:
            return False
        if not self.rewinds_freely or self._tree.private_cells(slot) >= MIN_SPILL_TOKENS:
            self._spill(slot)
        self.discard(slot)
        return True

    def spill_recent(self) -> None:
        """Save the most recently used prefixes, up to one cache's worth of them."""
        budget = self.capacity.cells
        for slot in reversed(self._idle):
            if self._tree.length(slot) <= budget and self._spill(slot):
                budget -= self._tree.length(slot)

    def _has_too_many_idle_cells(self) -> bool:
        if not self._limits_idle_cells:
            return False
        longest = max(map(self._tree.length, self._idle), default=0)
        return self.used_cells - self.active_cells > _IDLE_CELLS + _LONG_IDLE_PREFIXES * longest

    def _best_match(self, namespace: str, tokens: list[int]) -> tuple[int | None, int]:
        matches = self._tree.matches(namespace, tokens)
        # Among equals the shortest wins: it may be taken over whole.
        for slot in sorted(matches, key=lambda slot: (-matches[slot], self._tree.length(slot))):
            if self._can_rewind(slot, tokens, matches[slot]):
                return slot, matches[slot]
        return None, 0

    def _should_take_over(self, source: int, length: int) -> bool:
        if source not in self._idle:
            return False
        is_last_slot = not self._free and len(self._idle) == 1
        return is_last_slot or (self.rewinds_freely and self._tree.length(source) == length)

    def _twin(self, slot: int) -> int | None:
        """Another slot that can give everything that this one can."""
        length = self._tree.length(slot)
        for other in self._tree.holders(slot):
            if self.rewinds_freely or (other in self._idle and self._tree.length(other) == length):
                return other
        return None

    def _open(self, namespace: str) -> int:
        if not self._free:
            self.evict()
        # Recurrent models batch only neighbouring slots, so keep the numbers low and dense.
        slot = min(self._free)
        self._free.remove(slot)
        self._tree.open(slot, namespace)
        return slot

    def _touch(self, slot: int) -> None:
        self._idle[slot] = self._idle.pop(slot)

    def _can_rewind(self, slot: int, tokens: list[int], length: int) -> bool:
        return (
            self.rewinds_freely
            or length in (0, self._tree.length(slot))
            or self._runner.can_rewind(slot, position_of(tokens, length))
        )

    def _rewind(self, slot: int, tokens: list[int], length: int) -> None:
        if length < self._tree.length(slot):
            self._runner.rewind(slot, position_of(tokens, length))
            self._tree.rewind(slot, length)

    def _share(self, source: int, target: int, tokens: list[int], length: int) -> None:
        self._runner.share(source, target, position_of(tokens, length))
        self._tree.share(source, target, length)

    def _spill(self, slot: int) -> bool:
        if self._store is None or self._tree.length(slot) < MIN_SPILL_TOKENS:
            return False
        namespace, tokens = self._tree.namespace(slot), self._tree.tokens(slot)
        gain = len(tokens) - self._store.coverage(namespace, tokens)
        # A checkpoint is worth keeping beside a longer entry, which cannot be cut back to it.
        if gain < (MIN_SPILL_TOKENS if self.rewinds_freely else 1):
            return False
        self._store.put(namespace, tokens, lambda: self._runner.save(slot))
        return True

    def _restore(self, namespace: str, tokens: list[int], resident: int) -> bool:
        """Bring back a stored prefix that beats the resident one. True if any slot changed."""
        worthwhile = resident + MIN_SPILL_TOKENS
        if not self._store or len(tokens) < worthwhile:
            return False
        if self._store.coverage(namespace, tokens) < worthwhile:
            return False
        entry = self._store.take(namespace, tokens)
        if entry is None or self.active_cells + len(entry[0]) > self.capacity.cells:
            return False
        stored, state = entry
        self.make_room(len(stored))
        slot = self._open(namespace)
        if self._runner.restore(slot, state):
            self._tree.extend(slot, stored)
            self._idle[slot] = None
        else:
            self.discard(slot)
        return True
