"""Admission and preemption: which sequences run, which wait, and which prefix each reuses."""

from collections import Counter
from typing import NamedTuple

from app.core.fairness import FairQueue
from app.engine.kv.cache import KVCache
from app.engine.kv.prefix_tree import common_length
from app.engine.scheduling.checkpoint_plan import plan_checkpoints
from app.engine.sequence import NO_SLOT, Sequence

# Waiting for another sequence to prefill a shorter prefix costs more than prefilling it.
_MIN_SHARED_TOKENS = 8
# Cells set aside for each reply at admission. Longer replies rely on preemption.
_REPLY_ALLOWANCE = 64
# People's recent prefixes may keep this share of the cells, and of the slots, from background work.
_KEPT_CELLS, _KEPT_SLOTS = 0.75, 0.25
# Fewer tokens share a pass with the user's next message, and add nothing to the wait.
_MIN_AHEAD_TOKENS = 16


class Admission:
    """The waiting queue and the running list. Every running sequence holds a slot.

    A sequence is admitted when its prompt and the start of its reply fit in the KV cache. If an
    older one (its leader) is about to prefill the same tokens, it waits and then forks from it.

    Background sequences start and run only while no other is here. Otherwise they stand still in
    their slots, and are the first to be preempted.
    """

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        # By whether they are background work.
        self._waiting: dict[bool, FairQueue[Sequence]] = {
            rank: FairQueue(lambda sequence: sequence.tenant) for rank in (False, True)
        }
        # Oldest first. The oldest is never preempted for one of its rank, so it always finishes.
        self.running: list[Sequence] = []
        self._people = 0
        self.preemptions = 0
        # Prompts age by this count, and not by the clock.
        self.prefilled_tokens = 0
        self._worth_admitting = False
        # One of these may have computed a NaN. Until it is found, only the first of them runs.
        self._suspects: list[Sequence] = []
        # Where memory cannot be rewound, one slot is kept free so that checkpoints can be made.
        self._max_running = max(1, cache.capacity.slots - (not cache.rewinds_freely))

    @property
    def may_admit(self) -> bool:
        return self._worth_admitting and bool(self._waiting[not self.has_people])

    @property
    def has_people(self) -> bool:
        """Whether any sequence, waiting or running, is not background work."""
        return self._people > 0

    @property
    def contenders(self) -> list[Sequence]:
        """The running sequences that may have the device."""
        if self._suspects or not self.has_people:
            return self.running
        return [each for each in self.running if not each.background]

    def declines(self, sequence: Sequence) -> bool:
        """Whether it is work ahead that would gain too little, or would cost others their room."""
        return sequence.ahead_of is not None and not _may_work_ahead(
            self._cache, sequence.ahead_of, sequence.namespace, sequence.tokens
        )

    def add(self, sequence: Sequence) -> None:
        self._people += not sequence.background
        self._waiting[sequence.background].append(sequence)
        self._worth_admitting = True

    def remove(self, sequence: Sequence, *, keep_prefix: bool = True) -> None:
        self._people -= not sequence.background
        if sequence.slot == NO_SLOT:
            self._waiting[sequence.background].remove(sequence)
        else:
            if (
                sequence.digest
                and sequence.digest.record
                and sequence.computed < sequence.prefill_end
            ):
                self._cache.history.abandon(sequence.digest, sequence.computed)
            self._stop(sequence, keep_prefix=keep_prefix)
        if sequence in self._suspects:
            self._acquit(sequence)
        if not any(self._waiting.values()):
            # A prefix that was read for a cancelled request can hold gigabytes.
            self._cache.cancel_prefetch()
        self._cache.limit_idle()
        self._worth_admitting = True

    def make_room(self, cells: int) -> bool:
        """False if a sequence must be preempted first."""
        cache = self._cache
        is_short = cache.used_cells + cells > cache.capacity.cells
        if is_short and len(self.running) > 1 and any(each.background for each in self.running):
            return cells <= _left_for_background(cache).cells and cache.make_room(cells)
        return cache.make_room(cells)

    def preempt_newest(self) -> None:
        """Send the newest sequence of the tenant that runs the most back to the waiting queue.

        It later resumes from whichever of its cells have not been evicted.
        """
        shares = self._shares()
        sequence = max(
            reversed(self.running),
            key=lambda each: (each.background, shares[each.background, each.tenant]),
        )
        self._preempt(sequence)
        for follower in self.running:
            if follower.leader is sequence:
                self.reassign_slot(follower)

    def quarantine(self, poisoned: list[Sequence]) -> Sequence | None:
        """Preempt everyone and wipe the cache, after a pass gave NaN. Returns the cause, if known.

        A NaN spreads to any sequence through attention's masked cells. So only one that computes
        it alone, with no draft and nothing from the disk, is known to be its cause.
        """
        culprit = next(iter(self._suspects), None)
        # The newest is likeliest. An image's own pass has no logits that would show a NaN.
        suspects = [
            each
            for each in reversed(self.running)
            if each in poisoned or (each.computed and each.tokens[each.computed - 1] < 0)
        ]
        for sequence in self.running[::-1]:
            self._preempt(sequence, keep_prefix=sequence not in suspects)
        self._cache.wipe()
        self._suspects = [] if culprit else suspects
        return culprit

    def refresh(self) -> None:
        """Let followers fork from leaders that are far enough, then admit whatever fits."""
        if self._suspects and self._try_suspect():
            return
        for sequence in self.running:
            leader = sequence.leader
            if leader and (leader.slot == NO_SLOT or leader.computed >= sequence.fork_at):
                self.reassign_slot(sequence)
        if self._worth_admitting or not self.contenders:
            self._worth_admitting = False
            waiting = self._waiting[not self.has_people]
            while waiting and self._is_fetched(head := waiting.peek()) and self._admit(head):
                waiting.pop()
            for sequence in waiting.heads():
                self._claim_share(sequence)

    def reassign_slot(self, sequence: Sequence) -> None:
        """Trade a running sequence's slot for the best prefix of its tokens as they now are."""
        self._cache.release(sequence.slot)
        self._explain(sequence, self._assign_slot(sequence))

    def _try_suspect(self) -> bool:
        """Run the first suspect until it has computed all its tokens. False once none is left."""
        if self.running and (done := self.running[0]).computed >= done.prefill_end:
            self._preempt(done)
            self._acquit(done)
        if self._suspects and not self.running:
            suspect = self._suspects[0]
            self._waiting[suspect.background].remove(suspect)
            self._try_admit(suspect)
        return bool(self._suspects)

    def _acquit(self, sequence: Sequence) -> None:
        self._suspects.remove(sequence)
        if not self._suspects:
            # Earlier releases spilled prefixes that held a NaN.
            self._cache.drop_last_restored()

    def _preempt(self, sequence: Sequence, *, keep_prefix: bool = True) -> None:
        self._stop(sequence, keep_prefix=keep_prefix)
        self._waiting[sequence.background].put_back(sequence)
        # Background work is meant to give way, which is no sign that the cache is too small.
        self.preemptions += not sequence.background

    def _is_fetched(self, sequence: Sequence) -> bool:
        """Running sequences go on while a spilled prefix is read. With none, it is waited for."""
        needs_no_wait = not self.contenders or sequence.ahead_of is not None
        if needs_no_wait or self._cache.prefetch(sequence.namespace, sequence.reusable):
            return True
        self._worth_admitting = True
        return False

    def _shares(self) -> Counter[tuple[bool, str]]:
        return Counter((sequence.background, sequence.tenant) for sequence in self.running)

    def _claim_share(self, sequence: Sequence) -> None:
        """Preempt a tenant that runs more, since its replies could hold their room for minutes."""
        if not (self._is_owed_room(sequence) and self._is_fetched(sequence)):
            return
        admitted = self._admit(sequence)
        while not admitted and self._is_owed_room(sequence):
            self.preempt_newest()
            admitted = self._try_admit(sequence)
        if admitted:
            self._waiting[sequence.background].remove(sequence)
            # Its tenant may be owed more.
            self._worth_admitting = True

    def _is_owed_room(self, sequence: Sequence) -> bool:
        shares, rank = self._shares(), sequence.background
        peers = (count for (background, _), count in shares.items() if background == rank)
        return shares[rank, sequence.tenant] + 1 < max(peers, default=0)

    def _admit(self, sequence: Sequence) -> bool:
        """Try to admit it, with whatever room background work can be made to give up."""
        cache, need = self._cache, _cells_to_come(sequence)
        while not sequence.background and any(each.background for each in self.running):
            # A try without this much room would read a spilled prefix, only to drop it.
            if cache.active_cells + need <= cache.capacity.cells and self._try_admit(sequence):
                return True
            self.preempt_newest()
        return self._try_admit(sequence)

    def _try_admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._max_running:
            return False
        if sequence.background and self.running and not _left_for_background(self._cache).slots:
            return False
        self.running.append(sequence)
        matched = self._assign_slot(sequence)
        promised = sum(_cells_to_come(each) for each in self.contenders)
        room = self._cache.capacity.cells - self._cache.active_cells
        if sequence.background:
            room = _left_for_background(self._cache).cells
        if promised > room and len(self.running) > 1:
            # Nothing overtakes it: a large request would otherwise starve behind small ones.
            self._stop(sequence)
            return False
        # Short prompts are prefilled first. So that a long one is not starved, it moves to the
        # front once it has waited for as many tokens as it has itself.
        sequence.prefill_order = self.prefilled_tokens + len(sequence.tokens) - sequence.computed
        self._explain(sequence, matched)
        return True

    def _assign_slot(self, sequence: Sequence) -> int:
        """Returns how many of its tokens the cache had, including those that it could not give."""
        cache, reusable = self._cache, sequence.reusable
        matched = 0 if cache.rewinds_freely else cache.common_prefix(sequence.namespace, reusable)
        if sequence.ahead_of is None:
            sequence.slot, sequence.computed = cache.acquire(
                sequence.namespace, reusable, not self._suspects, background=sequence.background
            )
        else:
            sequence.slot, sequence.computed = cache.acquire_ahead(
                sequence.ahead_of, sequence.namespace, reusable
            )
        sequence.reused, sequence.prefill_end = sequence.computed, len(sequence.tokens)
        sequence.leader, sequence.fork_at = self._find_leader(sequence, reusable)
        if cache.rewinds_freely:
            return sequence.computed
        if sequence.leader:
            sequence.leader.checkpoints.add(sequence.fork_at)
        else:
            sequence.checkpoints |= plan_checkpoints(sequence, cache, matched)
        return matched

    def _explain(self, sequence: Sequence, matched: int) -> None:
        """Give a prompt to the history once, when it is clear which prefix it starts from."""
        is_clear = not sequence.leader and sequence.ahead_of is None
        if sequence.digest and not sequence.digest.record and is_clear:
            self._cache.history.admit(
                sequence.digest,
                cached=sequence.computed,
                matched=matched,
                reusable=len(sequence.reusable),
            )

    def _find_leader(self, sequence: Sequence, tokens: list[int]) -> tuple[Sequence | None, int]:
        """An older sequence that is about to prefill more of these tokens than the cache has."""
        leader, best = None, sequence.computed + _MIN_SHARED_TOKENS - 1
        for other in self.running:
            if other is sequence:
                break
            # Comparing one token rules most out, so that admitting a crowd stays cheap.
            may_beat = best < len(tokens) and other.tokens[best : best + 1] == [tokens[best]]
            is_prefilling = other.computed < other.prefill_end
            # Background work stands still for this sequence, which must not wait for it in turn.
            may_lead = other.namespace == sequence.namespace and (
                sequence.background or not other.background
            )
            if may_beat and is_prefilling and may_lead:
                common = min(common_length(other.tokens, tokens), other.prefill_end)
                if common > max(best, other.computed):
                    leader, best = other, common
        return (leader, best) if leader else (None, 0)

    def _stop(self, sequence: Sequence, *, keep_prefix: bool = True) -> None:
        self.running.remove(sequence)
        digest = sequence.digest
        if keep_prefix and digest and sequence.ahead_of is not None:
            self._cache.history.ahead.add(digest, sequence.reused, sequence.computed)
            self._cache.release(sequence.slot, sequence.ahead_of)
        elif keep_prefix:
            self._cache.release(sequence.slot, digest.end_hash if digest else None)
        else:
            self._cache.discard(sequence.slot)
        sequence.slot, sequence.computed = NO_SLOT, 0
        sequence.leader, sequence.fork_at = None, 0


def _cells_to_come(sequence: Sequence) -> int:
    goal = min(sequence.max_length, len(sequence.tokens) + _REPLY_ALLOWANCE)
    return goal - max(sequence.computed, sequence.fork_at)


class _Room(NamedTuple):
    cells: int
    slots: int


def _left_for_background(cache: KVCache) -> _Room:
    """What is neither held, nor the latest conversations of people who may soon go on."""
    cells, slots = cache.capacity.cells, cache.capacity.slots
    kept: list[int] = []
    for slot in cache.recently_used():
        if len(kept) + 1 > _KEPT_SLOTS * slots:
            break
        if cache.cells_of([*kept, slot]) <= _KEPT_CELLS * cells:
            kept.append(slot)
    taken = [*cache.held, *kept]
    return _Room(cells - cache.cells_of(taken), slots - len(taken))


def _may_work_ahead(cache: KVCache, after: int, namespace: str, tokens: list[int]) -> bool:
    """Whether to prefill `tokens`, which are predicted to follow the prompt with this hash.

    They may displace what that prompt left, and prefixes that nobody has used lately.
    """
    own = cache.slots_left_by(after)
    source, cached = cache.best_match(namespace, tokens)
    if not own or len(tokens) - cached < _MIN_AHEAD_TOKENS:
        return False
    kept, cells_of = (set(cache.recently_used()) - own) | cache.held, cache.cells_of
    shared = 0
    if source is not None:
        shared = min(cached, cells_of([source]) + cells_of(kept) - cells_of([*kept, source]))
    return cells_of(kept) + len(tokens) - shared <= cache.capacity.cells
