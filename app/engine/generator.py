"""The generation engine: requests in, events out, one step at a time."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

from app.core.errors import CorralError, WorkerError
from app.core.events import Delta, Failed, JobEvent, Occupancy, Paused, PromptLogprobs, Step
from app.engine import progress
from app.engine.completion import Completion
from app.engine.pacing import Pacing
from app.engine.pausing import Pausing
from app.engine.request import Request, as_failure
from app.engine.runner import Logits, NoRoomError, Runner, StepError, is_poisoned
from app.engine.sampling.batch import BatchSampler
from app.engine.sampling.candidates import InvalidLogitsError
from app.engine.scheduling.scheduler import ScheduledBatch, Scheduler
from app.engine.sequence import Sequence
from app.engine.step_meter import StepMeter


class _Pass(NamedTuple):
    batch: ScheduledBatch
    launched: float


class Generator:
    """Continuous batching for one model. The worker's loop calls `step` while it `can_step`.

    A step may return with the next pass in flight. Nothing edits the KV cache until that pass is
    collected, so a job that arrives or is cancelled meanwhile takes effect then.
    """

    def __init__(
        self, runner: Runner, scheduler: Scheduler, sampler: BatchSampler, pacing: Pacing
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._admission = scheduler.admission
        self._sampler = sampler
        self._pacing = pacing
        self._meter = StepMeter()
        self._pausing = Pausing()
        self._requests: dict[int, Request] = {}
        self._deadlines: dict[Request, float] = {}
        # Exactly the sequences that are waiting or running.
        self._owners: dict[Sequence, tuple[Request, Completion]] = {}
        self._in_flight: _Pass | None = None
        self._deferred: list[Callable[[], None]] = []
        # Completions with tokens that no delta has carried yet.
        self._held: dict[Completion, Request] = {}
        # Emptied by whoever sends them.
        self.events: list[JobEvent] = []

    def step(self) -> Step | None:
        """Finish one forward pass. Returns the work done since the last report, if one is due."""
        if self._in_flight is None and (self._meter.is_empty or self._scheduler.decodes_next):
            self._launch_next()
        if self._in_flight is None:
            return self._flush()
        batch, launched = self._in_flight
        waited = self._collect_and_commit(batch, launched)
        # A first token is never delayed, and neither is anything behind a prompt's long pass.
        if batch.is_prefill or not self._scheduler.decodes_next:
            return self._flush()
        now = perf_counter()
        is_held = self._pacing.should_hold(now, now - launched, len(batch.entries))
        if self._pacing.should_overlap(waited):
            self._launch_next()
            self._prepare_samplers()
        # A job's last event comes with a report, so that the metrics are current when it arrives.
        is_held = is_held and all(isinstance(event, Delta) for event in self.events)
        return None if is_held else self._flush()

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    @property
    def can_step(self) -> bool:
        """It is busy with more than background work that is being held."""
        is_unfinished = self._in_flight or not self._meter.is_empty
        return self.is_busy and bool(is_unfinished or not self._scheduler.is_held)

    def hold_background(self, is_on: bool) -> None:
        if not self.can_step:
            self._meter.resume()
        self._scheduler.hold_background(is_on)

    def occupancy(self) -> Occupancy:
        running = {self._owners[sequence][0] for sequence in self._admission.contenders}
        if self._scheduler.is_held:
            running.clear()
        cache = self._scheduler.cache
        return Occupancy(
            running=len(running),
            background=sum(request.job.background for request in running),
            waiting=len(self._requests) - len(running),
            active_cells=cache.active_cells,
            used_cells=cache.used_cells,
        )

    def submit(self, request: Request) -> None:
        if not self.can_step:
            self._meter.resume()
        self._requests[request.id] = request
        if request.rebuild_seconds is None:
            self.events.append(request.accepted)
        self._between_passes(partial(self._start, request))

    def cancel(self, job_id: int) -> None:
        self._between_passes(partial(self._cancel, job_id))

    def pause(self, job_id: int, *, at_once: bool = False) -> None:
        """Hand the job back after the next pass, or later if `Pausing` says so."""
        self._between_passes(partial(self._ask_to_pause, job_id, at_once))

    def spill(self) -> None:
        """Cancel every request, and save the prefixes most worth having after a restart."""
        for job_id in list(self._requests):
            self.cancel(job_id)
        if self._in_flight:
            self._collect_and_commit(*self._in_flight)
        self._scheduler.cache.spill_recent()

    def _launch_next(self) -> None:
        if self._deadlines:
            self._expire(perf_counter())
        batch = self._scheduler.schedule()
        if batch is None:
            return
        launched = perf_counter()
        try:
            self._runner.use_adapter(self._scheduler.adapters.current)
            if batch.media is None:
                self._runner.launch(batch.entries)
            else:
                first = batch.entries[0]
                self._runner.launch_media(first.slot, first.position, batch.media)
            self._in_flight = _Pass(batch, launched)
        except (NoRoomError, StepError) as error:
            self._recover(batch, error)
        self._meter.model_seconds += perf_counter() - launched

    def _collect_and_commit(self, batch: ScheduledBatch, launched: float) -> float:
        """Returns the seconds spent waiting for the device."""
        self._in_flight, asked = None, perf_counter()
        try:
            logits = self._runner.collect()
        except (NoRoomError, StepError) as error:
            self._recover(batch, error)
            waited = 0.0
        else:
            waited = perf_counter() - asked
            self._meter.add_pass(batch, waited)
            if not is_poisoned(logits):
                self._commit(batch, logits, launched, asked + waited - launched)
            elif culprit := self._scheduler.quarantine(batch, logits):
                self._end(self._owners[culprit][0], error=InvalidLogitsError())
        if self._pausing:
            for request in self._pausing.due(perf_counter()):
                self._pause(request)
        while self._deferred:
            self._deferred.pop(0)()
        return waited

    def _commit(
        self, batch: ScheduledBatch, logits: Logits, started: float, seconds: float
    ) -> None:
        """Choose each sequence's tokens, and tell the scheduler."""
        owners = [self._owners[sequence] for sequence in batch.sequences]
        rows = batch.first_rows()
        sampled = self._sample(batch, owners, rows, logits)
        scored: list[Request] = []
        failures: dict[Request, CorralError] = {}
        for (request, completion), entry, row in zip(owners, batch.entries, rows, strict=True):
            sequence = completion.sequence
            if request.usage.scheduled is None:
                request.usage.scheduled = started
                request.usage.cached_tokens = sequence.computed
                self.events.append(request.scheduled())
            if sequence in batch.silent:
                continue
            try:
                if sequence.unscored is None:
                    if isinstance(token := sampled.get(row), Exception):
                        raise token
                    completion.advance(logits, row, batch.drafts.get(sequence), token)
                    self._held[completion] = request
                elif request.score_prompt(logits[row : row + entry.outputs]):
                    self.events.append(PromptLogprobs(request.id, request.prompt_logprobs))
                    scored.append(request)
                    self._held[completion] = request
            except Exception as error:
                failures[request] = as_failure(error)
        self._scheduler.commit(batch, seconds)
        if self._pausing:
            self._pausing.note_pass(batch, [each for each, _ in owners], started, started + seconds)
        for request, failure in failures.items():
            self._end(request, error=failure)
        self._emit_urgent(owners)
        for request in scored:
            self._begin(request, request.completions[1:])

    def _sample(
        self,
        batch: ScheduledBatch,
        owners: list[tuple[Request, Completion]],
        rows: list[int],
        logits: Logits,
    ) -> dict[int, int | Exception]:
        started = perf_counter()
        wanting = [
            (row, each)
            for (_, each), row in zip(owners, rows, strict=True)
            if each.only_samples and each.sequence.unscored is None
            if each.sequence not in batch.silent
        ]
        draws = [(row, each.sampler, each.output.generated) for row, each in wanting]
        sampled = self._sampler.sample(logits, draws)
        share = (perf_counter() - started) / max(1, len(draws))
        for _, each in wanting:
            each.usage.sampling_seconds += share
        return sampled

    def _prepare_samplers(self) -> None:
        for sequence in self._in_flight.batch.sequences if self._in_flight else ():
            self._owners[sequence][1].sampler.prepare()

    def _emit_urgent(self, owners: list[tuple[Request, Completion]]) -> None:
        """Emit the deltas that cannot be held, or whose sequence must not be scheduled as it is."""
        now = perf_counter()
        for request, each in owners:
            if (each.output.stop or each.output.is_urgent or each.is_full) and each in self._held:
                self._emit(request, each, now)

    def _flush(self) -> Step | None:
        now = perf_counter()
        for completion, request in list(self._held.items()):
            self._emit(request, completion, now)
        self._pacing.flushed(now)
        return self._meter.report(self._admission.preemptions)

    def _between_passes(self, action: Callable[[], None]) -> None:
        if self._in_flight:
            self._deferred.append(action)
        else:
            action()

    def _start(self, request: Request) -> None:
        if request.job.stopping.max_seconds is not None:
            self._deadlines[request] = request.usage.arrived + request.job.stopping.max_seconds
        if request.rebuild_seconds is not None:
            self._pausing.note_resumed(request)
        if self._admission.declines(request.completions[0].sequence):
            self._end(request)
        elif request.is_scoring:
            self._enqueue(request, request.completions[0])
        elif request.rebuild_seconds is not None:
            for completion in sorted(request.unfinished, key=lambda each: each.index):
                self._enqueue(request, completion)
        else:
            if request.job.score_from is not None:
                self.events.append(PromptLogprobs(request.id, []))
            self._begin(request, request.completions)

    def _ask_to_pause(self, job_id: int, at_once: bool) -> None:
        if request := self._requests.get(job_id):
            (self._pause if at_once else self._pausing.ask)(request)

    def _pause(self, request: Request) -> None:
        now = perf_counter()
        for completion in request.completions:
            if completion in self._held:
                self._add_delta(request, completion, now)
        try:
            saved = progress.save(request)
        except Exception as error:
            self._end(request, error=as_failure(error))
        else:
            self._remove(request)
            self.events.append(Paused(request.id, saved, request.finished(now, cancelled=True)))

    def _cancel(self, job_id: int) -> None:
        if request := self._requests.get(job_id):
            self._end(request, cancelled=True)

    def _begin(self, request: Request, completions: list[Completion]) -> None:
        try:
            for completion in completions:
                completion.begin()
                if completion.output.stop:
                    self._emit(request, completion, perf_counter())
                    continue
                if completion.is_full:
                    self._shift_context(completion)
                self._enqueue(request, completion)
        except Exception as error:
            self._end(request, error=as_failure(error))

    def _enqueue(self, request: Request, completion: Completion) -> None:
        self._owners[completion.sequence] = (request, completion)
        self._admission.add(completion.sequence)

    def _dequeue(self, completion: Completion, *, keep_prefix: bool = True) -> None:
        if self._owners.pop(completion.sequence, None):
            self._admission.remove(completion.sequence, keep_prefix=keep_prefix)

    def _add_delta(self, request: Request, completion: Completion, now: float) -> None:
        self._held.pop(completion, None)
        delta = completion.output.take_delta(request.id, completion.index, now)
        self.events.append(delta)
        self._meter.new_tokens += delta.tokens

    def _emit(self, request: Request, completion: Completion, now: float) -> None:
        self._add_delta(request, completion, now)
        if completion.output.stop:
            if self._scheduler.speculator:
                self._scheduler.speculator.finish(completion.sequence)
            self._dequeue(completion)
            request.unfinished.remove(completion)
            if not request.unfinished:
                self._end(request)
        elif completion.is_full:
            # Moving cells would also move them for the sequences that share them, and not every
            # memory can, so the shortened context is prefilled again. It queues like a new prompt,
            # or replies without end could hold every slot for ever.
            self._dequeue(completion)
            self._shift_context(completion)
            self._enqueue(request, completion)

    def _shift_context(self, completion: Completion) -> None:
        old = completion.sequence
        completion.shift_context()
        if self._scheduler.speculator:
            self._scheduler.speculator.replace(old, completion.sequence)

    def _expire(self, now: float) -> None:
        for request in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            # A prompt's scores are whole or absent, so the time limit waits for them.
            if not request.is_scoring:
                for completion in sorted(request.unfinished, key=lambda each: each.index):
                    completion.output.finish("time_limit")
                    self._emit(request, completion, now)

    def _recover(self, batch: ScheduledBatch, error: NoRoomError | StepError) -> None:
        """Make room and let the next step try again, or else fail the batch's requests."""
        self._scheduler.abandon(batch)
        if isinstance(error, NoRoomError) and self._scheduler.free_some_room():
            return
        owners = [self._owners[sequence] for sequence in batch.sequences]
        for _, completion in owners:
            self._dequeue(completion, keep_prefix=False)
        for request in {request for request, _ in owners}:
            self._end(request, error=WorkerError(f"The model failed a step: {error}"))

    def _end(
        self, request: Request, *, error: CorralError | None = None, cancelled: bool = False
    ) -> None:
        self._remove(request)
        if error:
            self.events.append(Failed.of(request.id, error))
            return
        self.events.append(request.finished(perf_counter(), cancelled=cancelled))

    def _remove(self, request: Request) -> None:
        del self._requests[request.id]
        self._deadlines.pop(request, None)
        self._pausing.forget(request)
        for completion in request.completions:
            self._dequeue(completion)
            if completion in self._held:
                self._add_delta(request, completion, perf_counter())
