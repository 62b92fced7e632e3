"""Decides how a model is to be loaded, from projections of the memory that it would take."""

import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import HOST, Memory, bytes_by_device, rpc_server_of, total
from app.core.errors import ModelLoadError
from app.core.fairness import FairLock, current_tenant
from app.core.loading import LoadOptions, MemoryUse, ModelFiles
from app.core.probing import ModelTraits
from app.pool.defaults import file_warnings, with_default_context
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import mapped_weights, usable_cores
from app.pool.hardware.probe import Probe
from app.pool.placement.experts import alternatives, expert_reasons, fill_cache, pin
from app.pool.placement.fit import Fit, PlacementOption
from app.pool.placement.growth import can_grow, grow, grow_modestly
from app.pool.placement.layout import usable_gpus
from app.pool.placement.margins import Margins
from app.pool.placement.packing import FitBeside, OtherModel, share_with
from app.pool.placement.reasons import reasons, shortfalls
from app.pool.placement.sizing import Sizing
from app.pool.planning.head import HeadChoice, add_head, required_head
from app.pool.planning.projections import Projections
from app.pool.sources import Sources

_NOTHING: Mapping[str, Any] = MappingProxyType({})
# An encoder whose layers weigh no more than this is quick enough on the CPU.
_LIGHT_ENCODER = 2**30
# Plans take turns with the keys that ask about models, since a load may serve many keys.
_LOADS = ("\0loads",)

_Examine = Callable[[Sources, ModelSettings], Awaitable[FitBeside]]


@dataclass(frozen=True)
class Placement:
    """How to load a model, what that would take, and why."""

    options: LoadOptions
    # The projected memory, including the projector, adapters, draft model and MTP head.
    memory: tuple[MemoryUse, ...]
    traits: ModelTraits
    warnings: tuple[str, ...] = ()
    # With more memory it would have had more layers on the GPU, or a larger cache.
    degraded: bool = False
    # Host memory that an integrated GPU takes, which `memory` lists under that GPU alone.
    borrowed: int = 0
    # It loses only speed, and little of that, by being off the GPU.
    light: bool = False
    # A sentence for each choice.
    reasons: Mapping[str, str] = field(default_factory=dict)
    # Changes to its settings that only a timing can judge, for a model with experts on the host.
    expert_layouts: tuple[Mapping[str, object], ...] = ()
    # The id of the result of `corral tune` that changed it, if one did.
    tuning: str | None = None

    @property
    def wants_room(self) -> bool:
        """Whether it is worth evicting other models to do better."""
        return self.degraded and not self.light

    def footprint(self, measured: tuple[MemoryUse, ...] = ()) -> Counter[str]:
        """The room that it takes on each device: as projected, unless it has been measured."""
        return bytes_by_device(measured or self.memory) + Counter({HOST: self.borrowed})

    @property
    def gpu_layers(self) -> int:
        layers = self.traits.layers if self.options.gpu_layers < 0 else self.options.gpu_layers
        return layers if self.options.devices else 0


@dataclass(frozen=True)
class UnloadedModel:
    """A configured model that is not loaded. `locate` gives None if it has yet to be fetched."""

    settings: ModelSettings
    locate: Callable[[], Awaitable[Sources | None]]


class Placer:
    """Plans a model's placement from the devices' free memory and the probe's projections.

    Its methods share three arguments, each in bytes by device. `held` is what the models that stay
    loaded take, and `freed` what those to be evicted take. `planned` has an item for each model
    that is about to be loaded, which no reading shows yet.
    """

    def __init__(
        self, devices: Devices, settings: PoolSettings, workers: Callable[[], Iterable[int]] = tuple
    ) -> None:
        """`workers` gives the process ids of the models that are loaded."""
        self.margins = Margins()
        self._workers = workers
        self._devices = devices
        self._settings = settings
        self._projections = Projections(settings.rpc_servers)
        # Two probes would queue for each other's RPC servers.
        self._planning = FairLock()

    async def refresh(self) -> None:
        """Read the devices again, so that `room` is up to date. `plan` does this itself."""
        await self._devices.sample()

    async def gpu_use(self) -> dict[str, int]:
        """The memory now in use on each GPU that has live readings."""
        await self.refresh()
        live = (gpu for gpu in self._devices.readings() if self._devices.is_live(gpu.name))
        return {gpu.name: gpu.used for gpu in live}

    async def measure_runtime(
        self, model: str, buffers: Sequence[MemoryUse], before: Mapping[str, int]
    ) -> tuple[MemoryUse, ...]:
        """What a load took beyond its buffers, given `gpu_use` from before it."""
        after = await self.gpu_use()
        loaded = (use.device for use in buffers if use.bytes and use.device in before)
        await self._devices.note_unmoved([gpu for gpu in loaded if after.get(gpu) == before[gpu]])
        return self.margins.measure(model, buffers, before, after)

    def room(
        self, held: Memory, freed: Memory = _NOTHING, planned: Sequence[Memory] = ()
    ) -> dict[str, int]:
        """What one more model may take on each device."""
        taken = _rpc_servers_of(total([held, *planned]))
        room = {}
        for device in self._devices.list():
            name, size, ours = device.name, device.total_bytes, held.get(device.name, 0)
            change = -ours
            if self._devices.is_live(name):
                # A worker that leaves takes its GPU runtime with it.
                change = freed[name] + self.margins.least_runtime(name) if freed.get(name) else 0
            if name == HOST:
                change -= mapped_weights(ours + freed.get(HOST, 0), self._workers())
            # A reading misses memory that was allocated but has not been touched.
            free = min(device.free_bytes + change, size - ours)
            coming = [memory[name] for memory in planned if memory.get(name)]
            free -= self.margins.of(name, size, workers=1 + len(coming))
            allowed = self._settings.memory_budget.get(name, size) - ours
            left = min(free, allowed) - sum(coming)
            room[name] = 0 if rpc_server_of(name) in taken else max(0, left)
        return room

    async def traits(self, files: ModelFiles) -> ModelTraits:
        if known := self._projections.known_traits(files):
            return known
        tenants = [current_tenant.get()]
        async with self._planning.hold(lambda: tenants), Probe() as probe:
            return await self._projections.traits(probe, files)

    async def plan(
        self,
        files: ModelFiles,
        model: ModelSettings,
        *,
        held: Memory,
        freed: Memory = _NOTHING,
        draft: str | None = None,
        shrink: bool = False,
        planned: Sequence[Memory] = (),
        others: Mapping[str, UnloadedModel] = _NOTHING,
        places: int | None = None,
        tuned: Collection[str] = (),
    ) -> Placement:
        """Find the best placement that fits, and then let it grow into the spare room.

        It leaves room for up to `places` of `others`, of which the first matter most. `shrink`
        asks for a smaller placement, after the usual one has run out of memory. `tuned` has the
        keys of `model` that tuning has set, and not the user.
        """
        async with self._planning.hold(lambda: _LOADS), Probe() as probe:
            traits = await self._projections.traits(probe, files)
            examine = await self._survey(probe, held, freed, planned)
            sources = Sources(files, draft)
            fit_beside = await examine(sources, model)
            fit = dataclasses.replace(fit_beside([]), tuned=tuned)
            chosen = await fit.best()
            head = await add_head(fit, chosen, sources)
            plain, chosen = chosen, await fill_cache(fit, head.candidate)
            beside: tuple[str, ...] = ()
            held_back = None
            if any(freed.values()):
                held_back = "No model is evicted for a longer one."
            elif not shortfalls(fit, chosen) and (can_grow(fit, chosen) or len(fit.gpus) > 1):
                on_disk, unfetched = await _on_disk(others, examine)
                shared, plain, beside = await share_with(fit_beside, plain, on_disk, places)
                if beside:
                    head = await add_head(shared, plain, sources)
                left_out = [name for name in (*on_disk, *unfetched) if name not in beside]
                held_back = _held_back(model, left_out, {name: others[name] for name in unfetched})
                chosen = await fill_cache(shared, head.candidate)
                chosen = await (grow_modestly if held_back else grow)(shared, chosen)
            if shrink:
                held_back = "A larger allocation failed."
                if chosen.options.head and not model.mtp_head:
                    chosen, head = plain, HeadChoice(plain, "A load with the MTP head failed.")
                else:
                    chosen = await fit.smaller_than(chosen)
        chosen = pin(fit, chosen)
        lost = shortfalls(fit, chosen)
        layouts = alternatives(fit, chosen)
        notes = (*fit.sizing.warnings(), *head.warnings, *self._missing_gpus(model, fit.gpus))
        return Placement(
            replace(chosen.options, rpc_servers=self._settings.rpc_servers),
            chosen.memory + _displaced(chosen.options, freed),
            traits,
            warnings=(*lost, *notes, *file_warnings(model, files, traits)),
            degraded=bool(lost),
            borrowed=fit.borrowed(chosen),
            light=_is_light(fit, chosen),
            reasons=reasons(fit, chosen, beside, held_back)
            | expert_reasons(fit, chosen, layouts)
            | head.reasons,
            expert_layouts=layouts,
        )

    async def _survey(
        self, probe: Probe, held: Memory, freed: Memory, planned: Sequence[Memory]
    ) -> _Examine:
        """Read the devices, and return a function that prepares any model's `Fit` on them."""
        busy = _rpc_servers_of(held) | _rpc_servers_of(freed)
        await self._devices.discover()
        await self._devices.check_rpc_servers(probe, busy)
        await self.refresh()
        now = self.room(total([held, freed]))
        full = {gpu for gpu in freed if not now.get(gpu)}
        cores = usable_cores(self._settings.sysfs)

        async def examine(sources: Sources, model: ModelSettings) -> FitBeside:
            traits = await self._projections.traits(probe, sources.files)
            model = with_default_context(model, sources.files, traits)
            measure = self._projections.measure(probe, sources, model, traits, busy, full)
            sizing = Sizing(traits, model, cores, required_head(traits, model, sources))
            gpus = usable_gpus(self._devices.list(), model)

            def fit_beside(others: Sequence[Memory]) -> Fit:
                coming = [*planned, *others]
                carve_outs = self._carve_outs(total([held, *coming]))
                return Fit(sizing, gpus, self.room(held, freed, coming), measure, carve_outs)

            return fit_beside

        return examine

    def _carve_outs(self, held: Memory) -> dict[str, int]:
        sizes = self._devices.carve_outs()
        return {gpu: max(size - held.get(gpu, 0), 0) for gpu, size in sizes.items()}

    def _missing_gpus(self, model: ModelSettings, gpus: Sequence[str]) -> list[str]:
        wants_any = model.devices is None and model.gpu_layers != 0
        warnings = self._devices.missing if wants_any else []
        if model.gpu_layers and not gpus:
            warnings.append("`gpu_layers` is set, but no GPU is usable: the model runs on the CPU.")
        return warnings


async def _on_disk(
    others: Mapping[str, UnloadedModel], examine: _Examine
) -> tuple[dict[str, OtherModel], list[str]]:
    """The models whose files are on disk, and the names of those that have yet to be fetched."""
    on_disk, unfetched = {}, []
    for name, other in others.items():
        # Whatever is wrong with another model is reported when that model is asked for.
        with suppress(ModelLoadError, OSError):
            if sources := await other.locate():
                examined = partial(examine, sources, other.settings)
                on_disk[name] = OtherModel(sources.model_bytes(), examined)
            else:
                unfetched.append(name)
    return on_disk, unfetched


def _held_back(
    model: ModelSettings, left_out: Sequence[str], unfetched: Mapping[str, UnloadedModel]
) -> str | None:
    """Why the model must leave the spare room alone, if it must."""
    if model.pinned and left_out:
        return f"A pinned model cannot give room back, so the rest is left to {left_out[0]}."
    for name, other in unfetched.items():
        if other.settings.preload or other.settings.pinned:
            return f"The rest is left to {name}, whose size is unknown until it is fetched."
    return None


def _is_light(fit: Fit, candidate: PlacementOption) -> bool:
    options, sizing = candidate.options, fit.sizing
    is_small = options.task != "generate" and sum(sizing.traits.layer_bytes) <= _LIGHT_ENCODER
    return is_small and bool(fit.gpus) and options.context >= sizing.default(gpu=False).context


def _rpc_servers_of(memory: Memory) -> set[int]:
    """An RPC server takes one client at a time, so a model has it to itself."""
    servers = (rpc_server_of(device) for device, size in memory.items() if size)
    return {server for server in servers if server is not None}


def _displaced(options: LoadOptions, freed: Memory) -> tuple[MemoryUse, ...]:
    """Using one device of an RPC server also takes its others from the model that has them."""
    servers = _rpc_servers_of(dict.fromkeys(options.devices, 1))
    return tuple(
        MemoryUse(device, "weights", size)
        for device, size in freed.items()
        if device not in options.devices and rpc_server_of(device) in servers
    )
