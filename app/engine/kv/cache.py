"""The KV cache manager: prefix reuse, eviction of idle prefixes, and spilling to disk."""

import time
from collections.abc import Callable, Iterable

from app.core.jobs import PERSON_PAUSE_SECONDS
from app.core.prompt import PromptRecord
from app.engine.kv.checkpoints import Checkpoints
from app.engine.kv.misses import PromptHistory
from app.engine.kv.prefix_tree import PrefixTree
from app.engine.kv.store import PrefixStore, SavedPrefix
from app.engine.runner import Runner, position_of

# Prefilling fewer tokens again is cheaper than a trip to the disk.
MIN_SPILL_TOKENS = 128
# Where idle cells slow every step, they are limited to this many plus a few of the longest idle
# prefix. So short chats cost little, and agents that take turns keep their conversations.
_IDLE_CELLS = 8192
_LONG_IDLE_PREFIXES = 4
# A prompt shorter than this many checkpoint spacings forks a slot, which copies nothing.
_SPACINGS_FOR_HOST = 4
# Shared cells are saved once for each prefix, so saving all of a cache can take more than its size.
_CACHES_SAVED_AT_UNLOAD = 2
# A person may be back within this long. Background work's prefixes count as that much older.
_PAUSE_NANOSECONDS = PERSON_PAUSE_SECONDS * 10**9
# The time of last use that puts a prefix first in line for eviction, here and on the disk.
_SUPERSEDED = 0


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
        checkpoint_bytes: int = 0,
        free_host_bytes: Callable[[], int] | None = None,
        earlier_prompts: Iterable[PromptRecord] = (),
    ) -> None:
        self._runner = runner
        self._store = store
        self.capacity = runner.capacity
        self.rewinds_freely = self.capacity.memory == "attention"
        self._max_idle = self.capacity.slots if max_idle is None else max_idle
        self._limits_idle_cells = limits_idle_cells
        self._tree = PrefixTree()
        self._free = set(range(self.capacity.slots))
        self.held: set[int] = set()
        # The time of each one's last use.
        self._idle: dict[int, int] = {}
        # The slots that were last held for background work.
        self._background: set[int] = set()
        # For idle slots, the hash of the prompt whose reply or work ahead left them.
        self._left_by: dict[int, int | None] = {}
        # The slots that are held for work ahead, each with its conversation's last use.
        self._ahead: dict[int, int] = {}
        self.checkpoints = Checkpoints(checkpoint_bytes, free_host_bytes)
        # What follows each change to a slot. Attention needs no checkpoints.
        self._mirrors = (self._tree,) if self.rewinds_freely else (self._tree, self.checkpoints)
        self.history = PromptHistory(earlier_prompts)
        self.extend, self.cells_of = self._tree.extend, self._tree.cells_of

    @property
    def used_cells(self) -> int:
        return self._tree.cells

    @property
    def active_cells(self) -> int:
        return self._tree.cells_of(self.held)

    def recently_used(self) -> list[int]:
        """The idle slots of people who may soon go on, newest first."""
        since = time.time_ns() - _PAUSE_NANOSECONDS
        return [slot for slot in self._newest_first() if self._idle[slot] > since]

    def slots_left_by(self, prompt: int) -> set[int]:
        """The idle slots that the reply to the prompt with this hash, or its work ahead, left."""
        return {slot for slot in self._idle if self._left_by.get(slot) == prompt}

    def best_match(self, namespace: str, tokens: list[int]) -> tuple[int | None, int]:
        """The slot that can give the most of `tokens`, and how many it can give."""
        matches = self._tree.matches(namespace, tokens)
        best: tuple[int | None, int] = (None, 0)
        # Among equals the shortest wins: it may be taken over whole.
        for slot in sorted(matches, key=lambda slot: (-matches[slot], self._tree.length(slot))):
            length = matches[slot]
            if length <= best[1]:
                break
            if not self.can_rewind(slot, tokens, length):
                length = self.checkpoints.before(slot, length)
            if length > best[1]:
                best = slot, length
        return best

    def acquire(
        self, namespace: str, tokens: list[int], restores: bool = True, *, background: bool = False
    ) -> tuple[int, int]:
        """Hold a slot with the longest usable prefix of `tokens`; gives the slot and its length."""
        source, length = self.best_match(namespace, tokens)
        if restores and self._restore(namespace, tokens, length, background):
            source, length = self.best_match(namespace, tokens)
        if source is not None and self._should_take_over(source, length):
            del self._idle[source]
            slot = source
        else:
            if source in self._idle:
                self._touch(source, _now(background))
            slot = self._open(namespace, sparing=source)
        self._hold(slot, background)
        return slot, 0 if source is None else self._resume(source, slot, tokens, length)

    def acquire_ahead(self, after: int, namespace: str, tokens: list[int]) -> tuple[int, int]:
        """Like `acquire`, but it is no use of any prefix, and never waits for the disk.

        The new slot takes the place of the earlier prompt's slots in the order of eviction.
        """
        own = self.slots_left_by(after)
        last_use = max((self._idle[slot] for slot in own), default=_SUPERSEDED)
        self._idle |= dict.fromkeys(own, _SUPERSEDED)
        source, length = self.best_match(namespace, tokens)
        is_whole = source is not None and self._tree.length(source) == length
        is_spare = source in own and (is_whole or not self._free)
        if source is not None and (is_spare or self._should_take_over(source, length)):
            if not is_whole:
                self._spill(source)
            slot, last_use = source, max(last_use, self._idle.pop(source))
        else:
            slot = self._open(namespace, sparing=source)
        if not self.rewinds_freely:
            for superseded in own & self._idle.keys():
                self.checkpoints.demote(superseded)
        self._hold(slot, background=True)
        self._ahead[slot] = last_use
        return slot, 0 if source is None else self._resume(source, slot, tokens, length)

    def release(self, slot: int, left_by: int | None = None) -> None:
        """Keep the slot as an idle prefix, unless another slot serves as well."""
        self.held.remove(slot)
        used = self._ahead.pop(slot, _now(slot in self._background))
        self._touch(slot, used)
        self._left_by[slot] = left_by
        twin = self._twin(slot)
        if twin is not None and not self.rewinds_freely:
            self.checkpoints.share(slot, twin, self._tree.length(slot))
        if twin is not None or not self._tree.length(slot):
            self.discard(slot)
        if twin is not None and twin in self._idle:
            self._touch(twin, used)

    def discard(self, slot: int) -> None:
        self.held.discard(slot)
        for each in self._idle, self._left_by, self._ahead:
            each.pop(slot, None)
        self._runner.rewind(slot, 0)
        for mirror in self._mirrors:
            mirror.close(slot)
        self._free.add(slot)

    def can_rewind(self, slot: int, tokens: list[int], length: int) -> bool:
        return (
            self.rewinds_freely
            or length in (0, self._tree.length(slot))
            or self._runner.can_rewind(slot, position_of(tokens, length))
        )

    def rewind(self, slot: int, tokens: list[int], length: int) -> None:
        """Cut a slot back if it `can_rewind`, or has a snapshot or a restored checkpoint there."""
        if length < self._tree.length(slot):
            self._runner.rewind(slot, position_of(tokens, length))
            for mirror in self._mirrors:
                mirror.rewind(slot, length)

    def fork(self, slot: int, tokens: list[int]) -> int | None:
        """Hold a second slot with this one's present state, which is a prefix of `tokens`."""
        if len(self.held) == self.capacity.slots:
            return None
        fork = self._open(self._tree.namespace(slot))
        self._hold(fork, slot in self._background)
        self._share(slot, fork, tokens, self._tree.length(slot))
        return fork

    def checkpoints_on_host(self, prompt_length: int) -> bool:
        """Whether such a prompt's checkpoints go to host memory, and therefore take no slot."""
        checkpoints = self.checkpoints
        return checkpoints.most > 0 and prompt_length >= _SPACINGS_FOR_HOST * checkpoints.spacing

    def checkpoint(self, slot: int, tokens: list[int]) -> None:
        """Keep the slot's present state, a prefix of `tokens`, for later prompts to resume from."""
        if self.checkpoints_on_host(len(tokens)) and self.checkpoints.add(
            slot, self._tree.length(slot), self._runner.save_partial(slot)
        ):
            return
        # A fork may evict a conversation, which is worth more than a prediction's checkpoint.
        if slot not in self._ahead and (fork := self.fork(slot, tokens)) is not None:
            self.release(fork)

    def common_prefix(self, namespace: str, tokens: list[int]) -> int:
        """The longest prefix in any slot or in the store, whether or not it can be reused."""
        stored = self._store.common_prefix(namespace, tokens) if self._store else 0
        return max([stored, *self._tree.matches(namespace, tokens).values()])

    def prefetch(self, namespace: str, tokens: list[int]) -> bool:
        """Start reading what `acquire` would restore. True once it would not wait for the disk."""
        if not self._store or len(tokens) < MIN_SPILL_TOKENS:
            return True
        _, resident = self.best_match(namespace, tokens)
        is_wanted = self._store_beats(namespace, tokens, resident)
        return not is_wanted or self._store.prefetch(namespace, tokens)

    def cancel_prefetch(self) -> None:
        if self._store:
            self._store.cancel_prefetch()

    def make_room(self, cells: int) -> bool:
        while self._tree.cells + cells > self.capacity.cells:
            if not self.evict():
                return False
        return True

    def limit_idle(self) -> None:
        while len(self._idle) > self._max_idle or self._has_too_many_idle_cells():
            self.evict()

    def evict(self, sparing: int | None = None) -> bool:
        """Free the least recently used idle slot, if there is one."""
        others = (slot for slot in self._idle if slot != sparing)
        slot = min(others, key=self._idle.__getitem__, default=None)
        if slot is None:
            return False
        if not self._resumes_anywhere(slot) or self._tree.private_cells(slot) >= MIN_SPILL_TOKENS:
            self._spill(slot)
        self.discard(slot)
        return True

    def spill_recent(self) -> None:
        """Save the most recently used prefixes, newest first, in case time runs out."""
        budget = _CACHES_SAVED_AT_UNLOAD * self.capacity.cells
        for slot in self._newest_first():
            # Whoever waits for the unload must not wait for two copies of one conversation.
            if self._idle[slot] == _SUPERSEDED:
                break
            if self._tree.length(slot) <= budget and self._spill(slot):
                budget -= self._tree.length(slot)

    def wipe(self) -> None:
        """Rid the cells of a NaN. No slot may be held, and the idle ones are spilled."""
        self.spill_recent()
        for slot in list(self._idle):
            self.discard(slot)
        self._runner.clear()

    def drop_last_restored(self) -> None:
        if self._store:
            self._store.drop_last_taken()

    def _has_too_many_idle_cells(self) -> bool:
        if not self._limits_idle_cells:
            return False
        longest = max(map(self._tree.length, self._idle), default=0)
        return self.used_cells - self.active_cells > _IDLE_CELLS + _LONG_IDLE_PREFIXES * longest

    def _resume(self, source: int, slot: int, tokens: list[int], length: int) -> int:
        """Give `slot`, which is empty or is the source, that prefix. Returns the length it got."""
        checkpoint = None if self.rewinds_freely else self.checkpoints.of(source).get(length)
        if checkpoint is None or self.can_rewind(source, tokens, length):
            if slot != source:
                self._share(source, slot, tokens, length)
        else:
            if slot != source:
                # Recurrent state can be shared only whole. The checkpoint then replaces it.
                self._share(source, slot, self._tree.tokens(source), self._tree.length(source))
            if not self._runner.restore_partial(slot, checkpoint):
                length = 0
        self.rewind(slot, tokens, length)
        return length

    def _resumes_anywhere(self, slot: int) -> bool:
        """False if the slot can be resumed only at its end, so that it is itself a checkpoint."""
        return self.rewinds_freely or bool(self.checkpoints.of(slot))

    def _should_take_over(self, source: int, length: int) -> bool:
        if source not in self._idle:
            return False
        is_last_slot = not self._free and len(self._idle) == 1
        return is_last_slot or (
            self._resumes_anywhere(source) and self._tree.length(source) == length
        )

    def _twin(self, slot: int) -> int | None:
        """Another slot that can give everything that this one can."""
        length = self._tree.length(slot)
        for other in self._tree.holders(slot):
            if self.rewinds_freely or (other in self._idle and self._tree.length(other) == length):
                return other
        return None

    def _open(self, namespace: str, sparing: int | None = None) -> int:
        """Background work's prefix may be the oldest even when it is about to be shared."""
        if not self._free:
            self.evict(sparing)
        # Recurrent models batch only neighbouring slots, so keep the numbers low and dense.
        slot = min(self._free)
        self._free.remove(slot)
        self._tree.open(slot, namespace)
        return slot

    def _hold(self, slot: int, background: bool) -> None:
        self.held.add(slot)
        (self._background.add if background else self._background.discard)(slot)

    def _touch(self, slot: int, used: int) -> None:
        self._idle[slot] = max(used, self._idle.pop(slot, 0))

    def _newest_first(self) -> list[int]:
        return sorted(self._idle, key=self._idle.__getitem__)[::-1]

    def _share(self, source: int, target: int, tokens: list[int], length: int) -> None:
        self._runner.share(source, target, position_of(tokens, length))
        for mirror in self._mirrors:
            mirror.share(source, target, length)

    def _spill(self, slot: int) -> bool:
        if self._store is None or self._tree.length(slot) < MIN_SPILL_TOKENS:
            return False
        namespace, tokens = self._tree.namespace(slot), self._tree.tokens(slot)
        # An image's pass has no logits, so only the text after it shows that it holds no NaN.
        if tokens[-1] < 0:
            return False
        gain = len(tokens) - self._store.coverage(namespace, tokens)
        # A checkpoint is worth keeping beside a longer entry, which cannot be cut back to it.
        if gain < (MIN_SPILL_TOKENS if self.rewinds_freely else 1):
            return False
        checkpoints = dict(self.checkpoints.of(slot))
        size = self._runner.state_size(slot) + sum(map(len, checkpoints.values()))
        self._store.put(
            namespace,
            size,
            self._idle[slot],
            lambda: SavedPrefix(tokens, self._runner.save(slot), checkpoints),
        )
        return True

    def _store_beats(self, namespace: str, tokens: list[int], resident: int) -> bool:
        worthwhile = resident + MIN_SPILL_TOKENS
        if not self._store or len(tokens) < worthwhile:
            return False
        return self._store.coverage(namespace, tokens) >= worthwhile

    def _restore(self, namespace: str, tokens: list[int], resident: int, background: bool) -> bool:
        """Bring back a stored prefix that beats the resident one. True if any slot changed."""
        if not self._store or not self._store_beats(namespace, tokens, resident):
            return False
        saved = self._store.take(namespace, tokens)
        if saved is None or self.active_cells + len(saved.tokens) > self.capacity.cells:
            return False
        self.make_room(len(saved.tokens))
        slot = self._open(namespace)
        if not self._runner.restore(slot, saved.state):
            self.discard(slot)
            return True
        self._tree.extend(slot, saved.tokens)
        self._touch(slot, _now(background))
        # Under a tight budget, the checkpoint that this prompt needs must be the last to go.
        common = self._tree.matches(namespace, tokens).get(slot, 0)
        needed = max((length for length in saved.checkpoints if length <= common), default=0)
        self.checkpoints.anchor(slot, {needed})
        for length, state in saved.checkpoints.items():
            self.checkpoints.add(slot, length, state)
        return True


def _now(background: bool) -> int:
    return time.time_ns() - background * _PAUSE_NANOSECONDS
