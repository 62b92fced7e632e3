"""One model's life: who holds it, and its worker's coming and going.

Every change ends in `_advance`, which never awaits. So no request sees a state half changed, and
none of this needs a lock.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from app.config.model import ModelSettings
from app.core.errors import CorralError, ModelLoadError, OverloadedError, UnavailableError
from app.core.loading import MemoryUse, ModelInfo
from app.core.status import State
from app.metrics.model_metrics import EvictionReason
from app.metrics.registry import Metrics
from app.pool.backoff import Backoff
from app.pool.lease import Lease
from app.pool.placement.eviction import Memory
from app.pool.planning.placer import Placement
from app.pool.waitlist import Waitlist, fresh
from app.pool.workers.client import WorkerClient

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Serving:
    worker: WorkerClient
    info: ModelInfo
    placement: Placement
    # What its GPUs' runtimes took beside llama.cpp's buffers, where that could be measured.
    runtime: tuple[MemoryUse, ...]
    since: float = field(default_factory=time.monotonic)

    @property
    def memory(self) -> Memory:
        return self.placement.footprint(self.info.memory)


class Landlord(Protocol):
    async def load(self, slot: "Slot") -> None:
        """End in `slot.serve`, raise, or return with nothing done if no one is waiting any more."""

    def reconsider(self) -> None:
        """A model became idle, left, or lost its last waiter."""

    def expect_back(self, memory: Memory) -> None:
        """A process that held this memory has just ended."""


class Slot:
    def __init__(
        self,
        model: str,
        settings: ModelSettings,
        landlord: Landlord,
        metrics: Metrics,
        *,
        queue_depth: int,
        idle_timeout: float | None,
    ) -> None:
        self.id = model
        self.settings = settings
        self.metrics = metrics.models[model]
        self.state: State = "unloaded"
        self.progress: Callable[[], float] | None = None
        self.error: str | None = None
        self.serving: Serving | None = None
        # What the last load reported; it outlives the worker.
        self.info: ModelInfo | None = None
        # Runs until the last worker's process has gone.
        self.leaving: asyncio.Task[None] | None = None
        self.last_used = 0.0
        self._landlord = landlord
        self._rejected = metrics.rejected
        self._queue_depth = queue_depth
        self._idle_timeout = None if settings.pinned else idle_timeout
        self._holders: set[object] = set()
        self._waiters = Waitlist()
        self._loading: asyncio.Task[None] | None = None
        self._restarting: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._backoff = Backoff()
        self._refusal: CorralError | None = None
        self._claimed = False
        self._unloaded: asyncio.Event | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._holders)

    @property
    def wanted(self) -> bool:
        return bool(self._waiters)

    @property
    def waiting_requests(self) -> int:
        return self._waiters.requests

    @property
    def draining(self) -> bool:
        return self._claimed or self._unloaded is not None

    async def acquire(self, lease: Lease) -> tuple[WorkerClient, ModelInfo]:
        try:
            if lease not in self._holders:
                self._check_depth()
            serving = await self._hold(lease)
        except CorralError as error:
            self._rejected(self.id, error.code)
            raise
        except asyncio.CancelledError:
            self.metrics.outcomes["cancelled"] += 1
            raise
        return serving.worker, serving.info

    def release(self, holder: object) -> None:
        self._waiters.leave(holder)
        if holder in self._holders:
            self._holders.remove(holder)
            self.last_used = time.monotonic()
        self._advance()

    async def load(self) -> None:
        holder = object()
        await self._hold(holder)
        self.release(holder)

    async def unload(self) -> None:
        """Let the requests that hold the model finish, then stop it. A load is abandoned."""
        if self._loading:
            self._waiters.refuse(
                UnavailableError(f"The model {self.id!r} was unloaded while it loaded.")
            )
            await self._cancel_load()
        if self.serving:
            unloaded = self._unloaded = self._unloaded or asyncio.Event()
            self._advance()
            await unloaded.wait()
        await self.left()
        self.forgive()

    def forgive(self) -> None:
        """An operator has stepped in, so past failures no longer delay a load."""
        self._backoff = Backoff()
        if self.state == "failed":
            self.state, self.error = "unloaded", None

    async def close(self, *, spill: bool) -> None:
        self._closed = True
        self._waiters.refuse(_shutting_down())
        await self._cancel_load()
        if self._restarting:
            await asyncio.wait([self._restarting])
        if self.serving:
            self._stop(self.serving, spill=spill)
        await self.left()

    async def left(self) -> None:
        if self.leaving:
            await asyncio.wait([self.leaving])

    def claim(self, claimed: bool) -> None:
        """While another model waits for this one's room, new requests wait for its next load."""
        if claimed != self._claimed:
            self._claimed = claimed
            self._advance()

    def evict(self, reason: EvictionReason) -> None:
        if self.serving:
            logger.info("Unloading %s (%s)", self.id, reason)
            self.metrics.evictions[reason] += 1
            # In a crowded pool no worker lives long, and rare crashes would add up to a loop.
            self._backoff = Backoff()
            self._stop(self.serving, spill=True)

    def serve(self, serving: Serving) -> None:
        """Hand a loaded worker to those waiting, before any other load can take it for idle."""
        self.serving, self.info = serving, serving.info
        self.state, self.error, self.progress = "ready", None, None
        self.last_used = time.monotonic()
        serving.worker.on_lost = lambda: self._crashed(serving)
        self._advance()

    def _check_depth(self) -> None:
        if len(self._holders) + len(self._waiters) >= self._queue_depth:
            raise OverloadedError(
                f"The model {self.id!r} already has {self._queue_depth} requests "
                "(limits.queue_depth). Try again shortly."
            )

    async def _hold(self, holder: object) -> Serving:
        if self.serving and holder not in self._holders:
            self.serving.worker.check_alive()
        if self.serving and not self.draining:
            self._holders.add(holder)
        # A loop, because the worker can die between the grant and this task's next turn.
        while not (self.serving and holder in self._holders):
            self._check_available()
            granted = self._waiters.join(holder)
            self._advance()
            try:
                await granted
            except BaseException:
                self.release(holder)
                raise
        return self.serving

    def _check_available(self) -> None:
        if self._closed:
            raise _shutting_down()
        remaining = self._backoff.remaining(time.monotonic())
        if self.state == "failed" and remaining and self._refusal:
            raise fresh(self._refusal, retry_after=remaining)

    def _advance(self) -> None:
        if self.serving and not self.draining:
            self._holders.update(self._waiters.grant())
        if self.serving and not self._holders:
            self._rest()
        elif not self.serving and self._waiters and not self._loading:
            self.state = "loading"
            self._loading = asyncio.create_task(self._load())
            self._loading.add_done_callback(self._load_ended)
        if not self._holders:
            self._landlord.reconsider()

    def _rest(self) -> None:
        if self._unloaded:
            self.evict("admin")
        elif self._idle_timeout is not None and not self._idle_timer:
            remaining = self.last_used + self._idle_timeout - time.monotonic()
            if remaining > 0:
                self._idle_timer = asyncio.get_running_loop().call_later(remaining, self._idle_due)
            else:
                self.evict("idle")

    def _idle_due(self) -> None:
        self._idle_timer = None
        self._advance()

    async def _load(self) -> None:
        try:
            # Only then is a crash on record, and a spill complete.
            await self.left()
            self._check_available()
        except CorralError as error:
            self._waiters.refuse(error)
            return
        await asyncio.sleep(self._backoff.remaining(time.monotonic()))
        try:
            await self._landlord.load(self)
        except Exception as error:
            self._load_failed(error)

    def _load_failed(self, error: Exception) -> None:
        expected = isinstance(error, CorralError | OSError)
        message = f"The model {self.id!r} failed to load: {error}"
        logger.error("%s", message, exc_info=None if expected else error)
        self.metrics.load_failures += 1
        self._backoff.record(time.monotonic())
        self.state, self.error, self._refusal = "failed", message, ModelLoadError(message)
        self._waiters.refuse(self._refusal)

    def _load_ended(self, _: asyncio.Task[None]) -> None:
        self._loading = self.progress = None
        if self.state in ("downloading", "loading"):
            self.state = "unloaded"
        self._advance()

    async def _cancel_load(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])

    def _stop(self, serving: Serving, *, spill: bool) -> None:
        serving.worker.on_lost = lambda: None

        async def leave() -> None:
            await serving.worker.stop(spill=spill)
            self._gone(serving)

        self._vacate(asyncio.create_task(leave()))

    def _crashed(self, serving: Serving) -> None:
        async def leave() -> None:
            self._record_crash(await serving.worker.ended(), time.monotonic() - serving.since)
            self._gone(serving)

        self._vacate(asyncio.create_task(leave()))

    def _vacate(self, leaving: asyncio.Task[None]) -> None:
        self.serving, self.leaving, self.state = None, leaving, "unloaded"
        self._holders.clear()
        self._claimed = False
        if self._unloaded:
            self._unloaded.set()
        if self._idle_timer:
            self._idle_timer.cancel()
        self._unloaded = self._idle_timer = None
        self._advance()

    def _gone(self, serving: Serving) -> None:
        self.leaving = None
        self._landlord.expect_back(serving.memory)

    def _record_crash(self, reason: str, uptime: float) -> None:
        logger.error("%s", reason)
        self.metrics.crashes += 1
        self._backoff.record(time.monotonic(), uptime)
        self.error = reason
        if self._backoff.looping:
            self.error = f"The model {self.id!r} keeps crashing. {reason}"
            self.state, self._refusal = "failed", UnavailableError(self.error)
        elif (self.settings.pinned or self.settings.preload) and not self._closed:
            self._restarting = asyncio.create_task(self.preload())

    async def preload(self) -> None:
        """Load with no one to tell of a failure, which the log and the state already show."""
        with suppress(CorralError):
            await self.load()


def _shutting_down() -> UnavailableError:
    return UnavailableError("The server is shutting down.")
