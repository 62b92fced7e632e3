"""The configured models, loaded when they are asked for and unloaded to make room."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.errors import CorralError
from app.core.loading import Task
from app.core.status import ModelStatus
from app.hub.store import Hub
from app.metrics.registry import Metrics
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import usable_cores
from app.pool.hardware.probe import ProbeCrashedError
from app.pool.lease import Lease
from app.pool.loader import Loader
from app.pool.names import Names, Target
from app.pool.placement.eviction import Memory, share_cores, total
from app.pool.planning.placer import Placer
from app.pool.slot import Serving, Slot
from app.pool.status import status_of
from app.pool.workers.client import WorkerClient
from app.pool.workers.launcher import Launcher
from app.pool.workers.process import WORKER_COMMAND
from app.pool.workers.spill_folder import spill_store

logger = logging.getLogger(__name__)


class Pool:
    def __init__(
        self,
        settings: PoolSettings,
        models: Mapping[str, ModelSettings],
        hub: Hub,
        devices: Devices,
        metrics: Metrics,
        *,
        queue_depth: int,
        reader_buffer: int,
        worker_command: Sequence[str] | None = None,
        placer: Placer | None = None,
    ) -> None:
        self._settings = settings
        self._devices = devices
        self._metrics = metrics
        self._reader_buffer = reader_buffer
        self._worker_command = worker_command or WORKER_COMMAND
        self._cores = usable_cores(settings.sysfs)
        self._names = Names(models, settings.default_model)
        self._slots: dict[str, Slot] = {}
        self._placer = placer or Placer(devices, settings, self._worker_pids)
        self._launcher = Launcher(hub, self._placer, self._spawn, len(models))
        # What the files of a model that has never loaded say that it does; None if unreadable.
        self._tasks: dict[str, Task | None] = {}
        loader = Loader(self._slots, self._launcher, self._placer, settings.max_models)
        for model, own in models.items():
            idle = settings.idle_timeout if own.idle_timeout is None else own.idle_timeout
            self._slots[model] = Slot(
                model, own, loader, metrics, queue_depth=queue_depth, idle_timeout=idle
            )
        self._startup: asyncio.Task[None] | None = None
        self.is_unusable = False
        self._resources = AsyncExitStack()
        metrics.watch(self.statuses, devices)

    async def __aenter__(self) -> "Pool":
        self._launcher.spill = self._resources.enter_context(spill_store(self._settings))
        self._resources.callback(self._launcher.close)
        await self._resources.enter_async_context(self._devices.monitored(self._held))
        self._startup = asyncio.create_task(self._start())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # Spilling into a folder that is about to be removed would only delay the exit.
        spill = self._settings.spill_dir is not None
        async with self._resources:
            if self._startup:
                self._startup.cancel()
                await asyncio.wait([self._startup])
            await asyncio.gather(*(slot.close(spill=spill) for slot in self._slots.values()))

    @property
    def ready(self) -> bool:
        """Every preload has ended. One that failed must not keep the others out of service."""
        return self._startup is not None and self._startup.done()

    async def started(self) -> None:
        """Returns once the pool is ready."""
        if self._startup:
            await asyncio.wait([self._startup])

    def resolve(self, name: str) -> Target:
        return self._names.find(name)

    async def choose(self, name: str | None, task: Task) -> Target:
        """The model of that name, or with no name the first that can do the task."""
        if name:
            return self.resolve(name)
        known: dict[str, Task] = {}
        for model in self._names.by_preference():
            if found := await self._task_of(self._slots[model]):
                known[model] = found
            if found == task:
                break
        return self._names.default(task, known)

    def names(self) -> list[str]:
        """Every name that a request may use: ids, aliases, and either with `:ADAPTER`."""
        return self._names.all()

    def statuses(self) -> list[ModelStatus]:
        return [status_of(slot) for slot in self._slots.values()]

    def status(self, name: str) -> ModelStatus:
        return status_of(self._slot(name))

    def lease(self, target: Target) -> Lease:
        """Entering it loads the model if need be, and keeps it loaded."""
        return Lease(self._slots[target.id], self._reader_buffer)

    async def load(self, name: str) -> None:
        slot = self._slot(name)
        slot.forgive()
        await slot.load()

    async def unload(self, name: str) -> None:
        await self._slot(name).unload()

    def _slot(self, name: str) -> Slot:
        return self._slots[self._names.find(name).id]

    async def _task_of(self, slot: Slot) -> Task | None:
        """Found with no load and no download."""
        if slot.info:
            return slot.info.task
        if slot.id not in self._tasks:
            try:
                if files := await self._launcher.files_at_hand(slot):
                    self._tasks[slot.id] = await self._placer.task(files, slot.settings)
            except CorralError:
                # A request that is sent to it will be told why.
                self._tasks[slot.id] = None
        return self._tasks.get(slot.id)

    def _held(self) -> Memory:
        return total(slot.serving.memory for slot in self._slots.values() if slot.serving)

    def _worker_pids(self) -> list[int]:
        return [slot.serving.worker.pid for slot in self._slots.values() if slot.serving]

    async def _start(self) -> None:
        try:
            await self._devices.discover()
        except CorralError as error:
            logger.error("%s", error)
            # A build that cannot even list its devices will load no model.
            self.is_unusable = isinstance(error, ProbeCrashedError)
            if self.is_unusable:
                return
        await asyncio.gather(*(s.preload() for s in self._slots.values() if s.settings.preload))

    def _spawn(self, model: str) -> WorkerClient:
        worker = WorkerClient(
            model, self._worker_command, self._metrics, self._settings.hang_timeout
        )
        worker.on_busy_change = self._share_cpu
        return worker

    def _share_cpu(self) -> None:
        # llama.cpp's threads spin while they wait for each other, so too many is ruinous.
        busy = {
            slot.id: slot.serving
            for slot in self._slots.values()
            if slot.serving and slot.serving.worker.jobs and _computes_on_cpu(slot.serving)
        }
        wanted = {model: _threads(serving) for model, serving in busy.items()}
        for model, cap in share_cores(self._cores, wanted).items():
            busy[model].worker.cap_threads(cap)


def _computes_on_cpu(serving: Serving) -> bool:
    info = serving.info
    offloaded = info.gpu_layers and info.gpu_layers >= info.layers
    return not offloaded or bool(serving.placement.options.cpu_moe_layers)


def _threads(serving: Serving) -> int:
    return max(serving.placement.options.threads, serving.placement.options.batch_threads)
