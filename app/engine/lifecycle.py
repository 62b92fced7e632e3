"""What happens to a request outside its passes: its start, its deltas, a pause and its end."""

import math
from dataclasses import dataclass
from time import perf_counter

from app.core.errors import CorralError
from app.core.events import Failed, JobEvent, Occupancy, Paused, PromptLogprobs
from app.engine import progress
from app.engine.completion import Completion
from app.engine.pacing import StepMeter
from app.engine.request import Request, as_failure
from app.engine.scheduling.scheduler import ScheduledBatch, Scheduler
from app.engine.sequence import NO_SLOT, Sequence

Owner = tuple[Request, Completion]


@dataclass(slots=True)
class _Comeback:
    # When the first of its passes in this worker began.
    began: float | None = None
    # It is not paused before this. Infinite until it has computed something new.
    safe_until: float = math.inf


class Pausing:
    """A request is paused at once, unless it is running and is still paying for its last pause.

    A resumed request whose cells were not saved is prefilled again, which may take longer than its
    turn, so two such requests would swap their models for ever and write nothing. So it first
    catches up, and then runs for as long again as that took.
    """

    def __init__(self) -> None:
        # In the order of asking, which is the order in which they resume.
        self._asked: dict[Request, None] = {}
        self._comebacks: dict[Request, _Comeback] = {}

    def __bool__(self) -> bool:
        return bool(self._asked or self._comebacks)

    def ask(self, request: Request) -> None:
        self._asked[request] = None

    def note_resumed(self, request: Request) -> None:
        self._comebacks[request] = _Comeback()

    def note_pass(
        self, batch: ScheduledBatch, requests: list[Request], began: float, now: float
    ) -> None:
        for request, sequence in zip(requests, batch.sequences, strict=True):
            comeback = self._comebacks.get(request)
            if comeback and comeback.safe_until == math.inf:
                comeback.began = began if comeback.began is None else comeback.began
                if sequence not in batch.silent or sequence.computed > request.computed_before:
                    cost = now - comeback.began + (request.rebuild_seconds or 0.0)
                    comeback.safe_until = now + cost

    def due(self, now: float) -> list[Request]:
        return [request for request in self._asked if not self._is_safe(request, now)]

    def forget(self, request: Request) -> None:
        self._asked.pop(request, None)
        self._comebacks.pop(request, None)

    def _is_safe(self, request: Request, now: float) -> bool:
        comeback = self._comebacks.get(request)
        if not comeback or now >= comeback.safe_until:
            return False
        return any(each.sequence.slot != NO_SLOT for each in request.unfinished)


class Lifecycle:
    """Holds the engine's requests, queues their sequences, and gives each one last event.

    Whatever starts or ends a sequence may edit the KV cache, and so must wait for a pass in flight.
    """

    def __init__(self, scheduler: Scheduler, meter: StepMeter, events: list[JobEvent]) -> None:
        self._scheduler = scheduler
        self._admission = scheduler.admission
        self._meter = meter
        self._events = events
        self._deadlines: dict[Request, float] = {}
        # Completions with tokens that no delta has carried yet.
        self._held: dict[Completion, Request] = {}
        self.requests: dict[int, Request] = {}
        # Exactly the sequences that are waiting or running.
        self.owners: dict[Sequence, Owner] = {}
        self.pausing = Pausing()

    def occupancy(self) -> Occupancy:
        running = {self.owners[sequence][0] for sequence in self._admission.contenders}
        if self._scheduler.is_held:
            running.clear()
        cache = self._scheduler.cache
        return Occupancy(
            running=len(running),
            background=sum(request.job.background for request in running),
            waiting=len(self.requests) - len(running),
            active_cells=cache.active_cells,
            used_cells=cache.used_cells,
        )

    def accept(self, request: Request) -> None:
        self.requests[request.id] = request
        if request.rebuild_seconds is None:
            self._events.append(request.accepted)

    def start(self, request: Request) -> None:
        if request.job.stopping.max_seconds is not None:
            self._deadlines[request] = request.usage.arrived + request.job.stopping.max_seconds
        if request.rebuild_seconds is not None:
            self.pausing.note_resumed(request)
        if self._admission.declines(request.completions[0].sequence):
            self.end(request)
        elif request.is_scoring:
            self._enqueue(request, request.completions[0])
        elif request.rebuild_seconds is not None:
            for completion in sorted(request.unfinished, key=lambda each: each.index):
                self._enqueue(request, completion)
        else:
            if request.job.score_from is not None:
                self._events.append(PromptLogprobs(request.id, []))
            self.begin(request, request.completions)

    def begin(self, request: Request, completions: list[Completion]) -> None:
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
            self.end(request, error=as_failure(error))

    def note_scheduled(self, sequences: list[Sequence], now: float) -> None:
        """These are about to run, which ends the wait of a request that has not run before."""
        for sequence in sequences:
            request = self.owners[sequence][0]
            if request.usage.scheduled is None:
                self._events.append(request.note_scheduled(now, sequence.computed))

    def hold(self, request: Request, completion: Completion) -> None:
        """The completion has new tokens, which its next delta will carry."""
        self._held[completion] = request

    def emit_urgent(self, owners: list[Owner]) -> None:
        """Emit the deltas that cannot be held, or whose sequence must not be scheduled as it is."""
        now = perf_counter()
        for request, each in owners:
            if (each.output.stop or each.output.is_urgent or each.is_full) and each in self._held:
                self._emit(request, each, now)

    def emit_held(self, now: float) -> None:
        for completion, request in list(self._held.items()):
            self._emit(request, completion, now)

    def ask_to_pause(self, job_id: int, at_once: bool) -> None:
        if request := self.requests.get(job_id):
            (self._pause if at_once else self.pausing.ask)(request)

    def pause_due(self) -> None:
        if self.pausing:
            for request in self.pausing.due(perf_counter()):
                self._pause(request)

    def cancel(self, job_id: int) -> None:
        if request := self.requests.get(job_id):
            self.end(request, cancelled=True)

    def expire(self, now: float) -> None:
        for request in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            # A prompt's scores are whole or absent, so the time limit waits for them.
            if not request.is_scoring:
                for completion in sorted(request.unfinished, key=lambda each: each.index):
                    completion.output.finish("time_limit")
                    self._emit(request, completion, now)

    def fail_step(self, sequences: list[Sequence], error: CorralError) -> None:
        """End the requests of a pass that failed. Its sequences' cells cannot be trusted."""
        owners = [self.owners[sequence] for sequence in sequences]
        for _, completion in owners:
            self._dequeue(completion, keep_prefix=False)
        for request in {request for request, _ in owners}:
            self.end(request, error=error)

    def end(
        self, request: Request, *, error: CorralError | None = None, cancelled: bool = False
    ) -> None:
        self._remove(request)
        if error:
            self._events.append(Failed.of(request.id, error))
            return
        self._events.append(request.finished(perf_counter(), cancelled=cancelled))

    def _pause(self, request: Request) -> None:
        now = perf_counter()
        for completion in request.completions:
            if completion in self._held:
                self._add_delta(request, completion, now)
        try:
            saved = progress.save(request)
        except Exception as error:
            self.end(request, error=as_failure(error))
        else:
            self._remove(request)
            self._events.append(Paused(request.id, saved, request.finished(now, cancelled=True)))

    def _enqueue(self, request: Request, completion: Completion) -> None:
        self.owners[completion.sequence] = (request, completion)
        self._admission.add(completion.sequence)

    def _dequeue(self, completion: Completion, *, keep_prefix: bool = True) -> None:
        if self.owners.pop(completion.sequence, None):
            self._admission.remove(completion.sequence, keep_prefix=keep_prefix)

    def _add_delta(self, request: Request, completion: Completion, now: float) -> None:
        self._held.pop(completion, None)
        delta = completion.output.take_delta(request.id, completion.index, now)
        self._events.append(delta)
        self._meter.new_tokens += delta.tokens

    def _emit(self, request: Request, completion: Completion, now: float) -> None:
        self._add_delta(request, completion, now)
        if completion.output.stop:
            if self._scheduler.speculator:
                self._scheduler.speculator.finish(completion.sequence)
            self._dequeue(completion)
            request.unfinished.remove(completion)
            if not request.unfinished:
                self.end(request)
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

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        self._deadlines.pop(request, None)
        self.pausing.forget(request)
        for completion in request.completions:
            self._dequeue(completion)
            if completion in self._held:
                self._add_delta(request, completion, perf_counter())
