"""What the front holds of a worker's events: each request's unread ones, and its prompts' records.

With a buffer for each request, a slow reader never stalls the worker.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from app.core.errors import CorralError, OverloadedError
from app.core.events import Delta, Failed, Finished, JobEvent
from app.core.jobs import Generate
from app.core.prompt import PromptRecord
from app.metrics.meters import JobMeter

# Roughly what each object costs in memory.
_DELTA_BYTES = 200
_PIECE_BYTES = 110
_CANDIDATE_BYTES = 150
# About 250 prompts of 32,000 tokens.
_LOG_BYTES = 2**21
_LOG_RECORDS = 2048

# It sees each job's index and event, even once the reader has gone. An error ends the request.
Watcher = Callable[[int, JobEvent], CorralError | None]


class PausedJob(NamedTuple):
    """A job between two workers."""

    # Its index among its request's jobs.
    place: int
    # It carries its progress.
    job: Generate
    meter: JobMeter
    so_far: Finished


class Events:
    """The events of one request's jobs, as an async iterator of `(index of the job, event)`.

    It ends when every job has finished, and raises if one fails or if more than `max_bytes` lie
    unread. `on_settled` is called once, as soon as nothing more is wanted from the worker.
    `on_paused` is called whenever every job that is left has been paused. The reader sees no pause.
    """

    def __init__(
        self,
        jobs: int,
        max_bytes: int,
        on_settled: Callable[[], None],
        on_paused: Callable[[], None],
        watch: Watcher | None = None,
    ) -> None:
        # Seconds for which events lay here unread.
        self.delivery_seconds = 0.0
        self.paused: list[PausedJob] = []
        self._unfinished = jobs
        self._max_bytes = max_bytes
        self._on_settled = on_settled
        self._on_paused = on_paused
        self._watch = watch
        self._buffer: deque[tuple[int, JobEvent, int]] = deque()
        self._bytes = 0
        self._unread_since = 0.0
        self._error: CorralError | None = None
        self._reader: asyncio.Future[None] | None = None

    def __aiter__(self) -> "Events":
        return self

    async def __anext__(self) -> tuple[int, JobEvent]:
        while not self._buffer:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        index, event, size = self._buffer.popleft()
        self._bytes -= size
        if not self._buffer:
            self.delivery_seconds += time.monotonic() - self._unread_since
        return index, event

    def put(self, index: int, event: JobEvent, now: float) -> None:
        refusal = self._watch(index, event) if self._watch else None
        if not self._unfinished:
            return
        if refusal:
            self.fail(refusal)
        elif isinstance(event, Failed):
            self.fail(event.error())
        elif self._bytes > self._max_bytes and now != self._unread_since:
            # A single frame may exceed the limit, since the reader has had no chance to take it.
            self._buffer.clear()
            self._drop_paused()
            self.fail(
                OverloadedError(
                    "The reply was cancelled because it was not being read: more than "
                    f"{self._max_bytes} bytes were waiting (limits.reader_buffer)."
                )
            )
        else:
            self._append(index, event, now)
        self._wake_reader()

    def pause(self, job: PausedJob) -> None:
        self.paused.append(job)
        if not self._unfinished:
            self._drop_paused()
        elif len(self.paused) == self._unfinished:
            self._on_paused()

    def take_paused(self) -> list[PausedJob]:
        paused, self.paused = self.paused, []
        return sorted(paused, key=lambda job: job.place)

    def fail(self, error: CorralError) -> None:
        self._error = error
        self._unfinished = 0
        for job in self.take_paused():
            job.meter.record(Failed.of(job.so_far.job, error), time.monotonic())
        self._on_settled()
        self._wake_reader()

    def close(self) -> None:
        """The reader has gone: drop whatever else arrives."""
        self._unfinished = 0
        self._buffer.clear()
        self._drop_paused()

    def _drop_paused(self) -> None:
        """No worker will end these jobs, so they are counted as cancelled here."""
        for job in self.take_paused():
            job.meter.record(job.so_far, time.monotonic())

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _append(self, index: int, event: JobEvent, now: float) -> None:
        if not self._buffer:
            self._unread_since = now
        size = _size(event) if isinstance(event, Delta) else 0
        self._bytes += size
        self._buffer.append((index, event, size))
        if isinstance(event, Finished):
            self._unfinished -= 1
            if not self._unfinished:
                self._on_settled()
            elif len(self.paused) == self._unfinished:
                self._on_paused()


def _size(delta: Delta) -> int:
    size = _DELTA_BYTES
    for piece in delta.pieces:
        size += _PIECE_BYTES + len(piece.text)
    if delta.logprobs:
        size += _CANDIDATE_BYTES * sum(1 + len(token.top) for token in delta.logprobs)
    return size


class PromptLog:
    """A model's newest records. The front keeps them, and hands them to each new worker."""

    def __init__(self) -> None:
        self._records: deque[PromptRecord] = deque()
        self._bytes = 0

    @property
    def records(self) -> tuple[PromptRecord, ...]:
        return tuple(self._records)

    def add(self, record: PromptRecord) -> None:
        self._records.append(record)
        self._bytes += len(record.hashes)
        while self._bytes > _LOG_BYTES or len(self._records) > _LOG_RECORDS:
            self._bytes -= len(self._records.popleft().hashes)
