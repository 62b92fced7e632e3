"""The state machine of one configured model. Nothing outside this file changes a model's state.

`_TRANSITIONS` lists every allowed change and what triggers it. A loaded model is evicted only
through `PoolEntry.evict`, whose docstring gives the reasons.

Each event records what has happened and then calls `_advance`, which never awaits. So no request
sees a state that is half changed, and none of this needs a lock.

An entry asks nothing of the loader. It only announces that it has changed, and the loader decides
what follows. Its neighbours `files`, `timers` and `failures` keep timers and policies, and
`demand` knows who holds the model and who waits for it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from app.config.model import ModelSettings
from app.core.devices import Memory
from app.core.errors import CorralError, OverloadedError, UnavailableError
from app.core.fairness import current_tenant
from app.core.loading import MemoryUse, ModelInfo
from app.core.prompt_log import PromptLog
from app.core.status import Obstacle, State
from app.hub.store import Hub
from app.metrics.model_metrics import EvictionReason
from app.metrics.registry import Metrics
from app.pool.demand import Claim, Demand, Waiter
from app.pool.failures import Failures
from app.pool.files import FileChange, FileStamps, FileWatch
from app.pool.planning.placer import Placement
from app.pool.sources import Fetcher, Sources
from app.pool.timers import Grace, IdleTimer
from app.pool.workers.client import WorkerClient

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "The server is shutting down."
# The settings that name a model's weights.
_WEIGHTS = ("source", "projector", "adapters")

# A draining model finishes or pauses its requests, while new ones wait for its next load.
# The API reports it as "ready".
EntryState = State | Literal["draining"]

_TRANSITIONS: set[tuple[EntryState, EntryState]] = {
    ("unloaded", "loading"),  # A request, a preload or an operator is waiting for the model.
    ("failed", "loading"),  # The same. Requests are refused until the backoff has passed.
    ("loading", "downloading"),  # Its files have yet to be downloaded or converted.
    ("downloading", "loading"),  # They have arrived.
    ("loading", "ready"),  # The loader has made room, and a worker has loaded the model.
    ("ready", "draining"),  # The loader wants its room, it has changed, or it is being unloaded.
    ("draining", "ready"),  # The loader no longer wants its room.
    ("ready", "unloaded"),  # It was evicted, its worker died, or the server is stopping.
    ("draining", "unloaded"),  # The same.
    ("downloading", "unloaded"),  # An operator unloaded it, or the server is stopping.
    ("loading", "unloaded"),  # The same, its settings changed, or every waiter left.
    ("downloading", "failed"),  # The download or conversion failed.
    ("loading", "failed"),  # The load failed, or the previous worker's death made a crash loop.
    ("unloaded", "failed"),  # The last worker's death made a crash loop.
    ("failed", "unloaded"),  # An operator loaded, unloaded or changed it, clearing its failures.
}


@dataclass(frozen=True, slots=True)
class ModelInstance:
    """One load of a model: the worker that runs it, and where it was placed."""

    worker: WorkerClient
    info: ModelInfo
    placement: Placement
    # What the GPUs' runtimes took beside llama.cpp's buffers, where that could be measured.
    runtime: tuple[MemoryUse, ...]
    files: FileStamps
    # From the start of its process until it was ready, with any evictions in between.
    load_seconds: float
    loaded_at: float = field(default_factory=time.monotonic)

    @property
    def memory(self) -> Memory:
        return self.placement.footprint(self.info.memory)


# Makes room for a model and starts its worker. It gives None if every waiter left meanwhile.
StartWorker = Callable[[Sources], Awaitable[ModelInstance | None]]


class PoolEntry:
    """One configured model: its state and its worker.

    `on_change` is called after each event that may change what the loader decides, and `on_exit`
    with a worker's memory once its process has gone.
    """

    def __init__(
        self,
        model: str,
        settings: ModelSettings,
        hub: Hub,
        metrics: Metrics,
        *,
        queue_depth: int,
        idle_timeout: float | None,
        on_change: Callable[["PoolEntry"], None],
        on_exit: Callable[[Memory], None],
    ) -> None:
        self.id = model
        self.settings = settings
        self.fetcher = Fetcher(hub, settings)
        self.prompt_log = PromptLog()
        self.metrics = metrics.add_model(model)
        self.state: EntryState = "unloaded"
        # Set exactly while the state is "ready" or "draining".
        self.instance: ModelInstance | None = None
        # What the last load reported. It outlives the worker.
        self.info: ModelInfo | None = None
        # Runs from the moment the model is unloaded until its worker's process has gone.
        self.exiting: asyncio.Task[None] | None = None
        # Gives the fraction of the download or the load that is done.
        self.progress: Callable[[], float] | None = None
        # Set by the loader while other models hold up its load.
        self.waits_for: Obstacle | None = None
        # While its load waits for people to leave other models, this wakes that load.
        self.standing_back: asyncio.Event | None = None
        self.failures = Failures(model, self.metrics)
        self.watch = FileWatch(lambda: self.busy, self._file_changed)
        self.idle = IdleTimer(self._advance)
        self.idle.configure(idle_timeout, pinned=settings.pinned)
        self.demand = Demand()
        # What the last load took. It outlives the worker.
        self.load_seconds: float | None = None
        # Set while a removed model finishes its requests, and called once nothing of it is left.
        self._on_gone: Callable[[], None] | None = None
        self._grace = Grace(self._advance)
        self._hub = hub
        self._on_change = on_change
        self._on_exit = on_exit
        self._count_rejection = metrics.rejected
        self._queue_depth = queue_depth
        # A person waits for the room that it is draining to give up.
        self._is_awaited_by_people = False
        # Each has its explanation for the log.
        self._drain_reasons: dict[EvictionReason, str] = {}
        # The next load will have other weights than this one.
        self._is_superseded = False
        self._unloaded = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None
        self._preloads: set[asyncio.Task[None]] = set()
        # What requests are told once the entry has stopped for good.
        self._closed: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self.demand.holders)

    @property
    def needs_load(self) -> bool:
        return bool(self.demand.waiters) and not (self.instance or self._loading)

    # The transitions.

    def _enter(self, state: EntryState) -> None:
        assert state == self.state or (self.state, state) in _TRANSITIONS, (self.state, state)
        self.state = state

    def _advance(self, *, people_have_left: bool = False) -> None:
        """Take whichever step the holders, the waiters and the drain reasons now call for."""
        if self.instance:
            self._enter("draining" if self._drain_reasons else "ready")
            if self.state == "ready":
                self.demand.admit_waiters()
                self.watch.keep_checking()
            self._pause_if_due(self.instance)
            if not self.busy:
                self._evict_if_due()
        elif self._on_gone and not self.demand.waiters:
            self._leave(self._on_gone)
        if not self.busy or self.demand.people_wait or people_have_left:
            self._on_change(self)

    def _pause_if_due(self, instance: ModelInstance) -> None:
        demand, makes_room = self.demand, "room" in self._drain_reasons
        if self.busy and (makes_room or (self.state == "draining" and demand.waiters)):
            can_resume = not self._is_superseded and instance.files.exist()
            has_ended = self._grace.has_ended(instance.load_seconds, can_resume=can_resume)
            is_urgent = demand.people_wait or (makes_room and self._is_awaited_by_people)
            at_once = is_urgent and not demand.people_hold
            instance.worker.set_pausing(has_ended or at_once, at_once=at_once)
        else:
            self._grace.reset()
            instance.worker.set_pausing(False)

    def _evict_if_due(self) -> None:
        # The loader evicts for room itself, once all of its victims are idle.
        if reason := next((each for each in self._drain_reasons if each != "room"), None):
            self.evict(reason, self._drain_reasons[reason])
        elif self._on_gone and not self.demand.waiters:
            self.evict("removed", "it is no longer served")
        elif self.idle.has_expired(self.demand.last_used):
            self.evict("idle", f"it has not been used for {self.idle.timeout:g} s")

    def _leave(self, on_gone: Callable[[], None]) -> None:
        if self._loading:
            # A second cancellation would interrupt the load's wait for its worker to end.
            if not self._loading.cancelling():
                self._loading.cancel()
        elif not self.exiting:
            self._closed, self._on_gone = f"The model {self.id!r} is no longer served.", None
            on_gone()

    async def _load(self, start_worker: StartWorker) -> None:
        try:
            # Only once the last worker has gone is its crash on record, and its spill complete.
            await self.wait_for_exit()
            self._check_available()
        except CorralError as error:
            self.demand.refuse_waiters(error)
            return
        self._enter("loading")
        self.failures.tried_files = None
        await asyncio.sleep(self.failures.delay)
        try:
            sources = await self.fetcher.fetch(self._download_started)
            self._enter("loading")
            self.progress = None
            self.failures.tried_files = FileStamps(sources, self.settings)
            instance = await start_worker(sources)
        except Exception as error:
            self.failures.load_failed(error)
            self._enter("failed")
            assert self.failures.cause
            self.demand.refuse_waiters(self.failures.cause)
        else:
            if instance:
                self._load_succeeded(instance)

    def _download_started(self, progress: Callable[[], float]) -> None:
        self._enter("downloading")
        self.progress = progress

    def _load_succeeded(self, instance: ModelInstance) -> None:
        """The waiters get the model in this same turn, before another load can see it as idle."""
        self.instance, self.info = instance, instance.info
        self.watch.files, self.progress = instance.files, None
        self.failures.load_succeeded()
        self.load_seconds = instance.load_seconds
        self.demand.note_loaded()
        self._unloaded.clear()
        instance.worker.on_lost = self._worker_lost
        self._advance()

    def _worker_lost(self) -> None:
        # A worker whose file is truncated dies of SIGBUS, which says nothing about the cause.
        self.watch.check()
        self._unload(crashed=True)

    def _load_ended(self, _: asyncio.Task[None]) -> None:
        self._loading = self.progress = self.waits_for = None
        if self.state in ("downloading", "loading"):
            self._enter("unloaded")
        self._advance()

    def _unload(self, *, spill: bool = False, crashed: bool = False) -> None:
        """Give up the worker at once, and see its process out in the background."""
        if not (instance := self.instance):
            return
        uptime = time.monotonic() - instance.loaded_at

        async def see_out() -> None:
            if not crashed:
                await instance.worker.stop(spill=spill)
            elif self.failures.crashed(await instance.worker.ended(), uptime):
                self._enter("failed")
            else:
                self._restart()
            self.exiting = None
            self._on_exit(instance.memory)
            self._advance()

        instance.worker.on_lost = lambda: None
        self._enter("unloaded")
        self.exiting = asyncio.create_task(see_out())
        self.instance = self.watch.files = None
        self.idle.keep_alive(None)
        self._grace.reset()
        self._is_superseded = False
        self.demand.holders.clear()
        self._drain_reasons.clear()
        self._unloaded.set()
        self._advance()

    def _restart(self) -> None:
        """A pinned or preloaded model comes back by itself, and any other with its next request."""
        if self.settings.pinned or self.settings.preload:
            self.start_preload()

    # Events from the loader.

    def begin_load(self, start_worker: StartWorker) -> None:
        self._enter("loading")
        self._loading = asyncio.create_task(self._load(start_worker))
        self._loading.add_done_callback(self._load_ended)

    def drain(self, reason: EvictionReason, why: str = "") -> None:
        """A loaded model drains for as long as any reason stands."""
        if self.instance and reason not in self._drain_reasons:
            self._drain_reasons[reason] = why
            self._advance()

    def make_room(self, *, for_people: bool) -> None:
        """Drain for another model's sake. For people's, background work gets no grace."""
        was_for_people, self._is_awaited_by_people = self._is_awaited_by_people, for_people
        self.drain("room")
        if for_people != was_for_people:
            self._advance()

    def stop_draining(self, reason: EvictionReason) -> None:
        if self._drain_reasons.pop(reason, None) is not None:
            self._advance()

    def evict(self, reason: EvictionReason, why: str, *, spill: bool = True) -> None:
        """Spill the prefixes of an idle model and stop its worker. Every eviction comes here.

        - "room": another model needs its memory, or its place under `pool.max_models`.
          `Loader._decide` picks it, by the rules in `placement/eviction.py`.
        - "idle": nothing has held it for `idle_timeout`. `_evict_if_due` decides.
        - "admin": an operator called `unload`, and its last request has ended.
        - "changed": its settings or its files have changed. Only if its weights were overwritten
          does it go while it is busy, and then nothing that it computed is kept.
        - "removed": the pool no longer serves it, and its last request has ended.
        """
        if self.instance:
            logger.info("Unloading %s (%s): %s", self.id, reason, why)
            self.metrics.evictions[reason] += 1
            # In a crowded pool no worker lives long, and rare crashes would add up to a loop.
            self.failures.forgive()
            self._unload(spill=spill)
            if reason == "changed":
                self._restart()

    async def wait_for_exit(self) -> None:
        if self.exiting:
            await asyncio.wait([self.exiting])

    # Events from operators, and from the server's start and end.

    async def load(self) -> None:
        holder = Claim("operator")
        await self._hold(holder)
        self.release(holder)

    async def preload(self) -> None:
        """Load the model, and ignore a failure, which the log and the state already show."""
        with suppress(CorralError):
            await self.load()

    def start_preload(self) -> None:
        """Preload in the background, unless the model is on its way out or is being preloaded."""
        if not (self._closed or self._on_gone or (self._preloads and self._loading)):
            task = asyncio.create_task(self.preload())
            self._preloads.add(task)
            task.add_done_callback(self._preloads.discard)

    async def unload(self) -> None:
        """Abandon any load, let the requests that hold the model finish, and then evict it."""
        while self._loading and self.demand.paused_context:
            await asyncio.wait([self._loading])
        if self._loading:
            message = f"The model {self.id!r} was unloaded while it loaded."
            await self._abandon_load(UnavailableError(message))
        if self.instance:
            self.drain("admin", "an operator asked for it")
            await self._unloaded.wait()
        await self.wait_for_exit()
        self.reset_failures()
        self.failures.cause = None

    def reset_failures(self) -> None:
        """An operator has stepped in, so past failures no longer delay a load."""
        self.failures.forgive()
        if self.state == "failed":
            self._enter("unloaded")
            self.failures.message = None

    async def close(self, *, spill: bool) -> None:
        """Stop for good, without waiting for running requests."""
        self._closed = _SHUTTING_DOWN
        await self._abandon_load(UnavailableError(_SHUTTING_DOWN))
        if self._preloads:
            await asyncio.wait(self._preloads)
        self._unload(spill=spill)
        await self.wait_for_exit()

    async def _abandon_load(self, refusal: CorralError) -> None:
        self.demand.refuse_waiters(refusal)
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])

    # Changes to its settings and its files.

    def reconfigure(
        self, settings: ModelSettings, *, queue_depth: int, idle_timeout: float | None
    ) -> None:
        """Adopt new settings, and undo `remove`. The worker stays if it can serve them."""
        old, self.settings = self.settings, settings
        self._queue_depth, self._on_gone = queue_depth, None
        self.idle.configure(idle_timeout, pinned=settings.pinned)
        if not settings.loads_like(old):
            same = all(getattr(settings, name) == getattr(old, name) for name in _WEIGHTS)
            self.renew("its settings have changed", same_weights=same)
        if (
            settings.preload
            and not self.instance
            and not (old.preload and settings.loads_like(old))
        ):
            self.start_preload()
        self.watch.check()
        self._advance()

    def renew(self, why: str, *, same_weights: bool = False) -> None:
        """Running requests finish on the present worker, and all others get a new one."""
        self.fetcher = Fetcher(self._hub, self.settings)
        self.info = None
        self.reset_failures()
        if self.instance:
            self._is_superseded |= not same_weights
            self.drain("changed", why)
        elif self._loading:
            # Its waiters stay, so it starts again as soon as it has ended.
            self._loading.cancel()

    def remove(self, on_gone: Callable[[], None]) -> None:
        """Serve the requests that hold the model or wait for it, and then stop for good."""
        self._on_gone = on_gone
        refusal = UnavailableError(f"The model {self.id!r} was removed.")
        self.demand.refuse_waiters(refusal, only_operators=True)
        self._advance()

    def _file_changed(self, change: FileChange) -> None:
        assert self.instance
        if not change.corrupts:
            self._is_superseded = True
            self.drain("changed", str(change))
            return
        fault = f"was stopped because {change}. To replace a model in use, rename a file over it"
        logger.warning("The worker for %r %s.", self.id, fault)
        self.instance.worker.abort(fault)
        self.evict("changed", str(change), spill=False)

    # Events from requests.

    async def acquire(self, holder: Claim) -> ModelInstance:
        """Wait until the model is ready, and keep it loaded until `release`."""
        try:
            if self.demand.has_reached(self._queue_depth, holder):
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

    async def step_aside(self, holder: Claim, context: int) -> ModelInstance:
        """A holder whose reply has been paused waits for the model again.

        It is a waiter before anything else happens, or a removed model would leave without it.
        """
        self.demand.let_go(holder)
        try:
            return await self._hold(holder, context)
        except CorralError:
            self.release(holder)
            raise

    def keep_alive(self, seconds: float) -> None:
        """Replace the idle timeout of a loaded model. It never interrupts a request."""
        if self.instance:
            self.idle.keep_alive(seconds)
            self._advance()

    def release(self, holder: Claim) -> None:
        self.demand.waiters.pop(holder, None)
        self.demand.let_go(holder)
        self._advance(people_have_left=holder.kind == "person" and not self.demand.people_hold)

    async def _hold(self, holder: Claim, paused_context: int = 0) -> ModelInstance:
        arrived = time.monotonic()
        if self.instance and holder not in self.demand.holders:
            self.instance.worker.check_alive()
            self.watch.check()
        elif self.state == "failed" and self.failures.may_be_repaired:
            self.reset_failures()
        if self.state == "ready":
            self.demand.admit(holder)
            self.watch.keep_checking()
        # This is a loop because the worker can die between the answer and this task's next turn.
        while not (self.instance and holder in self.demand.holders):
            self._check_available()
            answer = asyncio.get_running_loop().create_future()
            waiter = Waiter(answer, arrived, current_tenant.get(), paused_context)
            self.demand.waiters[holder] = waiter
            self._advance()
            try:
                await answer
            except BaseException:
                self.release(holder)
                raise
        return self.instance

    def _check_available(self) -> None:
        if self._closed:
            raise UnavailableError(self._closed)
        if self.state == "failed":
            self.failures.refuse_if_too_soon()
