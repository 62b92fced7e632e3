"""The configured models, loaded when they are asked for and unloaded to make room."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.defaults import ModelDefaults
from app.core.devices import HOST, Memory, total
from app.core.errors import CorralError
from app.core.loading import ModelFiles, Task
from app.core.status import ModelStatus
from app.hub.facts import ModelFacts, read_facts
from app.hub.store import Hub
from app.metrics.registry import Metrics
from app.pool import operations
from app.pool.ahead import Predict, Subject, WorkAhead
from app.pool.defaults import model_defaults
from app.pool.entry import ModelInstance, PoolEntry
from app.pool.facts import FactFinder
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import usable_cores
from app.pool.hardware.probe import ProbeCrashedError
from app.pool.lease import Lease
from app.pool.loader import Loader
from app.pool.names import Names, Target
from app.pool.planning.placer import Placer
from app.pool.planning.tuned import TunedPlacer
from app.pool.residents import Residents
from app.pool.status import known_task, status_of
from app.pool.workers.client import WorkerClient
from app.pool.workers.process import WORKER_COMMAND
from app.pool.workers.spill_folder import spill_store
from app.pool.workers.spill_owners import SpillOwners
from app.state.tunings import Tunings

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Pool:
    """Resolves model names, hands out leases and reports each model's status.

    It holds one `PoolEntry` for each model, and must be entered as an async context manager.
    """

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
        tunings: Tunings | None = None,
        read_facts: Callable[[ModelFiles], ModelFacts] = read_facts,
    ) -> None:
        self._settings = settings
        self._hub = hub
        self._devices = devices
        self._metrics = metrics
        self._cores = usable_cores(settings.sysfs)
        # A removed model keeps its entry until its requests have ended and its worker has gone.
        self._entries: dict[str, PoolEntry] = {}
        self._leaving: dict[str, asyncio.Event] = {}
        self._placer = placer or TunedPlacer(devices, settings, tunings, self._worker_pids)
        self._facts = FactFinder(hub, read_facts)
        command = worker_command or WORKER_COMMAND
        self._workers: WeakSet[WorkerClient] = WeakSet()

        def spawn(model: str) -> WorkerClient:
            worker = WorkerClient(command, metrics, settings.hang_timeout, self._share, model)
            self._workers.add(worker)
            return worker

        self._residents = Residents(self._entries, self._placer)
        self._loader = Loader(self._entries, self._placer, self._residents, spawn, settings)
        self._ahead = WorkAhead(self._is_free)
        self._startup: asyncio.Task[None] | None = None
        # Brings the models up to date before a name is looked up, or with None before a listing.
        self.scan: Callable[[str | None], Awaitable[None]] = _nothing_to_scan
        self.configure(settings, models, queue_depth=queue_depth, reader_buffer=reader_buffer)
        self.is_unusable = False
        self.spill_owners = SpillOwners()
        self._resources = AsyncExitStack()
        metrics.watch(self.statuses, devices)

    async def __aenter__(self) -> "Pool":
        self._loader.spill = self._resources.enter_context(spill_store(self._settings))
        self.spill_owners.open(self._loader.spill)
        await self._resources.enter_async_context(self._devices.monitored(self._held))
        self._startup = asyncio.create_task(self._start())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # Spilling into a folder that is about to be removed would only delay the exit.
        spill = self._settings.spill_dir is not None
        self._facts.close()
        async with self._resources:
            if self._startup:
                self._startup.cancel()
                await asyncio.wait([self._startup])
            entries = self._entries.values()
            await asyncio.gather(*(operations.close(entry, spill=spill) for entry in entries))

    def kill_workers(self) -> None:
        """Cut a shutdown short. Evicted and removed models' workers may still be spilling too."""
        for worker in self._workers:
            worker.kill()

    def configure(
        self,
        settings: PoolSettings,
        models: Mapping[str, ModelSettings],
        *,
        queue_depth: int,
        reader_buffer: int,
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        """Serve exactly these models from now on. No request that has been admitted is lost."""
        self._settings = self._loader.settings = settings
        self._reader_buffer = reader_buffer
        self._models = dict(models)
        self._names = Names(models, settings.default_model, spellings)
        self._facts.keep(models.values())
        for model in self._entries.keys() - models.keys() - self._leaving.keys():
            self._leaving[model] = asyncio.Event()
            self._entries[model].remove(partial(self._forget, model))
        for model, own in models.items():
            idle = settings.idle_timeout if own.idle_timeout is None else own.idle_timeout
            if model in self._leaving:
                self._leaving.pop(model).set()
            if entry := self._entries.get(model):
                entry.reconfigure(own, queue_depth=queue_depth, idle_timeout=idle)
                continue
            entry = self._entries[model] = PoolEntry(
                model, own, self._hub, self._metrics, queue_depth=queue_depth, idle_timeout=idle,
                on_change=self._notice, on_exit=self._residents.worker_exited,
            )  # fmt: skip
            if own.preload and self._startup:
                entry.start_preload()

    def _notice(self, entry: PoolEntry) -> None:
        """A model became idle, was unloaded, or gained or lost a waiter."""
        if entry.needs_load:
            entry.begin_load(self._loader.load(entry))
        self._loader.changed.set()
        if entry.standing_back:
            entry.standing_back.set()
        self._ahead.review()

    def _forget(self, model: str) -> None:
        del self._entries[model]
        self._metrics.remove_model(model)
        self._leaving.pop(model).set()

    async def wait_for_removal(self, model: str) -> None:
        """Returns once a removed model's worker has gone, or the model has been added again."""
        if model in self._leaving:
            await self._leaving[model].wait()

    def renew(self, model: str, why: str) -> None:
        """Look for the model's files afresh, and load it again once its requests have ended."""
        self._entries[model].renew(why)

    async def inspect(self, files: ModelFiles) -> None:
        """Raises a `CorralError` unless llama.cpp finds the files to be a whole model."""
        await self._placer.traits(files)

    @property
    def ready(self) -> bool:
        """Whether every preload has ended. A failed one must not keep the others out of service."""
        return self._startup is not None and self._startup.done()

    def failures(self, allowed: Collection[str] | None = None) -> list[str]:
        """Why no model can serve. It is empty if any is loaded, or might load."""
        failures = [self._entries[model].failures.cause for model in self.ids(allowed)]
        return [failure.message for failure in failures if failure] if all(failures) else []

    def retry_failed(self) -> None:
        """Try each failed model again, as a request would, if its backoff has passed."""
        for entry in self._entries.values():
            if entry.failures.cause:
                entry.start_preload()

    async def started(self) -> None:
        """Returns once the pool is ready."""
        if self._startup:
            await asyncio.wait([self._startup])

    async def refresh(self, name: str | None) -> None:
        """Look for the named model. With None, update all models and their facts for a listing."""
        await self.scan(name)
        if name is None:
            await self._facts.find_all(self._models.values())

    def resolve(self, name: str) -> Target:
        return self._names.find(name)

    async def choose(
        self, name: str | None, task: Task, allowed: Collection[str] | None = None
    ) -> Target:
        """The model of that name, or with no name the default one for the task.

        Here and below, `allowed` is a key's list of models, and hides all others.
        """
        if name:
            await self.scan(name)
            return self._names.only(allowed).find(name)
        known: dict[str, Task] = {}
        for model in self._names.only(allowed).by_preference():
            entry = self._entries.get(model)
            if found := entry and await self._task_of(entry, asks_hub=True):
                known[model] = found
            if found == task and (task == "generate" or model == self._names.default_id):
                break
        return self._names.only(allowed).default(task, known)

    def names(self, allowed: Collection[str] | None = None) -> list[str]:
        """Every name that a request may use: ids, aliases, and either with `:ADAPTER`."""
        return self._names.only(allowed).all()

    def ids(self, allowed: Collection[str] | None = None) -> list[str]:
        shown = set(self._names.only(allowed).by_preference())
        return [model for model in self._models if model in shown]

    def statuses(self, allowed: Collection[str] | None = None) -> list[ModelStatus]:
        return [self._status(self._entries[model]) for model in self.ids(allowed)]

    def status(self, name: str) -> ModelStatus:
        return self._status(self._entry(name))

    async def defaults(self, name: str) -> ModelDefaults:
        """What the model's files ask for, as far as is known without loading or downloading it."""
        entry = self._entry(name)
        if entry.instance:
            return entry.instance.info.defaults
        # A request that is sent to a model whose files cannot be read will be told why.
        with suppress(CorralError):
            if files := await entry.fetcher.local_files():
                return model_defaults(files, await self._placer.traits(files))
        return ModelDefaults()

    def lease(self, target: Target, *, background: bool = False) -> Lease:
        """Entering the lease loads the model if need be, and keeps it loaded."""
        entry = self._entries[target.id]
        return Lease(entry, self._metrics, self._reader_buffer, background=background)

    def work_ahead(self, target: Target, subject: Subject, predict: Predict) -> None:
        """Prefill a conversation's next prompt when its model's devices have nothing else to do."""
        if entry := self._entries.get(target.id):
            self._ahead.add(entry, subject, predict)

    def note_chat(self, subject: Subject) -> None:
        self._ahead.note_request(subject)

    async def load(self, name: str) -> None:
        await self.scan(name)
        entry = self._entry(name)
        entry.reset_failures()
        await operations.load(entry)

    async def unload(self, name: str) -> None:
        await operations.unload(self._entry(name))

    def keep_alive(self, model: str, seconds: float | None) -> None:
        """Keep a loaded model for this long once it is idle. None changes nothing."""
        if seconds is not None and (entry := self._entries.get(model)):
            entry.keep_alive(seconds)

    def seconds_until_idle(self, name: str) -> float:
        """How long until a loaded model is unloaded for being idle, if no more requests come."""
        return self._entry(name).demand.seconds_until_idle

    async def local_files(self, name: str) -> ModelFiles | None:
        """The model's files, or None if any has yet to be downloaded."""
        sources = await self._entry(name).fetcher.local_sources()
        return sources.files if sources else None

    async def facts(self, name: str) -> ModelFacts:
        """What the model's files say. If they cannot be read, its first request says why."""
        return await self._facts.find(self._entry(name).settings) or ModelFacts()

    def known_facts(self, name: str) -> ModelFacts:
        """As far as `refresh` has found them. A listing must not wait while it holds names."""
        return self._facts.known(self._entry(name).settings) or ModelFacts()

    async def task(self, name: str) -> Task | None:
        """What the model does, if its files or an earlier listing tell. It never asks the Hub."""
        return await self._task_of(self._entry(name), asks_hub=False)

    def _entry(self, name: str) -> PoolEntry:
        return self._entries[self._names.find(name).id]

    def _status(self, entry: PoolEntry) -> ModelStatus:
        return status_of(entry, self._facts.known(entry.settings))

    async def _task_of(self, entry: PoolEntry, *, asks_hub: bool) -> Task | None:
        if entry.info:
            return entry.info.task
        facts = self._facts.known(entry.settings)
        return known_task(entry, facts or await self._facts.find(entry.settings, asks_hub=asks_hub))

    def _instances(self) -> list[ModelInstance]:
        return [entry.instance for entry in self._entries.values() if entry.instance]

    def _held(self) -> Memory:
        return total(instance.memory for instance in self._instances())

    def _worker_pids(self) -> list[int]:
        return [instance.worker.pid for instance in self._instances()]

    async def _start(self) -> None:
        try:
            await self._devices.discover()
        except CorralError as error:
            logger.error("%s", error)
            # A build that cannot even list its devices will load no model.
            self.is_unusable = isinstance(error, ProbeCrashedError)
            if self.is_unusable:
                return
        preloaded = (entry for entry in self._entries.values() if entry.settings.preload)
        await asyncio.gather(*map(operations.preload, preloaded))

    def _share(self) -> None:
        """Hold background work on the devices that people use, and divide the CPU's cores."""
        busy = {each.worker: each for each in self._instances() if each.worker.jobs}
        devices = {worker: _computes_on(instance) for worker, instance in busy.items()}
        taken = {device for worker in busy if worker.has_people for device in devices[worker]}
        wanted: dict[WorkerClient, int] = {}
        for worker, instance in busy.items():
            worker.hold_background(not worker.has_people and not taken.isdisjoint(devices[worker]))
            if HOST in devices[worker] and not worker.is_held:
                options = instance.placement.options
                wanted[worker] = max(options.threads, options.batch_threads)
        for worker, cap in share_cores(self._cores, wanted).items():
            worker.cap_threads(cap)
        self._ahead.review()

    def _is_free(self, entry: PoolEntry) -> bool:
        """Whether the model is ready, and neither a job nor a person's load needs its devices."""
        if not entry.instance or entry.state != "ready":
            return False
        # Where a load will go is not known until it has been planned.
        if any(e.state == "loading" and e.demand.people_wait for e in self._entries.values()):
            return False
        devices = _computes_on(entry.instance)
        busy = (each for each in self._instances() if each.worker.jobs)
        return not any(each is entry.instance or devices & _computes_on(each) for each in busy)


def _computes_on(instance: ModelInstance) -> set[str]:
    info = instance.info
    offloaded = info.gpu_layers and info.gpu_layers >= info.layers
    on_host = not offloaded or instance.placement.options.cpu_moe_layers
    return {*info.devices, HOST} if on_host else set(info.devices)


async def _nothing_to_scan(_: str | None) -> None:
    pass


def share_cores(cores: int, wanted: Mapping[T, int]) -> dict[T, int | None]:
    """A thread cap for each busy model, or None where it can have all that it wants.

    llama.cpp's threads spin while they wait for each other, so more threads than cores is slow.
    """
    caps: dict[T, int | None] = {}
    for position, model in enumerate(sorted(wanted, key=wanted.__getitem__)):
        share = max(cores // (len(wanted) - position), 1)
        caps[model] = share if share < wanted[model] and len(wanted) > 1 else None
        cores -= min(share, wanted[model])
    return caps
