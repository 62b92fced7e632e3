"""Runs work ahead while no request wants the device, and stops it as soon as one does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass

from app.core.jobs import Generate
from app.pool.entry import PoolEntry
from app.pool.workers.client import WorkerClient

logger = logging.getLogger(__name__)

# A program sends its next request at once, and would only have to wait for the first chunk.
_QUIET_SECONDS = 0.2
# Each holds a whole conversation, with its images.
_MOST_WAITING = 8

# What a conversation is known by. A later turn's starts with an earlier one's.
Subject = tuple[object, ...]
# Renders the next prompt, and gives None if there is nothing to gain.
Predict = Callable[[], Awaitable[Generate | None]]


@dataclass(frozen=True, slots=True, eq=False)
class _Work:
    entry: PoolEntry
    worker: WorkerClient
    subject: Subject
    predict: Predict


class WorkAhead:
    """The conversations whose next prompts are yet to be prefilled, one at a time, newest first.

    This work takes no lease and is no job of a request, so nothing that decides on loads, idle
    timers or usage sees it. It is dropped with its worker. Even its rendering waits for a quiet
    moment, so that it never slows a stream.
    """

    def __init__(self, is_free: Callable[[PoolEntry], bool]) -> None:
        self._is_free = is_free
        self._waiting: list[_Work] = []
        self._current: tuple[_Work, asyncio.Task[None]] | None = None

    def add(self, entry: PoolEntry, subject: Subject, predict: Predict) -> None:
        if entry.instance:
            work = _Work(entry, entry.instance.worker, subject, predict)
            self._waiting = [work, *self._waiting][:_MOST_WAITING]
            self.review()

    def note_request(self, subject: Subject) -> None:
        """A conversation that has gone on has no more use for its prediction."""
        self._waiting = [w for w in self._waiting if subject[: len(w.subject)] != w.subject]
        self.review()

    def review(self) -> None:
        """Call this whenever a model's jobs, waiters or state may have changed."""
        self._waiting = [
            w for w in self._waiting if w.entry.instance and w.entry.instance.worker is w.worker
        ]
        if self._current:
            work, task = self._current
            if work in self._waiting and self._is_free(work.entry):
                return
            # The worker must hear this before the job that is about to be sent.
            work.worker.stop_ahead()
            task.cancel()
            self._current = None
        if ready := next((w for w in self._waiting if self._is_free(w.entry)), None):
            # The task must not inherit the key or the trace of whichever request has just ended.
            self._current = ready, asyncio.create_task(self._run(ready), context=Context())

    async def _run(self, work: _Work) -> None:
        await asyncio.sleep(_QUIET_SECONDS)
        try:
            if job := await work.predict():
                await work.worker.work_ahead(job)
        except Exception:
            logger.exception("Work ahead for %s failed", work.entry.id)
        self._waiting.remove(work)
        self._current = None
        self.review()
