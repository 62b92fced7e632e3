"""The generation engine: requests in, events out, one step at a time."""

from time import perf_counter

from app.core.errors import CorralError, WorkerError
from app.core.events import Failed, Finished, JobEvent, Occupancy, PromptLogprobs, Step
from app.engine.completion import Completion
from app.engine.request import Request, as_failure
from app.engine.runner import Logits, NoRoomError, Runner, StepError
from app.engine.scheduling.scheduler import ScheduledBatch, Scheduler
from app.engine.sequence import Sequence


class Generator:
    """Continuous batching for one model. The worker's loop calls `step` while it `is_busy`."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._admission = scheduler.admission
        self._requests: dict[int, Request] = {}
        self._deadlines: dict[Request, float] = {}
        # Exactly the sequences that are waiting or running.
        self._owners: dict[Sequence, tuple[Request, Completion]] = {}
        # Emptied by whoever sends them.
        self.events: list[JobEvent] = []

    def step(self) -> Step | None:
        """Schedule a batch, launch it, collect its logits, and commit the tokens that they give."""
        started, preemptions = perf_counter(), self._admission.preemptions
        self._expire(started)
        batch = self._scheduler.schedule()
        if batch is None:
            return None
        launched = perf_counter()
        try:
            self._launch(batch)
            logits = self._runner.collect()
        except (NoRoomError, StepError) as error:
            self._recover(batch, error)
            return None
        model_seconds = perf_counter() - launched
        produced = self._commit(batch, logits, launched, model_seconds)
        seconds = perf_counter() - started
        return Step(
            prefill_tokens=batch.tokens if batch.is_prefill else 0,
            prefill_seconds=seconds if batch.is_prefill else 0.0,
            decode_tokens=0 if batch.is_prefill else produced,
            decode_seconds=0.0 if batch.is_prefill else seconds,
            sequences=len(batch.entries),
            preemptions=self._admission.preemptions - preemptions,
            overhead_seconds=seconds - model_seconds,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    def occupancy(self) -> Occupancy:
        running = len({self._owners[sequence][0] for sequence in self._admission.running})
        cache = self._scheduler.cache
        return Occupancy(
            running=running,
            waiting=len(self._requests) - running,
            active_cells=cache.active_cells,
            used_cells=cache.used_cells,
        )

    def submit(self, request: Request) -> None:
        self._requests[request.id] = request
        self.events.append(request.accepted)
        if request.job.stopping.max_seconds is not None:
            self._deadlines[request] = request.usage.arrived + request.job.stopping.max_seconds
        if request.is_scoring:
            self._enqueue(request, request.completions[0])
            return
        if request.job.score_from is not None:
            self.events.append(PromptLogprobs(request.id, []))
        self._begin(request, request.completions)

    def cancel(self, job_id: int) -> None:
        if request := self._requests.get(job_id):
            self._end(request, cancelled=True)

    def spill(self) -> None:
        """Cancel every request, and save the prefixes most worth having after a restart."""
        for job_id in list(self._requests):
            self.cancel(job_id)
        self._scheduler.cache.spill_recent()

    def _launch(self, batch: ScheduledBatch) -> None:
        self._runner.use_adapter(self._scheduler.adapters.current)
        if batch.media is None:
            self._runner.launch(batch.entries)
        else:
            self._runner.launch_media(batch.entries[0].slot, batch.entries[0].position, batch.media)

    def _commit(self, batch: ScheduledBatch, logits: Logits, started: float, seconds: float) -> int:
        """Choose tokens, tell the scheduler and emit deltas. Returns the number of new tokens."""
        advanced: list[tuple[Request, Completion]] = []
        scored: list[Request] = []
        failures: dict[Request, CorralError] = {}
        row = 0
        for sequence, entry in zip(batch.sequences, batch.entries, strict=True):
            owner = request, completion = self._owners[sequence]
            if request.usage.scheduled is None:
                request.usage.scheduled = started
                request.usage.cached_tokens = sequence.computed
            try:
                if entry.outputs and sequence.unscored is None:
                    completion.advance(logits, row, batch.drafts.get(sequence))
                    advanced.append(owner)
                elif entry.outputs:
                    request.score_prompt(logits[row : row + entry.outputs])
                    if not request.is_scoring:
                        self.events.append(PromptLogprobs(request.id, request.prompt_logprobs))
                        scored.append(request)
                        advanced.append(owner)
            except Exception as error:
                failures[request] = as_failure(error)
            row += entry.outputs
        self._scheduler.commit(batch, seconds)
        for request, failure in failures.items():
            self._end(request, error=failure)
        now = perf_counter()
        produced = sum(self._emit(*owner, now) for owner in advanced if owner[0] not in failures)
        for request in scored:
            self._begin(request, request.completions[1:])
        return produced

    def _begin(self, request: Request, completions: list[Completion]) -> None:
        try:
            for completion in completions:
                completion.begin()
                if completion.output.stop:
                    self._emit(request, completion, perf_counter())
                    continue
                if completion.is_full:
                    completion.shift_context()
                self._enqueue(request, completion)
        except Exception as error:
            self._end(request, error=as_failure(error))

    def _enqueue(self, request: Request, completion: Completion) -> None:
        self._owners[completion.sequence] = (request, completion)
        self._admission.add(completion.sequence)

    def _dequeue(self, completion: Completion, *, keep_prefix: bool = True) -> None:
        if self._owners.pop(completion.sequence, None):
            self._admission.remove(completion.sequence, keep_prefix=keep_prefix)

    def _emit(self, request: Request, completion: Completion, now: float) -> int:
        delta = completion.output.take_delta(request.id, completion.index, now)
        self.events.append(delta)
        if delta.stop:
            self._dequeue(completion)
            request.unfinished.remove(completion)
            if not request.unfinished:
                self._end(request)
        elif completion.is_full:
            # Moving cells would also move them for the sequences that share them, and not every
            # memory can, so the shortened context is prefilled again. It queues like a new prompt,
            # or replies without end could hold every slot for ever.
            self._dequeue(completion)
            completion.shift_context()
            self._enqueue(request, completion)
        return delta.tokens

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
        del self._requests[request.id]
        self._deadlines.pop(request, None)
        for completion in request.unfinished:
            self._dequeue(completion)
        if error:
            self.events.append(Failed.of(request.id, error))
            return
        usage, timings = request.usage.counts(), request.usage.timings(perf_counter())
        self.events.append(Finished(request.id, usage, timings, cancelled=cancelled))
