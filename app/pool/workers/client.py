"""The front's connection to one worker process."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from msgspec.structs import replace

from app.core.errors import InvalidRequestError, ModelLoadError, OutOfMemoryError, WarmUpError
from app.core.events import (
    Failed,
    Finished,
    Frame,
    JobEvent,
    Loaded,
    LoadFailed,
    LoadProgress,
    Occupancy,
    Paused,
    Report,
)
from app.core.framing import FrameDecoder, encode
from app.core.jobs import (
    Cancel,
    Command,
    Detokenize,
    Generate,
    HoldBackground,
    Job,
    Load,
    Pause,
    ShareCpu,
    Shutdown,
    Submit,
    Tokenize,
)
from app.core.loading import LoadSpec, ModelInfo
from app.metrics.meters import JobMeter
from app.metrics.registry import Metrics
from app.pool.workers.events import Events, PausedJob, PromptLog
from app.pool.workers.outbox import Outbox
from app.pool.workers.process import WorkerProcess

logger = logging.getLogger(__name__)

_SPILL_SECONDS = 30.0
# How long a process gets to end by itself once its socket has closed, and again once killed.
_EXIT_SECONDS = 5.0
# Log lines older than this, at the worker's last report, say nothing about its death.
_RELEVANT_LOG_SECONDS = 1.0
# Each event becomes a write to a client. A worker can make them faster than the front can write,
# so the loop polls its other sockets after about this many.
_EVENTS_PER_ITERATION = 128
_AHEAD_LINE = "(ahead)"


@dataclass(slots=True)
class _Route:
    """Where one job's events go."""

    events: Events
    index: int
    job: Job
    meter: JobMeter | None


class WorkerClient(asyncio.Protocol):
    """Starts a worker process, sends it jobs, and routes its events to their requests.

    It kills a worker that stays silent for `hang_timeout` while it has work. `on_busy_change` is
    called when `jobs` or `has_people` may have become true or false, and `on_lost` at its death.
    """

    def __init__(
        self,
        command: Sequence[str],
        metrics: Metrics,
        hang_timeout: float,
        on_busy_change: Callable[[], None],
        model: str,
    ) -> None:
        self.model = model
        self.progress = 0.0
        self.occupancy = Occupancy()
        self.on_lost: Callable[[], None] = lambda: None
        self.prompt_log = PromptLog()
        self._on_busy_change = on_busy_change
        self._metrics = metrics
        self._hang_timeout = hang_timeout
        self._loop = asyncio.get_running_loop()
        self._process = WorkerProcess(model, command)
        self.pid = self._process.pid
        self._decoder = FrameDecoder[Report](Report)
        self._transport: asyncio.Transport | None = None
        self._outbox: Outbox | None = None
        self._reports: deque[Report] = deque()
        self._ids = itertools.count()
        self._routes: dict[int, _Route] = {}
        # Work ahead has no route, so that it does not count as a job. This is its id and its end.
        self._ahead: tuple[int, asyncio.Event] | None = None
        self._thread_cap: int | None = None
        self._is_pausing = self._pauses_at_once = False
        self._people = 0
        self.is_held = False
        self._loaded: asyncio.Future[Loaded | LoadFailed] | None = None
        self._last_heard = time.monotonic()
        self._watchdog: asyncio.TimerHandle | None = None
        self._bytes_read = 0
        self._warming_up = False
        self._fault: str | None = None
        self._stopped = False
        self._lost = asyncio.Event()
        self._connected = self._loop.create_task(
            self._loop.create_unix_connection(lambda: self, sock=self._process.socket)
        )
        self._ended = self._loop.create_task(self._supervise())

    @property
    def jobs(self) -> int:
        return len(self._routes)

    @property
    def background_jobs(self) -> int:
        return len(self._routes) - self._people

    @property
    def is_prefilling(self) -> bool:
        """Background work stands still, even within its prompt, while there are people."""
        routes = self._routes.values()
        meters = (route.meter for route in routes if not (route.job.background and self._people))
        return not self.is_held and any(meter and meter.is_prefilling for meter in meters)

    @property
    def has_people(self) -> bool:
        """Whether any of its jobs is not background work."""
        return self._people > 0

    @property
    def lost(self) -> bool:
        return self._lost.is_set()

    async def load(self, spec: LoadSpec) -> ModelInfo:
        """Raises `OutOfMemoryError` if a smaller placement might succeed."""
        await asyncio.wait([self._connected])
        self._loaded = self._loop.create_future()
        self._expect_reports()
        self._send(Load(spec))
        outcomes: list[asyncio.Future[Any]] = [self._loaded, self._ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self._loaded.done():
            if self._warming_up and not self._fault:
                raise WarmUpError.of(f"{self._ended.result().rstrip('.')}.")
            killed = self._process.was_killed and not self._fault
            raise (OutOfMemoryError if killed else ModelLoadError)(self._ended.result())
        report = self._loaded.result()
        if isinstance(report, LoadFailed):
            raise (OutOfMemoryError if report.out_of_memory else ModelLoadError)(report.reason)
        return report.info

    def submit(
        self, jobs: Sequence[Job], events: Events, admitted: float, *, is_last: bool = True
    ) -> list[int]:
        """Send all of one request's jobs or none. Their events go to `events`.

        Unless `is_last`, the request has more to run, and these jobs alone do not make it succeed.
        """
        ids, data = self._encode(jobs)
        job, now = jobs[0], time.monotonic()
        meters: Sequence[JobMeter | None] = [None] * len(jobs)
        if not isinstance(job, Tokenize | Detokenize):
            meter = self._metrics.meter(
                self.model, job.tenant, admitted, now, background=job.background
            )
            meters = meter.for_jobs(len(jobs), is_last=is_last)
        routes = (_Route(events, index, job, meters[index]) for index, job in enumerate(jobs))
        self._start(dict(zip(ids, routes, strict=True)), data)
        return ids

    def resume(self, events: Events) -> list[int]:
        """Take on one request's paused jobs."""
        paused = events.take_paused()
        ids, data = self._encode([each.job for each in paused])
        routes = (_Route(events, each.place, each.job, each.meter) for each in paused)
        self._start(dict(zip(ids, routes, strict=True)), data)
        return ids

    def cancel(self, ids: Iterable[int]) -> None:
        """The jobs stay routed until the worker ends them, so that their work is still counted."""
        if unfinished := [job_id for job_id in ids if job_id in self._routes]:
            data = b"".join(encode(Cancel(job_id)) for job_id in unfinished)
            self._queue(self._routes[unfinished[0]].job.line, data)

    async def work_ahead(self, job: Generate) -> None:
        """Returns when the job has ended, however it did. The device must be free."""
        (job_id,), data = self._encode([job])
        self._ahead = job_id, (ended := asyncio.Event())
        self.hold_background(False)
        self.cap_threads(None)
        self._queue(_AHEAD_LINE, data)
        await ended.wait()

    def stop_ahead(self) -> None:
        if self._ahead:
            self._queue(_AHEAD_LINE, encode(Cancel(self._ahead[0])))
            self._ahead = None

    def set_pausing(self, is_pausing: bool, *, at_once: bool = False) -> None:
        """While this is set, every reply is paused, including those that are sent later."""
        if (is_pausing, at_once) == (self._is_pausing, self._pauses_at_once):
            return
        self._is_pausing, self._pauses_at_once = is_pausing, at_once
        if is_pausing and self._pause(self._routes):
            logger.info("Pausing the replies of %s, which must make way", self.model)
        self._on_busy_change()

    def hold_background(self, is_on: bool) -> None:
        """A worker that must make way is never held, since it has jobs to pause or to finish."""
        if (is_on := is_on and not self._is_pausing) != self.is_held:
            self.is_held = is_on
            self._send(HoldBackground(is_on))
            self._expect_reports()

    def cap_threads(self, threads: int | None) -> None:
        if threads != self._thread_cap:
            self._thread_cap = threads
            self._send(ShareCpu(threads))

    def check_alive(self) -> None:
        """Notice that an idle worker was killed, before a request is handed to it."""
        if not self._routes and self._process.is_dying:
            self._lose()

    def kill(self) -> None:
        self._process.kill()

    def abort(self, fault: str) -> None:
        """Kill the process. Its jobs fail with `fault`, however it really ended."""
        self._fault = fault
        self.kill()

    async def stop(self, *, spill: bool) -> None:
        """End the process. With `spill`, it first gets time to write its prefixes to disk."""
        self._stopped = True
        self._fault = self._fault or "was stopped because the server is shutting down"
        if spill:
            self._send(Shutdown())
            await self._process.wait(_SPILL_SECONDS)
        self.kill()
        await self.ended()

    async def ended(self) -> str:
        """Wait until the process has gone and its jobs have failed, and say how it ended."""
        return await asyncio.shield(self._ended)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._outbox = Outbox(self._transport)

    def connection_lost(self, exc: Exception | None) -> None:
        while self._reports:
            self._handle(self._reports.popleft(), time.monotonic())
        self._lose()

    def pause_writing(self) -> None:
        assert self._outbox
        self._outbox.pause()

    def resume_writing(self) -> None:
        assert self._outbox
        self._outbox.resume()

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        is_behind = bool(self._reports)
        self._reports += self._decoder.feed(data)
        if not is_behind:
            self._handle_some()

    def _encode(self, jobs: Sequence[Job]) -> tuple[list[int], bytes]:
        ids = [next(self._ids) for _ in jobs]
        more = (job_id != ids[-1] for job_id in ids)
        try:
            return ids, b"".join(map(encode, map(Submit, ids, jobs, more)))
        except (OverflowError, UnicodeEncodeError) as error:
            raise InvalidRequestError(
                "The request holds an integer beyond 64 bits, or text that is not valid Unicode."
            ) from error

    def _start(self, routes: dict[int, _Route], data: bytes) -> None:
        was_idle, had_people = not self._routes, self.has_people
        job = next(iter(routes.values())).job
        self._routes |= routes
        self._people += 0 if job.background else len(routes)
        if was_idle:
            self._expect_reports()
        if was_idle or had_people != self.has_people:
            # This comes before the write, so that the first step has its share of the cores.
            self._on_busy_change()
        self._queue(job.line, data)
        if self._is_pausing:
            self._pause(routes)

    def _pause(self, routes: dict[int, _Route]) -> bool:
        """Whether any is a reply. Other jobs are left to finish, as their inputs bound them."""
        replies = {id_: each.job for id_, each in routes.items() if isinstance(each.job, Generate)}
        for job_id, job in replies.items():
            self._queue(job.line, encode(Pause(job_id, self._pauses_at_once)))
        return bool(replies)

    def _handle_some(self) -> None:
        """Handle one iteration's share of the reports. The worker is not read until all are."""
        now, room = time.monotonic(), _EVENTS_PER_ITERATION
        while self._reports and room > 0:
            report = self._reports.popleft()
            room -= len(report.events) if isinstance(report, Frame) else 0
            self._handle(report, now)
        if self._transport and not self._transport.is_closing():
            if self._reports:
                self._transport.pause_reading()
                self._loop.call_soon(self._handle_some)
            else:
                self._transport.resume_reading()

    def _handle(self, report: Report, now: float) -> None:
        if isinstance(report, Frame):
            self._receive(report, now)
        elif isinstance(report, LoadProgress):
            self.progress, self._warming_up = report.fraction, report.warming_up
        elif self._loaded:
            self._loaded.set_result(report)

    def _receive(self, frame: Frame, now: float) -> None:
        self.occupancy = frame.occupancy
        if frame.step:
            self._metrics.models[self.model].record_step(frame.step, now)
        had_people = self.has_people
        for event in frame.events:
            self._route(event, now)
        if (frame.events and not self._routes) or had_people != self.has_people:
            self._on_busy_change()

    def _route(self, event: JobEvent, now: float) -> None:
        route = self._routes.get(event.job)
        if route is None:
            if self._ahead and self._ahead[0] == event.job and isinstance(event, Finished | Failed):
                self._ahead[1].set()
                self._ahead = None
            return
        if isinstance(event, (Finished, Failed, Paused)):
            del self._routes[event.job]
            self._people -= not route.job.background
            end = event.so_far if isinstance(event, Paused) else event
            if isinstance(end, Finished) and end.prompt_record:
                self.prompt_log.add(end.prompt_record)
        if isinstance(event, Paused):
            assert isinstance(route.job, Generate)
            assert route.meter
            job = replace(route.job, progress=event.progress)
            route.events.pause(PausedJob(route.index, job, route.meter, event.so_far))
            return
        if route.meter:
            route.meter.record(event, now)
        route.events.put(route.index, event, now)

    def _send(self, command: Command) -> None:
        """Send a command ahead of the jobs that are queued."""
        if self._transport and not self._transport.is_closing():
            self._transport.write(encode(command))

    def _queue(self, line: str, data: bytes) -> None:
        if self._outbox:
            self._outbox.put(line, data)

    def _expect_reports(self) -> None:
        self._last_heard = time.monotonic()
        if self._hang_timeout and not self._watchdog:
            self._watchdog = self._loop.call_later(self._hang_timeout, self._check_silence)

    def _check_silence(self) -> None:
        self._watchdog = None
        if not (self._loaded and self._loaded.done()):
            self._note_disk_reads()
        elif not self._routes or self.is_held:
            return
        remaining = self._last_heard + self._hang_timeout - time.monotonic()
        if remaining > 0:
            self._watchdog = self._loop.call_later(remaining, self._check_silence)
            return
        self._fault = f"hung for {self._hang_timeout:g} s (pool.hang_timeout) and was killed"
        self.kill()
        # A process stuck in a driver may never die, so its socket may never close.
        self._lose()

    def _note_disk_reads(self) -> None:
        """Disk reads count as life, since llama.cpp reads a mapped file before it reports."""
        before, self._bytes_read = self._bytes_read, self._process.bytes_read
        if self._bytes_read > before:
            self._last_heard = time.monotonic()

    def _lose(self) -> None:
        if not self.lost:
            self._lost.set()
            self.on_lost()

    async def _supervise(self) -> str:
        transport, _ = await self._connected
        await self._lost.wait()
        transport.abort()
        if self._watchdog:
            self._watchdog.cancel()
        if not await self._process.wait(_EXIT_SECONDS):
            self._fault = self._fault or "closed its connection and was killed"
            self.kill()
            await self._process.wait(_EXIT_SECONDS)
        reason = f"The worker for {self.model!r} {self._fault or self._process.ending()}."
        if log := self._process.log_since(self._last_heard - _RELEVANT_LOG_SECONDS):
            reason += f" Its log ends: {log}"
        for job_id in list(self._routes):
            failure = Failed(job_id, "shutdown" if self._stopped else "worker", reason)
            self._route(failure, time.monotonic())
        self._on_busy_change()
        return reason
