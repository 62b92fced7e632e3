"""The state machine of one configured model. Nothing outside this file changes a model's state.

`_TRANSITIONS` lists every allowed change and what triggers it. A loaded model is evicted only
through `PoolEntry.evict`, whose docstring gives the reasons.

Each event records what has happened and then calls `_advance`, which never awaits. So no request
sees a state that is half changed, and none of this needs a lock.

An entry only announces that it has changed, and its neighbours decide what follows. Events come
from requests through `lease`, from operators through `operations`, and from `loader`. `demand`,
`files` and `failures` keep the timers and the policies.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from app.config.model import ModelSettings
from app.core.devices import Memory
from app.core.errors import CorralError, UnavailableError
from app.core.loading import MemoryUse, ModelInfo
from app.core.status import Obstacle, State
from app.hub.store import Hub
from app.metrics.model_metrics import EvictionReason
from app.metrics.registry import Metrics
from app.pool.demand import Claim, Demand, Kind
from app.pool.failures import Failures
from app.pool.files import FileChange, FileStamps, FileWatch
from app.pool.planning.placer import Placement
from app.pool.sources import Fetcher, name_same_weights
from app.pool.workers.client import WorkerClient
from app.pool.workers.events import PromptLog

logger = logging.getLogger(__name__)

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
        self.loading: asyncio.Task[None] | None = None
        # Runs from the moment the model is unloaded until its worker's process has gone.
        self.exiting: asyncio.Task[None] | None = None
        self.unloaded = asyncio.Event()
        # Gives the fraction of the download or the load that is done.
        self.progress: Callable[[], float] | None = None
        # Set by the loader while other models hold up its load.
        self.waits_for: Obstacle | None = None
        # While its load waits for people to leave other models, this wakes that load.
        self.standing_back: asyncio.Event | None = None
        self.failures = Failures(model, self.metrics)
        self.watch = FileWatch(lambda: self.busy, self._file_changed)
        self.demand = Demand(self._advance)
        self.demand.configure(queue_depth, idle_timeout, pinned=settings.pinned)
        # What the last load took. It outlives the worker.
        self.load_seconds: float | None = None
        # Set while a removed model finishes its requests, and called once nothing of it is left.
        self._on_gone: Callable[[], None] | None = None
        self._hub = hub
        self._on_change = on_change
        self._on_exit = on_exit
        # Why it drains, to be evicted once it is idle, with an explanation for the log.
        self._eviction: tuple[EvictionReason, str] | None = None
        self._preload: Claim | None = None
        # What requests are told once the entry has stopped for good.
        self._closed: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self.demand.holders)

    @property
    def needs_load(self) -> bool:
        return bool(self.demand.waiters) and not (self.instance or self.loading)

    def check_available(self) -> None:
        if self._closed:
            raise UnavailableError(self._closed)
        if self.state == "failed":
            self.failures.refuse_if_too_soon()

    async def wait_for_exit(self) -> None:
        if self.exiting:
            await asyncio.wait([self.exiting])

    # The transitions.

    def _enter(self, state: EntryState) -> None:
        assert state == self.state or (self.state, state) in _TRANSITIONS, (self.state, state)
        self.state = state

    def _advance(self, *, people_have_left: bool = False) -> None:
        """Take whichever step the demand and the reasons to drain now call for."""
        if instance := self.instance:
            self._enter("draining" if self._eviction or self.demand.rival else "ready")
            if self.state == "ready":
                self.demand.admit_waiters()
                self.watch.keep_checking()
            self.demand.pause_if_due(instance.worker, instance.files, instance.load_seconds)
            if not self.busy:
                self._evict_if_due()
        elif self._on_gone and not self.demand.waiters:
            self._leave(self._on_gone)
        if not self.busy or self.demand.people_wait or people_have_left:
            self._on_change(self)

    def _evict_if_due(self) -> None:
        # The loader evicts for room itself, once all of its victims are idle.
        if self._eviction:
            self.evict(*self._eviction)
        elif self._on_gone and not self.demand.waiters:
            self.evict("removed", "it is no longer served")
        elif self.demand.has_idled_out():
            self.evict("idle", f"it has not been used for {self.demand.idle_timeout:g} s")

    def _leave(self, on_gone: Callable[[], None]) -> None:
        if self.loading:
            # A second cancellation would interrupt the load's wait for its worker to end.
            if not self.loading.cancelling():
                self.loading.cancel()
        elif not self.exiting:
            self._closed, self._on_gone = f"The model {self.id!r} is no longer served.", None
            on_gone()

    def unload(self, *, spill: bool = False, crashed: bool = False) -> None:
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
        self.instance = self.watch.files = self._eviction = None
        self.demand.note_unloaded()
        self.unloaded.set()
        self._advance()

    def _restart(self) -> None:
        """A pinned or preloaded model comes back by itself, and any other with its next request."""
        if self.settings.pinned or self.settings.preload:
            self.start_preload()

    # Events from those who want the model.

    def ask(self, claim: Claim, since: float, paused_context: int = 0) -> asyncio.Future[None]:
        """The answer comes once the claim holds the model, which may be at once."""
        if self.instance:
            self.instance.worker.check_alive()
            self.watch.check()
        elif self.state == "failed" and self.failures.may_be_repaired:
            self.reset_failures()
        self.check_available()
        answer = self.demand.add_waiter(claim, since, paused_context)
        self._advance()
        return answer

    def release(self, claim: Claim) -> None:
        self.demand.waiters.pop(claim, None)
        self.demand.let_go(claim)
        self._advance(people_have_left=claim.kind == "person" and not self.demand.people_hold)

    def start_preload(self) -> None:
        """Ask for the model on nobody's behalf, unless it is on its way out."""

        def answered(claim: Claim, answer: asyncio.Future[None]) -> None:
            answer.exception()  # The log and the state already show a failure.
            self.release(claim)

        if not (self._on_gone or self._preload in self.demand.waiters):
            claim = self._preload = Claim("operator")
            with suppress(CorralError):
                self.ask(claim, time.monotonic()).add_done_callback(partial(answered, claim))

    def keep_alive(self, seconds: float) -> None:
        """Replace the idle timeout of a loaded model. It never interrupts a request."""
        if self.instance:
            self.demand.keep_alive = seconds
            self._advance()

    # Events from the loader.

    def begin_load(self, load: Coroutine[None, None, None]) -> None:
        self._enter("loading")
        self.loading = asyncio.create_task(load)
        self.loading.add_done_callback(self._load_ended)

    def note_download(self, progress: Callable[[], float] | None) -> None:
        """The load waits for its files, or with None it does not."""
        self._enter("downloading" if progress else "loading")
        self.progress = progress

    def load_failed(self, error: Exception) -> None:
        self._enter("failed")
        self.demand.refuse_waiters(self.failures.load_failed(error))

    def load_succeeded(self, instance: ModelInstance) -> None:
        """The waiters get the model in this same turn, before another load can see it as idle."""
        self.instance, self.info = instance, instance.info
        self.watch.files, self.progress = instance.files, None
        self.failures.load_succeeded()
        self.load_seconds = instance.load_seconds
        self.demand.note_loaded()
        self.unloaded.clear()
        instance.worker.on_lost = self._worker_lost
        self._advance()

    def _load_ended(self, _: asyncio.Task[None]) -> None:
        self.loading = self.progress = self.waits_for = None
        if self.state in ("downloading", "loading"):
            self._enter("unloaded")
        self._advance()

    def make_room(self, rival: Kind | None) -> None:
        """Drain for the sake of a model that `rival` waits for, or with None no longer."""
        if self.instance and rival != self.demand.rival:
            self.demand.rival = rival
            self._advance()

    def evict(self, reason: EvictionReason, why: str, *, spill: bool = True) -> None:
        """Spill the prefixes of an idle model and stop its worker. Every eviction comes here.

        - "room": another model needs its memory, or its place under `pool.max_models`.
          `Loader._decide` picks it, by the rules in `placement/eviction.py`.
        - "idle": nothing has held it for `idle_timeout`. `_evict_if_due` decides.
        - "admin": an operator asked for it, and its last request has ended.
        - "changed": its settings or its files have changed. Only if its weights were overwritten
          does it go while it is busy, and then nothing that it computed is kept.
        - "removed": the pool no longer serves it, and its last request has ended.
        """
        if self.instance:
            logger.info("Unloading %s (%s): %s", self.id, reason, why)
            self.metrics.evictions[reason] += 1
            # In a crowded pool no worker lives long, and rare crashes would add up to a loop.
            self.failures.forgive()
            self.unload(spill=spill)
            if reason == "changed":
                self._restart()

    # Events from operators.

    def drain(self, reason: EvictionReason, why: str) -> None:
        """Evict a loaded model once its requests have ended. The first reason stands."""
        self._eviction = self._eviction or (reason, why)
        self._advance()

    def reset_failures(self) -> None:
        """An operator has stepped in, so past failures no longer delay a load."""
        self.failures.forgive()
        if self.state == "failed":
            self._enter("unloaded")
            self.failures.message = None

    def renew(self, why: str, *, same_weights: bool = False) -> None:
        """Running requests finish on the present worker, and all others get a new one."""
        self.fetcher = Fetcher(self._hub, self.settings)
        self.info = None
        self.reset_failures()
        if self.instance:
            self.instance.files.is_superseded |= not same_weights
            self.drain("changed", why)
        elif self.loading:
            # Its waiters stay, so it starts again as soon as it has ended.
            self.loading.cancel()

    def remove(self, on_gone: Callable[[], None]) -> None:
        """Serve the requests that hold the model or wait for it, and then stop for good."""
        self._on_gone = on_gone
        refusal = UnavailableError(f"The model {self.id!r} was removed.")
        self.demand.refuse_waiters(refusal, only_operators=True)
        self._advance()

    def reconfigure(
        self, settings: ModelSettings, *, queue_depth: int, idle_timeout: float | None
    ) -> None:
        """Adopt new settings, and undo `remove`. The worker stays if it can serve them."""
        old, self.settings, self._on_gone = self.settings, settings, None
        self.demand.configure(queue_depth, idle_timeout, pinned=settings.pinned)
        if is_changed := not settings.loads_like(old):
            self.renew("its settings have changed", same_weights=name_same_weights(old, settings))
        if settings.preload and not self.instance and (is_changed or not old.preload):
            self.start_preload()
        self.watch.check()
        self._advance()

    def close(self, refusal: str) -> None:
        """Take no more claims, and do not come back after a crash."""
        self._closed = refusal

    # Events from the worker and its files.

    def _worker_lost(self) -> None:
        # A worker whose file is truncated dies of SIGBUS, which says nothing about the cause.
        self.watch.check()
        self.unload(crashed=True)

    def _file_changed(self, change: FileChange) -> None:
        assert self.instance
        if not change.corrupts:
            self.instance.files.is_superseded = True
            self.drain("changed", str(change))
            return
        fault = f"was stopped because {change}. To replace a model in use, rename a file over it"
        logger.warning("The worker for %r %s.", self.id, fault)
        self.instance.worker.abort(fault)
        self.evict("changed", str(change), spill=False)
