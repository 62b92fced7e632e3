"""The engine for embeddings and reranking: inputs from all requests share each pass."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import Protocol

from app.core.errors import WorkerError
from app.core.events import (
    Failed,
    Finished,
    JobEvent,
    Occupancy,
    Ranks,
    Step,
    Timings,
    Usage,
    Vectors,
)
from app.engine.fair_queue import FairQueue
from app.engine.runner import Capacity, Logits, NoRoomError, StepError


@dataclass(frozen=True, slots=True)
class Input:
    tokens: list[int]
    # Where the document begins, in a query and document pair.
    second_segment: int | None = None


class Encoder(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def encode(self, inputs: list[Input]) -> list[Logits]:
        """One pooled vector for each input."""


@dataclass(slots=True, eq=False)
class PoolingRequest:
    id: int
    inputs: list[Input]
    is_rerank: bool
    tenant: str
    arrived: float
    accepted: float
    scheduled: float | None = None
    # Inputs given to a pass so far, and the results of those that came back.
    taken: int = 0
    results: list[Logits] = field(default_factory=list)


class Pooler:
    def __init__(self, encoder: Encoder, pass_tokens: int) -> None:
        self._encoder = encoder
        # An encoder attends across its whole batch, so past some size a pass only gets slower.
        self._pass_tokens = min(pass_tokens, encoder.capacity.batch_tokens)
        self._requests: dict[int, PoolingRequest] = {}
        self._queue: FairQueue[PoolingRequest] = FairQueue(lambda request: request.tenant)
        self.events: list[JobEvent] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    def occupancy(self) -> Occupancy:
        running = sum(request.taken > 0 for request in self._requests.values())
        return Occupancy(running=running, waiting=len(self._requests) - running)

    def submit(self, request: PoolingRequest) -> None:
        self._requests[request.id] = request
        self._queue.append(request)

    def cancel(self, job_id: int) -> None:
        if request := self._requests.get(job_id):
            self._end(request, self._finished(request, cancelled=True))

    def step(self) -> Step | None:
        started = perf_counter()
        owners, inputs = self._fill_pass(started)
        if not inputs:
            return None
        run_started = perf_counter()
        try:
            results = self._encoder.encode(inputs)
        except (NoRoomError, StepError) as error:
            for request in set(owners):
                failure = WorkerError(f"The model failed a step: {error}")
                self._end(request, Failed.of(request.id, failure))
            return None
        run_seconds = perf_counter() - run_started
        for request, result in zip(owners, results, strict=True):
            request.results.append(result)
            if len(request.results) == len(request.inputs):
                self.events.append(_answer(request))
                self._end(request, self._finished(request))
        seconds = perf_counter() - started
        return Step(
            prefill_tokens=sum(len(each.tokens) for each in inputs),
            prefill_seconds=seconds,
            sequences=len(inputs),
            overhead_seconds=seconds - run_seconds,
        )

    def _fill_pass(self, now: float) -> tuple[list[PoolingRequest], list[Input]]:
        """Take one input from each request in turn, so that a large one delays no small one."""
        owners: list[PoolingRequest] = []
        inputs: list[Input] = []
        room = self._pass_tokens
        while self._queue and len(inputs) < self._encoder.capacity.slots:
            request = self._queue.peek()
            room -= len(request.inputs[request.taken].tokens)
            if inputs and room < 0:
                break
            self._queue.pop()
            owners.append(request)
            inputs.append(request.inputs[request.taken])
            request.taken += 1
            request.scheduled = request.scheduled or now
            if request.taken < len(request.inputs):
                self._queue.append(request)
        return owners, inputs

    def _end(self, request: PoolingRequest, event: Finished | Failed) -> None:
        del self._requests[request.id]
        if request.taken < len(request.inputs):
            self._queue.remove(request)
        self.events.append(event)

    @staticmethod
    def _finished(request: PoolingRequest, *, cancelled: bool = False) -> Finished:
        now = perf_counter()
        scheduled = request.scheduled or now
        usage = Usage(prompt_tokens=sum(len(i.tokens) for i in request.inputs[: request.taken]))
        timings = Timings(
            tokenize=request.accepted - request.arrived,
            queue=scheduled - request.accepted,
            prefill=now - scheduled,
        )
        return Finished(request.id, usage, timings, cancelled=cancelled)


def _answer(request: PoolingRequest) -> Ranks | Vectors:
    if request.is_rerank:
        return Ranks(request.id, [float(result[0]) for result in request.results])
    return Vectors(request.id, [result.astype("<f4").tobytes() for result in request.results])
