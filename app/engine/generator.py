"""The generation engine: requests in, events out, one forward pass at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import NamedTuple

from app.core.errors import CorralError, WorkerError
from app.core.events import Delta, JobEvent, Occupancy, Prefilled, PromptLogprobs, Step
from app.engine.completion import Completion
from app.engine.lifecycle import Lifecycle, Owner
from app.engine.pacing import Pacing, StepMeter
from app.engine.request import Request, as_failure
from app.engine.runner import Logits, NoRoomError, Runner, StepError, is_poisoned
from app.engine.sampling.batch import BatchSampler
from app.engine.sampling.candidates import InvalidLogitsError
from app.engine.sampling.sampler import Sampler
from app.engine.scheduling.scheduler import ScheduledBatch, Scheduler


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
        self._sampler = sampler
        self._pacing = pacing
        self._meter = StepMeter()
        self._in_flight: _Pass | None = None
        self._deferred: list[Callable[[], None]] = []
        # Emptied by whoever sends them.
        self.events: list[JobEvent] = []
        self._lifecycle = Lifecycle(scheduler, self._meter, self.events)

    def step(self, send_events: Callable[[], None] = lambda: None) -> Step | None:
        """Finish one forward pass. Returns the work done since the last report, if one is due.

        `send_events` is called before a prompt's pass, which may take seconds.
        """
        if not self._in_flight and self._may_join_report():
            self._launch(send_events)
        if not (current := self._in_flight):
            return self._report()
        waited = self._finish(current)
        self._run_deferred()
        # A first token is never delayed, and neither is anything behind a prompt's long pass.
        if current.batch.is_prefill or not self._scheduler.decodes_next:
            return self._report()
        holds_deltas = self._should_hold(current)
        if self._pacing.should_overlap(waited):
            self._launch(send_events)
            self._prepare_samplers()
        return None if holds_deltas and not self._has_news() else self._report()

    @property
    def is_busy(self) -> bool:
        return bool(self._lifecycle.requests)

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
        return self._lifecycle.occupancy()

    def submit(self, request: Request) -> None:
        if not self.can_step:
            self._meter.resume()
        self._lifecycle.accept(request)
        self._between_passes(partial(self._lifecycle.start, request))

    def cancel(self, job_id: int) -> None:
        self._between_passes(partial(self._lifecycle.cancel, job_id))

    def pause(self, job_id: int, *, at_once: bool = False) -> None:
        """Hand the job back after the next pass, or later if `Pausing` says so."""
        self._between_passes(partial(self._lifecycle.ask_to_pause, job_id, at_once))

    def spill(self) -> None:
        """Cancel every request, and save the prefixes most worth having after a restart."""
        for job_id in list(self._lifecycle.requests):
            self.cancel(job_id)
        if self._in_flight:
            self._finish(self._in_flight)
            self._run_deferred()
        self._scheduler.cache.spill_recent()

    def _launch(self, send_events: Callable[[], None]) -> None:
        self._lifecycle.expire(perf_counter())
        batch = self._scheduler.schedule()
        if batch is None:
            return
        self._lifecycle.note_scheduled(batch.sequences, perf_counter())
        # On the CPU a launch returns only when its pass is over.
        if batch.is_prefill:
            send_events()
        self._sampler.expect(self._samplers_of(batch))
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

    def _finish(self, current: _Pass) -> float:
        """Collect the pass and commit it. Returns the seconds spent waiting for the device."""
        (batch, launched), asked = current, perf_counter()
        self._in_flight = None
        try:
            logits = self._runner.collect()
        except (NoRoomError, StepError) as error:
            self._recover(batch, error)
            return 0.0
        waited = perf_counter() - asked
        self._meter.add_pass(batch, waited)
        if not is_poisoned(logits):
            self._commit(batch, logits, launched, asked + waited - launched)
        elif culprit := self._scheduler.quarantine(batch, logits):
            self._lifecycle.end(self._lifecycle.owners[culprit][0], error=InvalidLogitsError())
        return waited

    def _commit(
        self, batch: ScheduledBatch, logits: Logits, started: float, seconds: float
    ) -> None:
        """Choose each sequence's tokens, and tell the scheduler."""
        lifecycle = self._lifecycle
        owners = [lifecycle.owners[sequence] for sequence in batch.sequences]
        rows = batch.first_rows()
        sampled = self._sample(batch, owners, rows, logits)
        scored: list[Request] = []
        failures: dict[Request, CorralError] = {}
        for (request, completion), entry, row in zip(owners, batch.entries, rows, strict=True):
            sequence = completion.sequence
            if sequence in batch.silent:
                if batch.is_prefill:
                    self.events.append(Prefilled(request.id, len(entry.tokens)))
                continue
            try:
                if sequence.unscored is None:
                    if isinstance(token := sampled.get(row), Exception):
                        raise token
                    completion.advance(logits, row, batch.drafts.get(sequence), token)
                    lifecycle.hold(request, completion)
                elif request.score_prompt(logits[row : row + entry.outputs]):
                    self.events.append(PromptLogprobs(request.id, request.prompt_logprobs))
                    scored.append(request)
                    lifecycle.hold(request, completion)
            except Exception as error:
                failures[request] = as_failure(error)
        self._scheduler.commit(batch, seconds)
        if pausing := lifecycle.pausing:
            pausing.note_pass(batch, [each for each, _ in owners], started, started + seconds)
        for request, failure in failures.items():
            lifecycle.end(request, error=failure)
        lifecycle.emit_urgent(owners)
        for request in scored:
            lifecycle.begin(request, request.completions[1:])

    def _sample(
        self, batch: ScheduledBatch, owners: list[Owner], rows: list[int], logits: Logits
    ) -> dict[int, int | Exception]:
        started = perf_counter()
        wanting = [
            (row, each)
            for (_, each), row in zip(owners, rows, strict=True)
            if _only_samples(each, batch)
        ]
        draws = [(row, each.sampler, each.output.generated) for row, each in wanting]
        sampled = self._sampler.sample(logits, draws)
        share = (perf_counter() - started) / max(1, len(draws))
        for _, each in wanting:
            each.usage.sampling_seconds += share
        return sampled

    def _samplers_of(self, batch: ScheduledBatch) -> Iterator[Sampler]:
        """Those that the batch's own sampling will draw from."""
        completions = (self._lifecycle.owners[sequence][1] for sequence in batch.sequences)
        return (each.sampler for each in completions if _only_samples(each, batch))

    def _prepare_samplers(self) -> None:
        for sequence in self._in_flight.batch.sequences if self._in_flight else ():
            self._lifecycle.owners[sequence][1].sampler.prepare()

    def _recover(self, batch: ScheduledBatch, error: NoRoomError | StepError) -> None:
        """Make room and let the next step try again, or else fail the batch's requests."""
        self._scheduler.abandon(batch)
        if not (isinstance(error, NoRoomError) and self._scheduler.free_some_room()):
            failure = WorkerError(f"The model failed a step: {error}")
            self._lifecycle.fail_step(batch.sequences, failure)

    def _between_passes(self, action: Callable[[], None]) -> None:
        if self._in_flight:
            self._deferred.append(action)
        else:
            action()

    def _run_deferred(self) -> None:
        self._lifecycle.pause_due()
        while self._deferred:
            self._deferred.pop(0)()

    def _may_join_report(self) -> bool:
        """Held decodes are reported before a prefill, since a report is of one kind of pass."""
        return self._meter.is_empty or self._scheduler.decodes_next

    def _should_hold(self, finished: _Pass) -> bool:
        now = perf_counter()
        return self._pacing.should_hold(now, now - finished.launched, len(finished.batch.entries))

    def _has_news(self) -> bool:
        """A job's last event comes with a report, so the metrics are current when it arrives."""
        return not all(isinstance(event, Delta) for event in self.events)

    def _report(self) -> Step | None:
        now = perf_counter()
        self._lifecycle.emit_held(now)
        self._pacing.flushed(now)
        return self._meter.report(self._scheduler.admission.preemptions)


def _only_samples(completion: Completion, batch: ScheduledBatch) -> bool:
    sequence = completion.sequence
    return completion.only_samples and sequence.unscored is None and sequence not in batch.silent
