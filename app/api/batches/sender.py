"""Sends a batch's lines to their models, and sends again those that may yet succeed."""

import asyncio
import logging
import math
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec
from starlette.datastructures import State

from app.api.batches.dispatch import Dispatcher, Reply
from app.api.batches.input_file import InputFile, Line, LineRequest
from app.api.batches.objects import BatchError, StoredBatch
from app.api.batches.results import Results
from app.core.errors import CorralError, ModelLoadError, ModelNotFoundError, WorkerError
from app.core.loading import Task
from app.pool.pool import Pool

logger = logging.getLogger(__name__)

# The sequences that batches keep open on a model: twice as many as it ever runs by default.
_WINDOW = 256
# After each crash that a line has seen, it takes more of the window, and at last runs alone. So a
# line that crashes its worker fails by itself, and before the pool would call that a crash loop.
_SHARE_AFTER_CRASHES = (1, _WINDOW // 16, _WINDOW, _WINDOW)
# A model that has answered none of the batch's lines may fail to load for this long.
_LOAD_PATIENCE_SECONDS = 30.0
# A limit may be lifted sooner than its refusal says.
_LONGEST_PAUSE_SECONDS = 15.0
_POLL_SECONDS = 0.25
_LOOK_AGAIN_SECONDS = 1.0


class Window:
    """The room that all batches share on one model. They get it in the order that they ask."""

    def __init__(self) -> None:
        self._free = _WINDOW
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, share: int) -> None:
        async with self._turn:
            while self._free < share:
                self._freed.clear()
                await self._freed.wait()
            self._free -= share

    def give_back(self, share: int, _: object) -> None:
        self._free += share
        self._freed.set()


@dataclass(slots=True)
class _Queue:
    """The lines that have yet to be sent to one model."""

    window: Window
    has_answered: bool
    # The model was here, so only a reload can have taken it away, and another may bring it back.
    was_found: bool
    lines: deque[Line] = field(default_factory=deque)
    load_deadline: float = math.inf


class Sender:
    """Gives each line its result. A refusal that will pass pauses the batch instead."""

    def __init__(
        self,
        batch: StoredBatch,
        results: Results,
        state: State,
        dispatcher: Dispatcher,
        windows: defaultdict[str | None, Window],
    ) -> None:
        self._batch = batch
        self._results = results
        self._state = state
        self._dispatcher = dispatcher
        self._windows = windows
        self._crashes: Counter[int] = Counter()
        self._refusal: BatchError | None = None
        self._resume_at = -math.inf

    @property
    def refusal(self) -> BatchError | None:
        """Why it is paused. A pause lasts through the attempt that finds it still in force."""
        return self._refusal if time.monotonic() < self._resume_at + _LOOK_AGAIN_SECONDS else None

    async def send(self, file: InputFile, lines: list[Line], has_room: Callable[[], bool]) -> None:
        """Finishes with each model before it begins the next, so that each is loaded once."""
        for queue in await self._queues(lines):
            # Lines can be put back after the last has been sent.
            while queue.lines:
                async with asyncio.TaskGroup() as running:
                    while queue.lines:
                        if time.monotonic() < self._resume_at or not has_room():
                            await asyncio.sleep(_POLL_SECONDS)
                        else:
                            await self._start(file, queue, running)

    async def _queues(self, lines: list[Line]) -> list[_Queue]:
        """One for each model and adapter. Those that are loaded come first."""
        pool: Pool = self._state.pool
        names = {line.model for line in lines}
        found = await find_models(pool, self._batch.endpoint, names, self._batch.models)
        has_answered = bool(self._batch.model and self._batch.request_counts.completed)
        queues: dict[tuple[str | None, str | None], _Queue] = {}
        for line in lines:
            target = found.get(line.model, (None, None))
            if target not in queues:
                queues[target] = _Queue(self._windows[target[0]], has_answered, line.model in found)
            queues[target].lines.append(line)
        loaded = {None, *(status.id for status in pool.statuses() if status.state == "ready")}
        return [queues[t] for t in sorted(queues, key=lambda t: (t[0] not in loaded, t[0] or ""))]

    async def _start(self, file: InputFile, queue: _Queue, running: asyncio.TaskGroup) -> None:
        line = queue.lines.popleft()
        request = await asyncio.to_thread(file.read, line)
        if request.error:
            self._results.add_error(line.number, request.custom_id, request.error)
            return
        # Batches take at most a quarter of a model's queue, and leave the rest to `flex` requests.
        least = math.ceil(4 * _WINDOW / self._state.settings.limits.queue_depth)
        after_crashes = _SHARE_AFTER_CRASHES[self._crashes[line.number]]
        share = min(max(line.sequences, least, after_crashes), _WINDOW)
        await queue.window.take(share)
        task = running.create_task(self._answer(line, request, queue))
        task.add_done_callback(partial(queue.window.give_back, share))

    async def _answer(self, line: Line, request: LineRequest, queue: _Queue) -> None:
        try:
            holder = await self._state.keyring.caller(self._batch.tenant)
        except CorralError as error:
            # If the key is gone for good, the runner is about to end the batch.
            self._pause(BatchError(code=error.code, message=error.message))
        else:
            request_id = f"req_{uuid.uuid4().hex}"
            caller = replace(holder, request_id=request_id, background=True, batch=self._batch.id)
            reply = await self._dispatcher.post(self._batch.endpoint, request.body, caller)
            if reply.status == 200 or not self._may_pass(reply, line, queue):
                queue.has_answered |= reply.status == 200
                self._results.add_reply(line.number, request.custom_id, reply, caller)
                return
            # A refused attempt owes nothing, unless it outran its key's budget.
            caller.record.settle(True)
        self._state.metrics.batches.retries += 1
        queue.lines.appendleft(line)

    def _may_pass(self, reply: Reply, line: Line, queue: _Queue) -> bool:
        """Whether to send a refused line again. If need be, it pauses the batch first."""
        error = BatchError(**msgspec.json.decode(reply.body)["error"])
        if error.code == WorkerError.default_code:
            self._crashes[line.number] += 1
            return self._crashes[line.number] < len(_SHARE_AFTER_CRASHES)
        if error.code == ModelLoadError.default_code:
            deadline = time.monotonic() + _LOAD_PATIENCE_SECONDS
            queue.load_deadline = min(queue.load_deadline, deadline)
            if not queue.has_answered and time.monotonic() > queue.load_deadline:
                return False
        elif error.code == ModelNotFoundError.default_code:
            if not queue.was_found:
                return False
        elif reply.status not in (429, 503):
            return False
        self._pause(error, float(reply.headers.get("retry-after", 1)))
        return True

    def _pause(self, refusal: BatchError, seconds: float = 1.0) -> None:
        if not self.refusal:
            logger.warning("The batch %s is paused. %s", self._batch.id, refusal.message)
        self._refusal = refusal
        self._resume_at = time.monotonic() + min(seconds, _LONGEST_PAUSE_SECONDS)


async def find_models(
    pool: Pool, endpoint: str, names: Iterable[str | None], allowed: Collection[str] | None
) -> dict[str | None, tuple[str, str | None]]:
    """The id and the adapter that each name stands for. An unknown name is left out."""
    task: Task = "embed" if endpoint == "/v1/embeddings" else "generate"
    found = {}
    for name in names:
        try:
            target = await pool.choose(name, task, allowed)
            found[name] = target.id, target.adapter
        except CorralError:
            # Every line of a file can have a wrong name of its own.
            await asyncio.sleep(0)
    return found
