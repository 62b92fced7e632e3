"""Builds each step's batch from the running sequences, and records its outcome."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

from app.engine.kv.cache import KVCache
from app.engine.kv.prefix_tree import common_length
from app.engine.runner import BatchEntry, Logits, Media, is_poisoned
from app.engine.scheduling.admission import Admission
from app.engine.scheduling.shares import TILE, AdapterRotation, ChunkSizer, TimeShares
from app.engine.sequence import Sequence
from app.engine.speculation.speculator import Speculator

# A pass cannot be interrupted, so whoever comes must wait for it. For this much of the device's
# time after serving a person, background work keeps its prefills this short.
# Work ahead always does.
_WARY_SECONDS = 30.0
_WARY_CHUNK_SECONDS = 0.1


@dataclass(slots=True)
class ScheduledBatch:
    """One forward pass: either chunks of prompts, or a token or more for every decoding sequence.

    The two never mix. llama.cpp attends per sequence only when all entries are equally long, so
    two calls are faster than one, and each kind of work gets its own timing.
    """

    is_prefill: bool
    sequences: list[Sequence] = field(default_factory=list)
    entries: list[BatchEntry] = field(default_factory=list)
    tokens: int = 0
    # Set when the only entry is an image part.
    media: Media | None = None
    # The draft at the end of a sequence's entry, and the slot to return to if it is rejected.
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    backups: dict[Sequence, int] = field(default_factory=dict)
    # Recurrent state can return to a snapshot from this pass, so it needs no backups.
    rolls_back: bool = False
    # These need no logits yet. They get a row even so, to show a NaN before it is kept or shared.
    silent: set[Sequence] = field(default_factory=set)

    def add(self, sequence: Sequence, count: int, outputs: int) -> None:
        tokens = sequence.tokens[sequence.computed : sequence.computed + count]
        if not outputs:
            self.silent.add(sequence)
            outputs = int(self.media is None)
        self.sequences.append(sequence)
        self.entries.append(BatchEntry(sequence.slot, sequence.position, tokens, outputs))
        self.tokens += count

    @property
    def is_background(self) -> bool:
        return self.sequences[0].background

    def first_rows(self) -> list[int]:
        """Where each entry's logits begin."""
        return list(accumulate([entry.outputs for entry in self.entries[:-1]], initial=0))


class Scheduler:
    """Gives each pass to the tenant that has had the least time, and people's before any other.

    A tenant's own passes alternate chunked prefill with decode, so that its long prompt does not
    stall its streams.
    """

    def __init__(
        self,
        cache: KVCache,
        sizer: ChunkSizer,
        adapters: AdapterRotation,
        speculator: Speculator | None,
    ) -> None:
        self.cache = cache
        self.admission = Admission(cache)
        self.adapters = adapters
        self._capacity = cache.capacity
        self._sizer = sizer
        self.speculator = speculator
        self._holds_background = False
        self._shares = TimeShares()
        # The tenants whose last pass was a prefill.
        self._prefilled_last: set[str] = set()
        # A model is often loaded for a person, whose request comes just behind the waiting jobs.
        self._since_people = 0.0

    @property
    def is_held(self) -> bool:
        return self._holds_background and not self.admission.has_people

    def hold_background(self, is_on: bool) -> None:
        """People have begun, or have ceased, to use the device through another model."""
        self._holds_background, self._since_people = is_on, 0.0

    @property
    def decodes_next(self) -> bool:
        """Whether the next batch is sure to be a decode, and so a short one."""
        running = self.admission.contenders
        is_settled = bool(running) and not (self.admission.may_admit or self.is_held)
        return is_settled and all(each.computed >= each.prefill_end for each in running)

    def schedule(self) -> ScheduledBatch | None:
        """The next batch, with room made for it in the KV cache; None if nothing can run."""
        if self.is_held:
            return None
        self.admission.refresh()
        while contenders := self.admission.contenders:
            batch = self._next_batch(contenders)
            if self.admission.make_room(batch.tokens):
                if self.speculator and not batch.is_prefill:
                    self._add_drafts(batch, self.speculator)
                return batch
            self.admission.preempt_newest()
        return None

    def commit(self, batch: ScheduledBatch, seconds: float) -> None:
        """Record a batch that ran. Its sequences already hold the tokens chosen from its logits."""
        self._charge(batch, seconds)
        if batch.is_prefill:
            self.admission.prefilled_tokens += batch.tokens
            if batch.media is None:
                self._sizer.record_prefill(batch.entries, seconds)
        else:
            self._sizer.record_decode(seconds)
            if self.speculator:
                self.speculator.record(batch.entries, seconds)
        for sequence, entry in zip(batch.sequences, batch.entries, strict=True):
            self.cache.extend(entry.slot, entry.tokens)
            if sequence in batch.drafts:
                self._settle_draft(sequence, entry, batch)
                continue
            sequence.computed += len(entry.tokens)
            if sequence.computed in sequence.checkpoints:
                sequence.checkpoints.remove(sequence.computed)
                self.cache.checkpoint(sequence.slot, sequence.tokens)

    def abandon(self, batch: ScheduledBatch) -> None:
        """Forget a batch that did not run."""
        for backup in batch.backups.values():
            self.cache.discard(backup)

    def quarantine(self, batch: ScheduledBatch, logits: Logits) -> Sequence | None:
        """Forget a batch that gave a NaN. Returns the sequence that caused it, if that is known."""
        self.abandon(batch)
        poisoned = []
        for each, entry, row in zip(
            batch.sequences, batch.entries, batch.first_rows(), strict=True
        ):
            self.cache.extend(entry.slot, entry.tokens)
            if is_poisoned(logits[row : row + entry.outputs]):
                poisoned.append(each)
        return self.admission.quarantine(poisoned)

    def free_some_room(self) -> bool:
        """Evict or preempt after the runner found no room, though the count of cells showed some.

        That happens in a sliding-window pool smaller than the cache.
        """
        if self.cache.evict():
            return True
        if len(self.admission.running) == 1:
            return False
        self.admission.preempt_newest()
        return True

    def _charge(self, batch: ScheduledBatch, seconds: float) -> None:
        work: Counter[str] = Counter()
        for sequence, entry in zip(batch.sequences, batch.entries, strict=True):
            work[sequence.tenant] += len(entry.tokens) if batch.is_prefill else 1
        self._shares.end_pass(work, seconds, is_prefill=batch.is_prefill)
        self._since_people = self._since_people + seconds if batch.is_background else 0.0
        if batch.is_prefill:
            self._prefilled_last.update(work)
        else:
            self._prefilled_last.difference_update(work)

    def _may_be_ragged(self, sequences: list[Sequence]) -> bool:
        return self._capacity.takes_ragged or len(sequences) == 1

    def _next_batch(self, contenders: list[Sequence]) -> ScheduledBatch:
        decoding, prefilling = [], []
        for sequence in self.adapters.eligible(contenders):
            if sequence.computed >= sequence.prefill_end:
                decoding.append(sequence)
            elif sequence.leader is None:
                prefilling.append(sequence)
        prefilling.sort(key=lambda sequence: sequence.prefill_order)
        streams = dict.fromkeys(each.tenant for each in decoding)
        prompts = dict.fromkeys(each.tenant for each in prefilling)
        lead = self._shares.begin_pass(prompts | streams)
        if lead in streams and (lead in self._prefilled_last or lead not in prompts):
            return self._decode_batch(self._shares.decoding(decoding))
        prefilling = sorted(self._shares.level(prefilling), key=lambda each: each.tenant != lead)
        first, room = prefilling[0], self._capacity.batch_tokens
        if first.ahead_of is not None or (first.background and self._since_people < _WARY_SECONDS):
            room = min(room, self._sizer.chunk_tokens(first.computed, _WARY_CHUNK_SECONDS))
        elif streams or len(prompts) > 1:
            room = min(room, self._sizer.chunk_tokens(first.computed))
        return self._prefill_batch(prefilling, room)

    def _decode_batch(self, sequences: list[Sequence]) -> ScheduledBatch:
        batch = ScheduledBatch(is_prefill=False)
        spare = (self._capacity.batch_tokens - len(sequences)) * self._may_be_ragged(sequences)
        for sequence in sequences:
            pending = len(sequence.tokens) - sequence.computed
            count = 1 if pending == 1 else min(pending, spare + 1)
            spare -= count - 1
            batch.add(sequence, count, outputs=int(count == pending))
        return batch

    def _prefill_batch(self, sequences: list[Sequence], room: int) -> ScheduledBatch:
        batch = ScheduledBatch(is_prefill=True)
        first = sequences[0]
        if first.computed in first.media:
            batch.media = first.media[first.computed]
            batch.add(first, len(batch.media.ids), outputs=0)
            return batch
        outputs_left = self._capacity.outputs
        for sequence in sequences if self._capacity.takes_ragged else [first]:
            wanted = _next_stop(sequence) - sequence.computed
            # Part of a long prompt would delay the first tokens of those already scheduled, so it
            # only fills up their last tile.
            if batch.entries and wanted > room:
                room = min(room, -batch.tokens % TILE)
            elif wanted > room and not room % TILE:
                # The part that fills no tile goes first, where attention costs least.
                room -= -wanted % TILE
            if not (wanted and room and outputs_left):
                break
            count, outputs = _fit_outputs(sequence, min(wanted, room), outputs_left)
            batch.add(sequence, count, outputs)
            room -= count
            outputs_left -= max(1, outputs)
        return batch

    def _add_drafts(self, batch: ScheduledBatch, speculator: Speculator) -> None:
        if batch.silent or not self._may_be_ragged(batch.sequences):
            return
        room = min(
            self._capacity.batch_tokens - batch.tokens, self._capacity.outputs - len(batch.entries)
        )
        if len(self.admission.contenders) > 1:
            # Like a prompt, a long draft holds up everyone else.
            room = min(room, self._sizer.chunk_tokens(batch.entries[0].position))
        drafts = speculator.draft(batch.sequences, batch.entries, room)
        if drafts and self._capacity.snapshots:
            drafts = self._fit_to_snapshots(batch, drafts, room)
        if not drafts or not self.cache.make_room(batch.tokens + sum(map(len, drafts.values()))):
            return
        for sequence, entry in zip(batch.sequences, batch.entries, strict=True):
            draft = drafts.get(sequence)
            if not draft:
                continue
            if self._capacity.memory == "recurrent" and not batch.rolls_back:
                backup = self.cache.fork(sequence.slot, sequence.tokens)
                if backup is None:
                    continue
                batch.backups[sequence] = backup
            batch.drafts[sequence] = draft
            entry.tokens += draft
            entry.outputs += len(draft)
            batch.tokens += len(draft)

    def _fit_to_snapshots(
        self, batch: ScheduledBatch, drafts: dict[Sequence, list[int]], room: int
    ) -> dict[Sequence, list[int]]:
        """Pad the entries to one width, if they can then roll back. If not, keep the long drafts.

        A short one is not worth a backup, which takes a copy of the state after a rollback.
        """
        pairs = list(zip(batch.sequences, batch.entries, strict=True))
        width = max(len(entry.tokens) + len(drafts.get(each, ())) for each, entry in pairs)
        batch.rolls_back = (
            self._capacity.can_roll_back(len(pairs), width)
            and len(pairs) * width - batch.tokens <= room
        )
        if not batch.rolls_back:
            return {
                s: draft for s, draft in drafts.items() if len(draft) > self._capacity.snapshots
            }
        padded = {}
        for sequence, entry in pairs:
            draft = drafts.get(sequence, [])
            padded[sequence] = (draft + entry.tokens[-1:] * width)[: width - len(entry.tokens)]
        return padded

    def _settle_draft(self, sequence: Sequence, entry: BatchEntry, batch: ScheduledBatch) -> None:
        """Keep the drafted tokens that were accepted in the KV cache, and remove the rest."""
        right = common_length(entry.tokens, sequence.tokens, sequence.computed)
        # The last token stays uncomputed, since its logits come next.
        length = min(sequence.computed + right, len(sequence.tokens) - 1)
        backup = batch.backups.get(sequence)
        has_snapshot = batch.rolls_back and length > sequence.computed
        if has_snapshot or self.cache.can_rewind(sequence.slot, sequence.tokens, length):
            self.cache.rewind(sequence.slot, sequence.tokens, length)
            sequence.computed = length
            if backup is not None:
                self.cache.discard(backup)
        elif backup is not None:
            self.cache.discard(sequence.slot)
            sequence.slot = backup
        else:
            self.admission.reassign_slot(sequence)


def _next_stop(sequence: Sequence) -> int:
    """Where a chunk must end: at a checkpoint, an image or the end of the prompt."""
    stops = [length for length in sequence.checkpoints if length > sequence.computed]
    stops += [start for start in sequence.media if start >= sequence.computed]
    return min([sequence.prefill_end, *stops])


def _fit_outputs(sequence: Sequence, count: int, limit: int) -> tuple[int, int]:
    """Shorten a chunk until at most `limit` of its tokens need logits; gives both counts."""
    predicted = len(sequence.tokens) if sequence.unscored is None else sequence.unscored
    silent = predicted - 1 - sequence.computed
    count = min(count, silent + limit)
    return count, max(0, count - silent)
