"""Decides how a model is to be loaded, from projections of the memory that it would take."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import HOST, bytes_by_device, rpc_server_of
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse, ModelFiles, Task
from app.core.probing import Inspect, ModelTraits, Project, Projection
from app.pool.devices import Devices
from app.pool.fit import DoesNotFitError, Fit
from app.pool.host import mapped_weights, usable_cores
from app.pool.layout import apportion, usable_gpus
from app.pool.margins import Margins
from app.pool.policy import total
from app.pool.probe import Probe
from app.pool.sizing import Sizing, task_of

__all__ = ["DoesNotFitError", "ModelFacts", "Placement", "Placer"]

T = TypeVar("T")

_NOTHING: Mapping[str, int] = MappingProxyType({})
_ANSWERS_KEPT = 4096


@dataclass(frozen=True)
class ModelFacts:
    task: Task
    architecture: str
    parameters: int
    quantization: str
    # As llama.cpp counts them, with the output.
    layers: int
    trained_context: int


@dataclass(frozen=True)
class Placement:
    options: LoadOptions
    # Projected, with the projector, the adapters and the draft model.
    memory: tuple[MemoryUse, ...]
    facts: ModelFacts
    warnings: tuple[str, ...] = ()
    # With more memory it would have had more layers on the GPU, or a larger cache.
    degraded: bool = False
    # Host memory that an integrated GPU takes, which `memory` lists under that GPU alone.
    borrowed: int = 0

    def footprint(self, measured: tuple[MemoryUse, ...] = ()) -> Counter[str]:
        """The room that it takes on each device: as projected, unless it has been measured."""
        return bytes_by_device(measured or self.memory) + Counter({HOST: self.borrowed})

    @property
    def gpu_layers(self) -> int:
        layers = self.facts.layers if self.options.gpu_layers < 0 else self.options.gpu_layers
        return layers if self.options.devices else 0


class Placer:
    """`held` is what the models that stay take, by device; `freed`, what those to be evicted do."""

    def __init__(
        self, devices: Devices, settings: PoolSettings, workers: Callable[[], Iterable[int]] = tuple
    ) -> None:
        """`workers` gives the process ids of the models that are loaded."""
        self.margins = Margins()
        self._workers = workers
        self._devices = devices
        self._settings = settings
        self._answers: dict[Hashable, object] = {}
        # Two probes would queue for each other's RPC servers.
        self._planning = asyncio.Lock()

    async def refresh(self) -> None:
        """Bring `room` up to date. Every plan does."""
        await self._devices.sample()

    async def gpu_use(self) -> dict[str, int]:
        """The memory now in use on each GPU that has live readings."""
        await self.refresh()
        live = (gpu for gpu in self._devices.readings() if self._devices.is_live(gpu.name))
        return {gpu.name: gpu.used for gpu in live}

    def room(self, held: Mapping[str, int], freed: Mapping[str, int] = _NOTHING) -> dict[str, int]:
        """What one more model may take on each device."""
        taken = _rpc_servers_of(held)
        room = {}
        for device in self._devices.list():
            name, size, ours = device.name, device.total_bytes, held.get(device.name, 0)
            change = freed.get(name, 0) if self._devices.is_live(name) else -ours
            if name == HOST:
                change -= mapped_weights(ours + freed.get(HOST, 0), self._workers())
            # A reading misses memory that was allocated but has not been touched.
            free = min(device.free_bytes + change, size - ours)
            free -= self.margins.of(name, size)
            allowed = self._settings.memory_budget.get(name, size) - ours
            room[name] = 0 if rpc_server_of(name) in taken else max(0, min(free, allowed))
        return room

    async def task(self, files: ModelFiles, model: ModelSettings) -> Task:
        stamp = _stamp([files.model, files.projector])
        async with self._planning, Probe() as probe:
            return task_of(await self._ask(probe, Inspect(files), ModelTraits, stamp), model)

    async def plan(
        self,
        files: ModelFiles,
        model: ModelSettings,
        *,
        held: Mapping[str, int],
        freed: Mapping[str, int] = _NOTHING,
        draft: str | None = None,
        shrink: bool = False,
    ) -> Placement:
        """`shrink` asks for less than the plan that would otherwise be made."""
        busy = _rpc_servers_of(held) | _rpc_servers_of(freed)
        adapters = tuple(str(adapter.path) for adapter in model.adapters.values())
        stamp = _stamp([files.model, files.projector, draft, *adapters])
        async with self._planning, Probe() as probe:
            traits = await self._ask(probe, Inspect(files), ModelTraits, stamp)
            await self._devices.discover()
            await self._devices.check_rpc_servers(probe, busy)
            await self.refresh()

            full = {name for name, room in self.room(total([held, freed])).items() if not room}

            async def measure(options: LoadOptions) -> tuple[MemoryUse, ...]:
                question = Project(files, self._with_servers(options), adapters, draft)
                blocked = any(rpc_server_of(device) in busy for device in options.devices)
                if not blocked or (question, stamp) in self._answers:
                    try:
                        return (await self._ask(probe, question, Projection, stamp)).memory
                    except ModelLoadError:
                        # Until its models leave, a GPU may have no room for the child's context.
                        if not any(gpu in full and gpu in freed for gpu in options.devices):
                            raise
                return apportion(await measure(_on_host(options)), options, traits)

            sizing = Sizing(traits, model, usable_cores(self._settings.sysfs))
            gpus = usable_gpus(self._devices.list(), model)
            fit = Fit(sizing, gpus, self.room(held, freed), measure, self._carve_outs(held))
            chosen = await fit.best(grow=not any(freed.values()))
            if shrink:
                chosen = await fit.smaller_than(chosen)
        shortfalls = fit.shortfalls(chosen)
        return Placement(
            self._with_servers(chosen.options),
            chosen.memory + _displaced(chosen.options, freed),
            _facts(traits, chosen.options.task),
            warnings=(*shortfalls, *sizing.warnings(), *self._missing_gpus(model, gpus)),
            degraded=bool(shortfalls),
            borrowed=fit.borrowed(chosen),
        )

    async def _ask(
        self, probe: Probe, question: Inspect | Project, expected: type[T], stamp: Hashable
    ) -> T:
        """Remembers answers, so that reloading an evicted model starts no child."""
        answer = self._answers.pop((question, stamp), None)
        if not isinstance(answer, expected):
            answer = await probe.ask(question, expected)
        self._answers[question, stamp] = answer
        if len(self._answers) > _ANSWERS_KEPT:
            del self._answers[next(iter(self._answers))]
        return answer

    def _carve_outs(self, held: Mapping[str, int]) -> dict[str, int]:
        sizes = self._devices.carve_outs()
        return {gpu: max(size - held.get(gpu, 0), 0) for gpu, size in sizes.items()}

    def _with_servers(self, options: LoadOptions) -> LoadOptions:
        return replace(options, rpc_servers=self._settings.rpc_servers)

    def _missing_gpus(self, model: ModelSettings, gpus: list[str]) -> list[str]:
        wants_any = model.devices is None and model.gpu_layers != 0
        warnings = self._devices.missing if wants_any else []
        if model.gpu_layers and not gpus:
            warnings.append("`gpu_layers` is set, but there is no GPU: the model runs on the CPU.")
        return warnings


def _facts(traits: ModelTraits, task: Task) -> ModelFacts:
    return ModelFacts(
        task,
        traits.architecture,
        traits.parameters,
        traits.quantization,
        traits.layers,
        traits.trained_context,
    )


def _on_host(options: LoadOptions) -> LoadOptions:
    return replace(
        options, devices=(), gpu_layers=0, main_gpu=0, split_mode="layer", tensor_split=None
    )


def _rpc_servers_of(memory: Mapping[str, int]) -> set[int]:
    """An RPC server takes one client at a time, so a model has it to itself."""
    servers = (rpc_server_of(device) for device, size in memory.items() if size)
    return {server for server in servers if server is not None}


def _displaced(options: LoadOptions, freed: Mapping[str, int]) -> tuple[MemoryUse, ...]:
    """Using one device of an RPC server also takes its others from the model that has them."""
    servers = _rpc_servers_of(dict.fromkeys(options.devices, 1))
    return tuple(
        MemoryUse(device, "weights", size)
        for device, size in freed.items()
        if device not in options.devices and rpc_server_of(device) in servers
    )


def _stamp(paths: Iterable[str | None]) -> Hashable:
    """Changes when any of the files is replaced."""
    try:
        stats = [Path(path).stat() for path in paths if path]
    except OSError as error:
        raise ModelLoadError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats)
