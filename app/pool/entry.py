"""The state machine of one configured model. Nothing outside this file changes a model's state.

`_TRANSITIONS` lists every allowed change and what triggers it. A loaded model is evicted only
through `PoolEntry.evict`, whose docstring gives the reasons.

Each event records what has happened and then calls `_advance`, which never awaits. So no request
sees a state that is half changed, and none of this needs a lock.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol

from app.config.model import ModelSettings
from app.core.devices import Memory
from app.core.errors import CorralError, ModelLoadError, OverloadedError, UnavailableError
from app.core.loading import MemoryUse, ModelInfo
from app.core.prompt_log import PromptLog
from app.core.status import State
from app.hub.store import Hub
from app.metrics.model_metrics import EvictionReason
from app.metrics.registry import Metrics
from app.pool.backoff import Backoff
from app.pool.planning.placer import Placement
from app.pool.sources import Fetcher, Sources
from app.pool.workers.client import WorkerClient

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "The server is shutting down."

# A draining model finishes the requests that hold it, while new ones wait for its next load.
# The API reports it as "ready".
EntryState = State | Literal["draining"]

_TRANSITIONS: set[tuple[EntryState, EntryState]] = {
    ("unloaded", "loading"),  # A request, a preload or an operator is waiting for the model.
    ("failed", "loading"),  # The same. Requests are refused until the backoff has passed.
    ("loading", "downloading"),  # Its files have yet to be downloaded or converted.
    ("downloading", "loading"),  # They have arrived.
    ("loading", "ready"),  # The loader has made room, and a worker has loaded the model.
    ("ready", "draining"),  # The loader wants its room, or an operator is unloading it.
    ("draining", "ready"),  # The loader no longer wants its room.
    ("ready", "unloaded"),  # It was evicted, its worker died, or the server is stopping.
    ("draining", "unloaded"),  # The same.
    ("downloading", "unloaded"),  # An operator unloaded it, or the server is stopping.
    ("loading", "unloaded"),  # The same, or every waiter left while it waited for room.
    ("downloading", "failed"),  # The download or conversion failed.
    ("loading", "failed"),  # The load failed, or the previous worker's death made a crash loop.
    ("unloaded", "failed"),  # The last worker's death made a crash loop.
    ("failed", "unloaded"),  # An operator loaded or unloaded it, which clears its failures.
}


@dataclass(frozen=True, slots=True)
class ModelInstance:
    """One load of a model: the worker that runs it, and where it was placed."""

    worker: WorkerClient
    info: ModelInfo
    placement: Placement
    # What the GPUs' runtimes took beside llama.cpp's buffers, where that could be measured.
    runtime: tuple[MemoryUse, ...]
    loaded_at: float = field(default_factory=time.monotonic)

    @property
    def memory(self) -> Memory:
        return self.placement.footprint(self.info.memory)


class LoaderProtocol(Protocol):
    """What an entry asks of `loader.Loader`, which reads every entry and so imports this file."""

    async def load(self, entry: "PoolEntry", sources: Sources) -> ModelInstance | None: ...

    def wake(self) -> None: ...

    def worker_exited(self, memory: Memory) -> None: ...


class _ExplicitLoad:
    """Waits for a model on behalf of a preload or an operator. It does not count as a request."""


class PoolEntry:
    """One configured model: its state, its worker, and who is using it or waiting for it.

    A *holder* keeps the model loaded, and a *waiter* becomes a holder once the model is ready.
    Each is a `Lease` or an `_ExplicitLoad`.
    """

    def __init__(
        self,
        model: str,
        settings: ModelSettings,
        hub: Hub,
        loader: LoaderProtocol,
        metrics: Metrics,
        *,
        queue_depth: int,
        idle_timeout: float | None,
    ) -> None:
        self.id = model
        self.settings = settings
        self.fetcher = Fetcher(hub, settings)
        self.metrics = metrics.models[model]
        self.prompt_log = PromptLog()
        self.state: EntryState = "unloaded"
        # Set exactly while the state is "ready" or "draining".
        self.instance: ModelInstance | None = None
        # What the last load reported. It outlives the worker.
        self.info: ModelInfo | None = None
        # Runs from the moment the model is unloaded until its worker's process has gone.
        self.exiting: asyncio.Task[None] | None = None
        # Gives the fraction of the download or the load that is done.
        self.progress: Callable[[], float] | None = None
        self.error: str | None = None
        self.last_used = 0.0
        self._loader = loader
        self._count_rejection = metrics.rejected
        self._queue_depth = queue_depth
        self._idle_timeout = None if settings.pinned else idle_timeout
        self._holders: set[object] = set()
        self._waiters: dict[object, asyncio.Future[None]] = {}
        self._drain_reasons: set[EvictionReason] = set()
        self._unloaded = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None
        self._restarting: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._backoff = Backoff()
        # What requests are told while the state is "failed".
        self._failure: CorralError | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._holders)

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @property
    def waiting_requests(self) -> int:
        return sum(not isinstance(waiter, _ExplicitLoad) for waiter in self._waiters)

    # The transitions.

    def _enter(self, state: EntryState) -> None:
        assert state == self.state or (self.state, state) in _TRANSITIONS, (self.state, state)
        self.state = state

    def _advance(self) -> None:
        """Take whichever step the holders, the waiters and the drain reasons now call for."""
        if self.instance:
            self._enter("draining" if self._drain_reasons else "ready")
            if self.state == "ready":
                self._answer_waiters()
            if not self._holders:
                self._evict_if_due()
        elif self._waiters and not self._loading:
            self._enter("loading")
            self._loading = asyncio.create_task(self._load())
            self._loading.add_done_callback(self._load_ended)
        if not self._holders:
            self._loader.wake()

    def _evict_if_due(self) -> None:
        if "admin" in self._drain_reasons:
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
            # Only once the last worker has gone is its crash on record, and its spill complete.
            await self.wait_for_exit()
            self._check_available()
        except CorralError as error:
            self._answer_waiters(error)
            return
        self._enter("loading")
        await asyncio.sleep(self._backoff.remaining(time.monotonic()))
        try:
            sources = await self.fetcher.fetch(self._download_started)
            self._enter("loading")
            self.progress = None
            instance = await self._loader.load(self, sources)
        except Exception as error:
            self._load_failed(error)
        else:
            if instance:
                self._load_succeeded(instance)

    def _download_started(self, progress: Callable[[], float]) -> None:
        self._enter("downloading")
        self.progress = progress

    def _load_succeeded(self, instance: ModelInstance) -> None:
        """The waiters get the model in this same turn, before another load can see it as idle."""
        self.instance, self.info = instance, instance.info
        self.error = self.progress = None
        self.last_used = time.monotonic()
        self._unloaded.clear()
        instance.worker.on_lost = lambda: self._unload(crashed=True)
        self._advance()

    def _load_failed(self, error: Exception) -> None:
        expected = isinstance(error, CorralError | OSError)
        failure = ModelLoadError(f"The model {self.id!r} failed to load: {error}")
        logger.error("%s", failure.message, exc_info=None if expected else error)
        self.metrics.load_failures += 1
        self._backoff.record(time.monotonic())
        self._fail(failure)
        self._answer_waiters(failure)

    def _load_ended(self, _: asyncio.Task[None]) -> None:
        self._loading = self.progress = None
        if self.state in ("downloading", "loading"):
            self._enter("unloaded")
        self._advance()

    def _unload(self, *, spill: bool = False, crashed: bool = False) -> None:
        """Give up the worker at once, and see its process out in the background."""
        if not (instance := self.instance):
            return

        async def see_out() -> None:
            if crashed:
                reason = await instance.worker.ended()
                self._record_crash(reason, time.monotonic() - instance.loaded_at)
            else:
                await instance.worker.stop(spill=spill)
            self.exiting = None
            self._loader.worker_exited(instance.memory)

        instance.worker.on_lost = lambda: None
        self._enter("unloaded")
        self.exiting = asyncio.create_task(see_out())
        if self._idle_timer:
            self._idle_timer.cancel()
        self.instance = self._idle_timer = None
        self._holders.clear()
        self._drain_reasons.clear()
        self._unloaded.set()
        self._advance()

    def _record_crash(self, reason: str, uptime: float) -> None:
        logger.error("%s", reason)
        self.metrics.crashes += 1
        self._backoff.record(time.monotonic(), uptime)
        self.error = reason
        if self._backoff.looping:
            self._fail(UnavailableError(f"The model {self.id!r} keeps crashing. {reason}"))
        elif (self.settings.pinned or self.settings.preload) and not self._closed:
            self._restarting = asyncio.create_task(self.preload())

    def _fail(self, failure: CorralError) -> None:
        self._enter("failed")
        self.error, self._failure = failure.message, failure

    # Events from the loader.

    def set_draining(self, reason: EvictionReason, draining: bool) -> None:
        """A loaded model drains for as long as any reason stands."""
        if self.instance and draining != (reason in self._drain_reasons):
            self._drain_reasons ^= {reason}
            self._advance()

    def evict(self, reason: EvictionReason) -> None:
        """Spill the prefixes of an idle model and stop its worker. Every eviction comes here.

        - "room": another model needs its memory, or its place under `pool.max_models`.
          `Loader._decide` picks it, by the rules in `placement/eviction.py`.
        - "idle": nothing has held it for `idle_timeout`. `_evict_if_due` decides.
        - "admin": an operator called `unload`, and its last request has ended.
        """
        if self.instance:
            logger.info("Unloading %s (%s)", self.id, reason)
            self.metrics.evictions[reason] += 1
            # In a crowded pool no worker lives long, and rare crashes would add up to a loop.
            self._backoff = Backoff()
            self._unload(spill=True)

    async def wait_for_exit(self) -> None:
        if self.exiting:
            await asyncio.wait([self.exiting])

    # Events from operators, and from the server's start and end.

    async def load(self) -> None:
        holder = _ExplicitLoad()
        await self._hold(holder)
        self.release(holder)

    async def preload(self) -> None:
        """Load the model, and ignore a failure, which the log and the state already show."""
        with suppress(CorralError):
            await self.load()

    async def unload(self) -> None:
        """Abandon any load, let the requests that hold the model finish, and then evict it."""
        if self._loading:
            message = f"The model {self.id!r} was unloaded while it loaded."
            await self._abandon_load(UnavailableError(message))
        if self.instance:
            self.set_draining("admin", True)
            await self._unloaded.wait()
        await self.wait_for_exit()
        self.reset_failures()

    def reset_failures(self) -> None:
        """An operator has stepped in, so past failures no longer delay a load."""
        self._backoff = Backoff()
        if self.state == "failed":
            self._enter("unloaded")
            self.error = None

    async def close(self, *, spill: bool) -> None:
        """Stop for good, without waiting for running requests."""
        self._closed = True
        await self._abandon_load(UnavailableError(_SHUTTING_DOWN))
        if self._restarting:
            await asyncio.wait([self._restarting])
        self._unload(spill=spill)
        await self.wait_for_exit()

    async def _abandon_load(self, refusal: CorralError) -> None:
        self._answer_waiters(refusal)
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])

    # Events from requests.

    async def acquire(self, holder: object) -> ModelInstance:
        """Wait until the model is ready, and keep it loaded until `release`."""
        try:
            is_full = len(self._holders) + len(self._waiters) >= self._queue_depth
            if is_full and holder not in self._holders:
                raise OverloadedError(
                    f"The model {self.id!r} already has {self._queue_depth} requests "
                    "(limits.queue_depth). Try again shortly."
                )
            return await self._hold(holder)
        except CorralError as error:
            self._count_rejection(self.id, error.code)
            raise
        except asyncio.CancelledError:
            self.metrics.outcomes["cancelled"] += 1
            raise

    def release(self, holder: object) -> None:
        self._waiters.pop(holder, None)
        if holder in self._holders:
            self._holders.remove(holder)
            self.last_used = time.monotonic()
        self._advance()

    async def _hold(self, holder: object) -> ModelInstance:
        if self.instance and holder not in self._holders:
            self.instance.worker.check_alive()
        if self.state == "ready":
            self._holders.add(holder)
        # This is a loop because the worker can die between the answer and this task's next turn.
        while not (self.instance and holder in self._holders):
            self._check_available()
            answer = self._waiters[holder] = asyncio.get_running_loop().create_future()
            self._advance()
            try:
                await answer
            except BaseException:
                self.release(holder)
                raise
        return self.instance

    def _check_available(self) -> None:
        if self._closed:
            raise UnavailableError(_SHUTTING_DOWN)
        remaining = self._backoff.remaining(time.monotonic())
        if self.state == "failed" and remaining and self._failure:
            raise _copy(self._failure, retry_after=remaining)

    def _answer_waiters(self, refusal: CorralError | None = None) -> None:
        """Make every waiter a holder, or else refuse them all."""
        waiters, self._waiters = self._waiters, {}
        for waiter, answer in waiters.items():
            # A cancelled waiter stays listed until its task's next turn.
            if answer.done():
                continue
            if refusal:
                answer.set_exception(_copy(refusal))
            else:
                answer.set_result(None)
                self._holders.add(waiter)


def _copy(error: CorralError, retry_after: float | None = None) -> CorralError:
    """Each request gets its own, since an exception that is raised again keeps every traceback."""
    if isinstance(error, UnavailableError):
        return UnavailableError(error.message, retry_after=retry_after or error.retry_after)
    return ModelLoadError(error.message)
