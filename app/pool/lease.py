"""A request's hold on a model, which keeps it loaded from admission to the last event.

If the model must make way meanwhile, the lease waits for its next load, and resumes its jobs there.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import copy_context

from app.core.caller import Timeline
from app.core.errors import CorralError, OverloadedError, UnavailableError
from app.core.jobs import Job
from app.core.loading import ModelInfo
from app.metrics.registry import Metrics
from app.pool.demand import Claim
from app.pool.entry import ModelInstance, PoolEntry
from app.pool.files import FileChange
from app.pool.workers.events import Events, Watcher

# How long a finished reply may lie unread before it stops keeping its model loaded.
_UNREAD_SECONDS = 5.0


async def hold(entry: PoolEntry, claim: Claim, paused_context: int = 0) -> ModelInstance:
    """Wait until the model is ready. It then stays loaded until the claim is released."""
    arrived = time.monotonic()
    # This is a loop because the worker can die between the answer and this task's next turn.
    while not (entry.instance and claim in entry.demand.holders):
        answer = entry.ask(claim, arrived, paused_context)
        try:
            await answer
        except BaseException:
            entry.release(claim)
            raise
    return entry.instance


class Lease:
    """A context manager that loads a model if need be, keeps it loaded, and runs jobs on it.

    Leaving a lease or one of its runs never awaits, so a cancellation cannot leak the hold.
    """

    info: ModelInfo

    def __init__(
        self, entry: PoolEntry, metrics: Metrics, reader_buffer: int, *, background: bool
    ) -> None:
        self._entry = entry
        self._metrics = metrics
        self._claim = Claim("background" if background else "person")
        self._reader_buffer = reader_buffer
        self._admitted = time.monotonic()
        # Seconds spent waiting for the model.
        self.load_seconds = 0.0

    async def __aenter__(self) -> "Lease":
        await self._acquire()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._release()

    @asynccontextmanager
    async def run(
        self,
        *jobs: Job,
        is_last: bool = True,
        timeline: Timeline | None = None,
        watch: Watcher | None = None,
    ) -> AsyncIterator[Events]:
        """Submit jobs together, and cancel those still unfinished on leaving. One run at a time."""
        # The worker may have died, or the hold may have lapsed, since the lease began.
        instance = await self._acquire()
        unread: asyncio.TimerHandle | None = None
        resuming: asyncio.Task[None] | None = None
        change: FileChange | None = None
        ids: list[int] = []
        # A worker's events arrive outside the request's task, and so without its tenant.
        context = copy_context()

        def on_settled() -> None:
            nonlocal unread, change
            change = instance.files.change()
            instance.worker.cancel(ids)
            unread = asyncio.get_running_loop().call_later(_UNREAD_SECONDS, self._release)

        def on_paused() -> None:
            nonlocal resuming
            resuming = asyncio.create_task(resume(), context=context)

        async def resume() -> None:
            nonlocal instance, ids
            try:
                adapter = events.paused[0].job.adapter
                instance = await self._wait_for_turn(instance, adapter, timeline or Timeline())
            except CorralError as error:
                events.fail(error)
            else:
                ids = instance.worker.resume(events)

        events = Events(len(jobs), self._reader_buffer, on_settled, on_paused, watch)
        ids = instance.worker.submit(jobs, events, self._admitted, is_last=is_last)
        try:
            yield events
            if change and change.corrupts:
                self._entry.watch.check()
                raise UnavailableError(f"The reply cannot be trusted, because {change}. Ask again.")
        finally:
            events.close()
            if resuming:
                resuming.cancel()
            if unread:
                unread.cancel()
            else:
                instance.worker.cancel(ids)

    async def _acquire(self) -> ModelInstance:
        entry, started = self._entry, time.monotonic()
        try:
            if entry.demand.is_full_for(self._claim):
                raise OverloadedError(
                    f"The model {entry.id!r} already has {entry.demand.queue_depth} requests "
                    "(limits.queue_depth). Try again shortly."
                )
            instance = await hold(entry, self._claim)
        except CorralError as error:
            self._metrics.rejected(entry.id, error.code)
            raise
        except asyncio.CancelledError:
            entry.metrics.outcomes["cancelled"] += 1
            raise
        self.info = instance.info
        self.load_seconds += time.monotonic() - started
        return instance

    async def _wait_for_turn(
        self, last: ModelInstance, adapter: str | None, timeline: Timeline
    ) -> ModelInstance:
        """Let the model go, and return its next load, if paused jobs can go on there."""
        started, phase = time.monotonic(), timeline.phase
        timeline.enter("load")
        # After a `release`, a removed model would leave before the claim had become a waiter.
        self._entry.demand.let_go(self._claim)
        try:
            instance = await hold(self._entry, self._claim, last.placement.options.context)
        except CorralError:
            self._release()
            raise
        self.load_seconds += time.monotonic() - started
        if timeline.phase == "load":
            timeline.enter(phase)
        if not instance.files.computes_like(last.files, adapter):
            raise UnavailableError(
                "The reply was paused so that other requests could have their turn, and cannot go "
                f"on, because a file of the model {self._entry.id!r} was replaced. Ask again."
            )
        return instance

    def _release(self) -> None:
        self._entry.release(self._claim)
