"""Decides each step's tokens: a plan goes out, and its outcome is committed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from app.engine.kv.cache import KVCache
from app.engine.kv.prefix_tree import common_length
from app.engine.runner import Feed, Media
from app.engine.scheduling.admission import Roster
from app.engine.scheduling.prefill import TILE, PrefillPace
from app.engine.sequence import Sequence
from app.engine.speculation.speculator import Speculator


@dataclass(slots=True)
class Plan:
    """One call to the model: prompt chunks, or a token or more for every running stream.

    The two never mix. llama.cpp attends per sequence only when all feeds are equally long, so
    two calls are faster than one, and each kind of work gets its own timing.
    """

    is_prefill: bool
    sequences: list[Sequence] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    tokens: int = 0
    # Set when the only feed is an image part.
    media: Media | None = None
    # Guessed tokens at the end of a sequence's feed, and the slot to return to if they are wrong.
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    backups: dict[Sequence, int] = field(default_factory=dict)

    def add(self, sequence: Sequence, count: int, outputs: int) -> None:
        tokens = sequence.tokens[sequence.computed : sequence.computed + count]
        self.sequences.append(sequence)
        self.feeds.append(Feed(sequence.slot, sequence.position, tokens, outputs))
        self.tokens += count


class AdapterTurns:
    """An adapter applies to the whole context, so sequences that need different ones alternate."""

    def __init__(self, slice_seconds: float, clock: Callable[[], float]) -> None:
        self._slice_seconds = slice_seconds
        self._clock = clock
        self.current: str | None = None
        self._started: dict[str | None, float] = {None: clock()}

    def eligible(self, running: list[Sequence]) -> list[Sequence]:
        wanted = {sequence.adapter for sequence in running}
        others = wanted - {self.current}
        if not others:
            return running
        now = self._clock()
        if self.current not in wanted or now - self._started[self.current] >= self._slice_seconds:
            self.current = min(others, key=lambda name: self._started.get(name, float("-inf")))
            self._started[self.current] = now
        return [sequence for sequence in running if sequence.adapter == self.current]


class Scheduler:
    def __init__(
        self, cache: KVCache, pace: PrefillPace, turns: AdapterTurns, speculator: Speculator | None
    ) -> None:
        self.cache = cache
        self.roster = Roster(cache)
        self.turns = turns
        self._capacity = cache.capacity
        self._pace = pace
        self._speculator = speculator
        self._prefilled_last = False

    def plan(self) -> Plan | None:
        self.roster.refresh()
        while self.roster.running:
            plan = self._draw_up()
            if self.cache.make_room(plan.tokens):
                if self._speculator and not plan.is_prefill:
                    self._add_drafts(plan, self._speculator)
                return plan
            self.roster.preempt_newest()
        return None

    def commit(self, plan: Plan, seconds: float) -> None:
        """Record a plan that ran. Its sequences already hold the tokens chosen from its logits."""
        self._prefilled_last = plan.is_prefill
        if plan.is_prefill:
            self.roster.tokens_read += plan.tokens
            if plan.media is None:
                self._pace.record_prefill(plan.feeds, seconds)
        else:
            self._pace.record_decode(seconds)
            if self._speculator:
                self._speculator.record(plan.feeds, seconds)
        for sequence, feed in zip(plan.sequences, plan.feeds, strict=True):
            self.cache.extend(feed.slot, feed.tokens)
            if sequence in plan.drafts:
                self._settle_draft(sequence, feed, plan.backups.get(sequence))
                continue
            sequence.computed += len(feed.tokens)
            if sequence.computed in sequence.checkpoints:
                self._checkpoint(sequence)

    def abandon(self, plan: Plan) -> None:
        """Forget a plan that did not run."""
        for backup in plan.backups.values():
            self.cache.discard(backup)

    def relieve(self) -> bool:
        """Give something up after the runner found no room where the count said there was.

        That happens in a sliding-window pool smaller than the cache.
        """
        if self.cache.evict():
            return True
        if len(self.roster.running) == 1:
            return False
        self.roster.preempt_newest()
        return True

    def _draw_up(self) -> Plan:
        decoding, reading = [], []
        for sequence in self.turns.eligible(self.roster.running):
            if sequence.computed >= sequence.read_until:
                decoding.append(sequence)
            elif sequence.leader is None:
                reading.append(sequence)
        if decoding and (self._prefilled_last or not reading):
            return self._plan_decode(decoding)
        return self._plan_prefill(reading, streams_wait=bool(decoding))

    def _plan_decode(self, sequences: list[Sequence]) -> Plan:
        plan = Plan(is_prefill=False)
        spare = self._capacity.batch_tokens - len(sequences)
        for sequence in sequences:
            pending = len(sequence.tokens) - sequence.computed
            count = 1 if pending == 1 else min(pending, spare + 1)
            spare -= count - 1
            plan.add(sequence, count, outputs=int(count == pending))
        return plan

    def _plan_prefill(self, sequences: list[Sequence], *, streams_wait: bool) -> Plan:
        sequences.sort(key=lambda sequence: sequence.deadline)
        plan = Plan(is_prefill=True)
        first = sequences[0]
        if first.computed in first.media:
            plan.media = first.media[first.computed]
            plan.add(first, len(plan.media.ids), outputs=0)
            return plan
        room, outputs_left = self._capacity.batch_tokens, self._capacity.outputs
        if streams_wait:
            room = min(room, self._pace.chunk_tokens(first.computed))
        for sequence in sequences:
            wanted = _next_stop(sequence) - sequence.computed
            # Part of a long prompt would delay the first tokens of those already planned, so it
            # only fills up their last tile.
            if plan.feeds and wanted > room:
                room = min(room, -plan.tokens % TILE)
            if not (wanted and room and outputs_left):
                break
            count, outputs = _fit_outputs(sequence, min(wanted, room), outputs_left)
            plan.add(sequence, count, outputs)
            room -= count
            outputs_left -= outputs
        return plan

    def _add_drafts(self, plan: Plan, speculator: Speculator) -> None:
        room = min(
            self._capacity.batch_tokens - plan.tokens, self._capacity.outputs - len(plan.feeds)
        )
        if len(self.roster.running) > 1:
            # Like a prompt, a long draft holds up everyone else.
            room = min(room, self._pace.chunk_tokens(plan.feeds[0].position))
        drafts = speculator.propose(plan.sequences, plan.feeds, room)
        if not drafts or not self.cache.make_room(plan.tokens + sum(map(len, drafts.values()))):
            return
        for sequence, feed in zip(plan.sequences, plan.feeds, strict=True):
            draft = drafts.get(sequence)
            if not draft:
                continue
            if self._capacity.memory == "recurrent":
                backup = self.cache.fork(sequence.slot, sequence.tokens)
                if backup is None:
                    continue
                plan.backups[sequence] = backup
            plan.drafts[sequence] = draft
            feed.tokens += draft
            feed.outputs += len(draft)
            plan.tokens += len(draft)

    def _settle_draft(self, sequence: Sequence, feed: Feed, backup: int | None) -> None:
        """Keep the fed tokens that the sequence went on to choose, and take back the rest."""
        right = common_length(feed.tokens, sequence.tokens, sequence.computed)
        # The last token stays uncomputed, since its logits come next.
        length = min(sequence.computed + right, len(sequence.tokens) - 1)
        if self.cache.try_rewind(sequence.slot, sequence.tokens, length):
            sequence.computed = length
            if backup is not None:
                self.cache.discard(backup)
        elif backup is not None:
            self.cache.discard(sequence.slot)
            sequence.slot = backup
        else:
            self.roster.reseat(sequence)

    def _checkpoint(self, sequence: Sequence) -> None:
        sequence.checkpoints.remove(sequence.computed)
        checkpoint = self.cache.fork(sequence.slot, sequence.tokens)
        if checkpoint is not None:
            self.cache.release(checkpoint)


def _next_stop(sequence: Sequence) -> int:
    """Where a chunk must end: at a checkpoint, an image or the end of the prompt."""
    stops = [length for length in sequence.checkpoints if length > sequence.computed]
    stops += [start for start in sequence.media if start >= sequence.computed]
    return min([sequence.read_until, *stops])


def _fit_outputs(sequence: Sequence, count: int, limit: int) -> tuple[int, int]:
    """Shorten a chunk until at most `limit` of its tokens need logits; gives both counts."""
    predicted = len(sequence.tokens) if sequence.unscored is None else sequence.unscored
    silent = predicted - 1 - sequence.computed
    count = min(count, silent + limit)
    return count, max(0, count - silent)
