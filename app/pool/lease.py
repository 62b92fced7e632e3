"""A request's claim on a model, from admission to its last event."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from app.core.jobs import Job
from app.core.loading import ModelInfo
from app.pool.workers.client import WorkerClient
from app.pool.workers.events import Events

# How long a finished reply may lie unread before it stops keeping its model loaded.
_UNREAD_SECONDS = 5.0


class Lender(Protocol):
    async def acquire(self, lease: "Lease") -> tuple[WorkerClient, ModelInfo]: ...

    def release(self, lease: "Lease") -> None: ...


class Lease:
    """Leaving it, or one of its runs, never awaits, so no cancellation can leak it."""

    info: ModelInfo

    def __init__(self, lender: Lender, reader_buffer: int) -> None:
        self._lender = lender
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
    async def run(self, *jobs: Job) -> AsyncIterator[Events]:
        """Submit jobs together, and cancel those still unfinished on leaving. One run at a time."""
        # The worker may have died, or been let go, since the lease began.
        worker = await self._acquire()
        unread: asyncio.TimerHandle | None = None

        def on_settled() -> None:
            nonlocal unread
            worker.cancel(ids)
            unread = asyncio.get_running_loop().call_later(_UNREAD_SECONDS, self._release)

        events = Events(len(jobs), self._reader_buffer, on_settled)
        ids = worker.submit(jobs, events, self._admitted)
        try:
            yield events
        finally:
            events.close()
            if unread:
                unread.cancel()
            else:
                worker.cancel(ids)

    async def _acquire(self) -> WorkerClient:
        started = time.monotonic()
        worker, self.info = await self._lender.acquire(self)
        self.load_seconds += time.monotonic() - started
        return worker

    def _release(self) -> None:
        self._lender.release(self)
