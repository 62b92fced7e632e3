"""The engine for embeddings and reranking: inputs from all requests share each pass."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import NamedTuple, Protocol

from app.core.errors import WorkerError
from app.core.events import (
    Failed,
    Finished,
    JobEvent,
    Occupancy,
    Ranks,
    Scheduled,
    Step,
    Timings,
    Usage,
    Vectors,
)
from app.core.fairness import FairQueue
from app.engine.runner import Capacity, Logits, NoRoomError, StepError

_FILLERS_TRIED = 32


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """One text, or one pair of query and document, that yields one vector."""

    tokens: list[int]
    # Where the document begins, in a query and document pair.
    second_segment: int | None = None
    # It is a further chunk of the same document as the input before it.
    continues: bool = False
    # The request's fields that were cut to make it.
    truncated: tuple[str, ...] = ()


class EncoderRunner(Protocol):
    """A model that pools each input into a vector."""

    @property
    def capacity(self) -> Capacity: ...

    def encode(self, inputs: list[EncoderInput]) -> list[Logits]:
        """One pooled vector for each input."""


@dataclass(slots=True, eq=False)
class EncoderRequest:
    """An embedding or rerank job, tokenised and ready to be batched."""

    id: int
    inputs: list[EncoderInput]
    is_rerank: bool
    tenant: str
    arrived: float
    accepted: float
    background: bool = False
    scheduled: float | None = None
    # Inputs given to a pass so far, and the results of those that came back.
    taken: int = 0
    results: list[Logits] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Pass:
    owners: list[EncoderRequest]
    inputs: list[EncoderInput]


class _Flight(NamedTuple):
    work: _Pass
    lane: EncoderRunner
    results: Future[list[Logits]]


class EncoderEngine:
    """`lanes` are encoders that split the threads of `encoder`, and can all run at once.

    They take over while there is work for more than one. Otherwise `encoder` runs alone, so that
    a lone request gets every thread.
    """

    def __init__(
        self, encoder: EncoderRunner, pass_tokens: int, lanes: Sequence[EncoderRunner] = ()
    ) -> None:
        self._encoder = encoder
        # An encoder attends across its whole batch, so past some size a pass only gets slower.
        self._pass_tokens = pass_tokens
        self._lanes = lanes
        self.uses_lanes = bool(lanes)
        self._threads = ThreadPoolExecutor(max(1, len(lanes)), "lane")
        # Oldest first. They land in this order, which keeps each request's results in order.
        self._flights: deque[_Flight] = deque()
        self._requests: dict[int, EncoderRequest] = {}
        # By whether they are background work.
        self._queues: dict[bool, FairQueue[EncoderRequest]] = {
            rank: FairQueue(lambda request: request.tenant) for rank in (False, True)
        }
        self._holds_background = False
        # All of a busy worker's time is charged to some step, the loop's own work included.
        self._since = 0.0
        self.events: list[JobEvent] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self._flights)

    @property
    def can_step(self) -> bool:
        return bool(self._queue or self._flights)

    @property
    def _queue(self) -> FairQueue[EncoderRequest]:
        """The requests that the next pass may take."""
        return self._queues[not (self._queues[False] or self._holds_background)]

    def hold_background(self, is_on: bool) -> None:
        if not self.can_step:
            self._since = perf_counter()
        self._holds_background = is_on

    def occupancy(self) -> Occupancy:
        running = [request for request in self._requests.values() if request.taken]
        return Occupancy(
            running=len(running),
            background=sum(request.background for request in running),
            waiting=len(self._requests) - len(running),
        )

    def submit(self, request: EncoderRequest) -> None:
        if not self.can_step:
            self._since = perf_counter()
        self._requests[request.id] = request
        self._queues[request.background].append(request)

    def cancel(self, job_id: int) -> None:
        if request := self._requests.get(job_id):
            self._end(request, self._finished(request, cancelled=True))

    def step(self, send_events: Callable[[], None] = lambda: None) -> Step | None:
        """Finish one pass. Others may still be running in their lanes."""
        if self._flights:
            work = self._flights[0].work
        elif self._queue:
            fits_lane = self._next_fits_lane()
            work = self._fill_pass(self._lanes[0] if fits_lane else self._encoder)
            if fits_lane and self._next_fits_lane():
                self._launch(work, self._lanes[0])
        else:
            return None
        # A request counts as running from the start of its first pass.
        if self.events:
            send_events()
        run_started = perf_counter()
        try:
            results = self._land() if self._flights else self._encoder.encode(work.inputs)
        except (NoRoomError, StepError) as error:
            for request in set(filter(self._is_open, work.owners)):
                failure = WorkerError(f"The model failed a step: {error}")
                self._end(request, Failed.of(request.id, failure))
            return None
        run_seconds = perf_counter() - run_started
        for request, result in zip(work.owners, results, strict=True):
            request.results.append(result)
            if len(request.results) == len(request.inputs) and self._is_open(request):
                self.events.append(_answer(request))
                self._end(request, self._finished(request))
        seconds = perf_counter() - self._since
        self._since += seconds
        return Step(
            prefill_tokens=sum(len(each.tokens) for each in work.inputs),
            prefill_seconds=seconds,
            sequences=len(work.inputs),
            overhead_seconds=seconds - run_seconds,
            background=work.owners[0].background,
        )

    def _land(self) -> list[Logits]:
        """Wait for the oldest pass, and meanwhile give work to each lane that is or falls idle."""
        while True:
            busy = {each.lane: each.results for each in self._flights if not each.results.done()}
            has_landed = self._flights[0].results not in busy.values()
            for lane in self._lanes:
                if lane not in busy and self._next_fits_lane():
                    busy[lane] = self._launch(self._fill_pass(lane), lane)
            if has_landed:
                return self._flights.popleft().results.result()
            wait(busy.values(), return_when=FIRST_COMPLETED)

    def _launch(self, work: _Pass, lane: EncoderRunner) -> Future[list[Logits]]:
        results = self._threads.submit(lane.encode, work.inputs)
        self._flights.append(_Flight(work, lane, results))
        return results

    def _next_fits_lane(self) -> bool:
        if not (self.uses_lanes and self._queue):
            return False
        return _next_length(self._queue.peek()) <= self._lanes[0].capacity.batch_tokens

    def _fill_pass(self, encoder: EncoderRunner) -> _Pass:
        """Take one input from each request in turn, so that a large one delays no small one."""
        work, now, queue = _Pass([], []), perf_counter(), self._queue
        room = min(self._pass_tokens, encoder.capacity.batch_tokens)
        while queue and len(work.inputs) < encoder.capacity.slots:
            if not work.inputs or _next_length(queue.peek()) <= room:
                request = queue.pop()
            elif filler := self._best_filler(room):
                queue.remove(request := filler)
            else:
                break
            room -= _next_length(request)
            work.owners.append(request)
            work.inputs.append(request.inputs[request.taken])
            request.taken += 1
            if request.scheduled is None:
                request.scheduled = now
                self.events.append(Scheduled(request.id, now, request.accepted - request.arrived))
            if request.taken < len(request.inputs):
                queue.append(request)
        return work

    def _best_filler(self, room: int) -> EncoderRequest | None:
        """Attention pays for whole tiles, so what is left of a pass is given out of turn."""
        waiting = islice(self._queue, _FILLERS_TRIED)
        fitting = (request for request in waiting if _next_length(request) <= room)
        return max(fitting, key=_next_length, default=None)

    def _is_open(self, request: EncoderRequest) -> bool:
        """A request may be cancelled, or fail, while a lane holds some of its inputs."""
        return self._requests.get(request.id) is request

    def _end(self, request: EncoderRequest, event: Finished | Failed) -> None:
        del self._requests[request.id]
        if request.taken < len(request.inputs):
            self._queues[request.background].remove(request)
        self.events.append(event)

    @staticmethod
    def _finished(request: EncoderRequest, *, cancelled: bool = False) -> Finished:
        now = perf_counter()
        scheduled = request.scheduled or now
        usage = Usage(prompt_tokens=sum(len(i.tokens) for i in request.inputs[: request.taken]))
        timings = Timings(
            tokenize=request.accepted - request.arrived,
            queue=scheduled - request.accepted,
            prefill=now - scheduled,
        )
        return Finished(request.id, usage, timings, cancelled=cancelled)


def _next_length(request: EncoderRequest) -> int:
    return len(request.inputs[request.taken].tokens)


def _answer(request: EncoderRequest) -> Ranks | Vectors:
    truncated = [name for each in request.inputs for name in each.truncated]
    if request.is_rerank:
        logits: list[float] = []
        for pair, result in zip(request.inputs, request.results, strict=True):
            logit = float(result[0])
            logits.append(max(logit, logits.pop()) if pair.continues else logit)
        return Ranks(request.id, logits, truncated)
    vectors = [result.astype("<f4").tobytes() for result in request.results]
    return Vectors(request.id, vectors, truncated)
