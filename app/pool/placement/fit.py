"""Finds where one model fits: on which devices, with how many layers, and at what sizes.

`Fit._attempts` gives the order of preference. Memory figures come from the `Measure` passed in.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import ceil

from msgspec import structs

from app.core.devices import HOST, bytes_by_device, format_size
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse
from app.pool.placement.layout import (
    EXPERT_MATRICES,
    GpuGroup,
    groups,
    host_expert_bytes,
    offloaded_bytes,
    split_layers,
)
from app.pool.placement.search import Slack, fits, largest
from app.pool.placement.sizing import Sizing

Measure = Callable[[LoadOptions], Awaitable[tuple[MemoryUse, ...]]]

# The KV cache shrinks to this many tokens to keep a model on the GPU. Less is the last resort.
_USEFUL_CACHE = 8192
# llama.cpp pads a cache to a multiple of this.
_CONTEXT_STEP = 256
_REBALANCES = 4
_RETRY_FRACTION = 0.8
_DEMANDS = (
    "require_gpu", "gpu_layers", "context", "cache_tokens", "offload_projector", "moe_cache_size",
    "mtp_head",
)  # fmt: skip


class DoesNotFitError(ModelLoadError):
    """No placement that the settings allow fits the memory that is left."""


@dataclass(frozen=True)
class PlacementOption:
    """Load options with the memory that they would take. `group` is None on the CPU alone."""

    options: LoadOptions
    memory: tuple[MemoryUse, ...]
    group: GpuGroup | None = None

    @property
    def is_offloaded(self) -> bool:
        """Whether every layer and the KV cache are on GPUs."""
        return self.options.gpu_layers == -1 and self.options.offload_kv


_Place = Callable[[LoadOptions], Awaitable[PlacementOption | None]]


@dataclass(frozen=True)
class Fit:
    """The search for one model's placement. `room` is the bytes it may take on each device."""

    sizing: Sizing
    gpus: Sequence[str]
    room: Mapping[str, int]
    measure: Measure
    # For each integrated GPU, the free memory that is its own. Any more comes out of the host's.
    carve_outs: Mapping[str, int] = field(default_factory=dict)
    # The keys of the model's settings that tuning has set, and not the user.
    tuned: Collection[str] = ()

    async def best(self) -> PlacementOption:
        """The default sizes on the best devices, or as much of that as fits."""
        for place, size in self._attempts():
            if candidate := await place(size):
                default = self.sizing.default(gpu=bool(candidate.group))
                return await self.lengthened(candidate, default.context)
        raise await self._failure()

    async def at_default_size(self) -> PlacementOption | None:
        """The default sizes on the best devices, or None if anything would have to be given up."""
        size = self.sizing.default(gpu=bool(self.gpus))
        candidate = await (self._whole if self.gpus else self._on_cpu)(size)
        return candidate if candidate and self.demand(candidate)[HOST] <= self.room[HOST] else None

    async def smaller_than(self, failed: PlacementOption) -> PlacementOption:
        """A smaller placement, to retry with after one that should have fitted failed to load."""
        used = bytes_by_device(failed.memory)
        weights = bytes_by_device(use for use in failed.memory if use.kind == "weights")
        room = dict(self.room)
        for device in failed.options.devices or (HOST,):
            if device != HOST and self._may_offload_less:
                room[device] = int(used[device] * _RETRY_FRACTION)
            else:
                paged = self.pageable(failed) if device == HOST else 0
                room[device] = (used[device] + weights[device]) // 2 - paged
        return await replace(self, room=room).best()

    async def lengthened(self, candidate: PlacementOption, longest: int) -> PlacementOption:
        """The candidate with the longest context, up to `longest`, that moves no weights."""
        start = candidate.options.context
        if start >= longest:
            return candidate

        async def attempt(context: int) -> PlacementOption:
            if context <= start:
                return candidate
            size = self.sizing.with_context(candidate.options, min(context, longest))
            return await self.resized(candidate, size)

        contexts = range(start - start % _CONTEXT_STEP, longest + _CONTEXT_STEP, _CONTEXT_STEP)
        return await largest(contexts, attempt, self.slack) or candidate

    async def resized(self, candidate: PlacementOption, size: LoadOptions) -> PlacementOption:
        """The same layers on the same devices, with other sizes. It may not fit."""
        if candidate.group is None:
            return PlacementOption(size, await self.measure(size))
        layers = candidate.options.gpu_layers
        return await self._spread(size, candidate.group, self._layers if layers < 0 else layers)

    def demand(self, candidate: PlacementOption) -> Counter[str]:
        """The room that it takes on each device."""
        return bytes_by_device(candidate.memory) + Counter({HOST: self.borrowed(candidate)})

    def slack(self, candidate: PlacementOption) -> Slack:
        """The room that it leaves on each device, which is negative where it does not fit."""
        used = self.demand(candidate)
        used[HOST] -= self.pageable(candidate)
        return {device: self.room.get(device, 0) - size for device, size in used.items()}

    def pageable(self, candidate: PlacementOption) -> int:
        """The weights on the host that need no room, since they can be read again from disk."""
        if not candidate.options.page_weights:
            return 0
        weights = bytes_by_device(use for use in candidate.memory if use.kind == "weights")
        # A projector's and an adapter's weights do not count, as they are copied from their files.
        return min(weights[HOST], sum(self.sizing.traits.layer_bytes))

    def borrowed(self, candidate: PlacementOption) -> int:
        """The host memory that integrated GPUs take."""
        used = bytes_by_device(candidate.memory)
        return sum(max(used[gpu] - own, 0) for gpu, own in self.carve_outs.items())

    @cached_property
    def groups(self) -> list[GpuGroup]:
        return groups(self.gpus, self.sizing.model, self.room)

    @property
    def wanted_layers(self) -> int:
        chosen = self.sizing.model.gpu_layers
        return self._layers if chosen is None or chosen < 0 else min(chosen, self._layers)

    @property
    def _layers(self) -> int:
        return self.sizing.traits.layers

    @property
    def _may_offload_less(self) -> bool:
        return self.sizing.model.gpu_layers is None and not self.sizing.model.require_gpu

    @property
    def _may_use_cpu(self) -> bool:
        return self._may_move_layers or not self.gpus

    @property
    def _may_move_layers(self) -> bool:
        """A cache of experts that is too large must fail, and not push the layers off the GPU."""
        return self._may_offload_less and not self.sizing.fixed_expert_cache

    @property
    def _may_move_experts(self) -> bool:
        unset = self.sizing.model.cpu_moe_layers is None
        return unset and self.sizing.traits.has_experts and self._may_offload_less

    @property
    def _may_move_projector(self) -> bool:
        model = self.sizing.model
        is_free = model.offload_projector is None and not model.require_gpu
        return is_free and self.sizing.traits.has_projector

    def _attempts(self) -> Iterator[tuple[_Place, LoadOptions]]:
        """Each way to place the model, with the sizes to try it at, in order of preference.

        The cache shrinks to a useful size, and then the projector leaves the GPU, before any layer
        does. Smaller caches are tried only when nothing else fits, even on the CPU.
        """
        if self.sizing.model.require_gpu and self.wanted_layers < self._layers:
            raise ModelLoadError("`require_gpu` contradicts `gpu_layers`. Remove one.")
        on_gpu = _tiers(self.sizing.sizes_to_try(gpu=True) if self.groups else [])
        on_cpu = _tiers(self.sizing.sizes_to_try(gpu=False) if self._may_use_cpu else [])
        for gpu_sizes, cpu_sizes in zip(on_gpu, on_cpu, strict=True):
            if self._may_move_projector:
                gpu_sizes += [structs.replace(size, offload_projector=False) for size in gpu_sizes]
            for size in gpu_sizes:
                yield self._whole, size
                # Few experts work on each token, so moving them costs less than a short context.
                if self._may_move_experts:
                    yield self._without_experts, size
            if self._may_move_layers:
                yield from ((self._partial, size) for size in gpu_sizes[-1:])
            yield from ((self._on_cpu, size) for size in cpu_sizes)

    async def _whole(self, size: LoadOptions) -> PlacementOption | None:
        """Place every wanted layer on the fewest GPUs."""
        weights = sum(offloaded_bytes(self.sizing.traits, size, self.wanted_layers))
        batches = self.sizing.for_host_experts(size) if size.cpu_moe_layers else [size]
        for batch in batches:
            for group in self.groups:
                if weights < sum(self.room[gpu] for gpu in group.gpus):
                    candidate = await self._spread(batch, group, self.wanted_layers)
                    if fits(self.slack(candidate)):
                        return candidate
        return None

    async def _without_experts(self, size: LoadOptions) -> PlacementOption | None:
        """Every layer on the GPUs, and as few of the experts' matrices as possible on the CPU."""

        async def attempt(batch: LoadOptions, matrices: int) -> PlacementOption:
            layers = ceil(matrices / EXPERT_MATRICES)
            kept = layers * EXPERT_MATRICES - matrices
            size = structs.replace(batch, cpu_moe_layers=layers, kept_expert_matrices=kept)
            return await self._spread(size, self.groups[-1], self._layers)

        counts = range((self._layers - 1) * EXPERT_MATRICES, 0, -1)
        for batch in self.sizing.for_host_experts(size):
            if candidate := await self._fullest(counts, partial(attempt, batch)):
                return candidate
        return None

    async def _partial(self, size: LoadOptions) -> PlacementOption | None:
        """The most layers that the GPUs can take."""

        async def most_layers(size: LoadOptions) -> PlacementOption | None:
            counts = range(1, self.wanted_layers)
            return await self._fullest(counts, lambda n: self._spread(size, self.groups[-1], n))

        # A card too small for every layer's attention leaves all experts to the host, if they fit.
        bare = structs.replace(size, cpu_moe_layers=-1)
        return (await most_layers(bare) if self._may_move_experts else None) or (
            await most_layers(size)
        )

    async def _on_cpu(self, size: LoadOptions) -> PlacementOption | None:
        candidate = PlacementOption(size, await self.measure(size))
        return candidate if fits(self.slack(candidate)) else None

    async def _fullest(
        self, sizes: range, attempt: Callable[[int], Awaitable[PlacementOption]]
    ) -> PlacementOption | None:
        """The attempt that fills the GPUs best, if the host has room for the rest."""

        def on_gpus(candidate: PlacementOption) -> Slack:
            return {name: left for name, left in self.slack(candidate).items() if name != HOST}

        candidate = await largest(sizes, attempt, on_gpus)
        return candidate if candidate and fits(self.slack(candidate)) else None

    async def _spread(self, size: LoadOptions, group: GpuGroup, layers: int) -> PlacementOption:
        """Split the last `layers` layers among these GPUs. The result may not fit."""
        rooms = [self.room[gpu] for gpu in group.gpus]
        size = structs.replace(size, split_mode=self.sizing.model.split_mode or size.split_mode)
        weights = offloaded_bytes(self.sizing.traits, size, max(layers, 1))
        counts = split_layers(weights, rooms)
        for _ in range(_REBALANCES):
            gpu_layers = -1 if layers == self._layers else layers
            options = group.options(size, gpu_layers, group.shares or counts)
            if not host_expert_bytes(self.sizing.traits, options):
                options = structs.replace(options, moe_cache_size=0)
            memory = await self.measure(options)
            used = bytes_by_device(memory)
            slack = [room - used[gpu] for gpu, room in zip(group.gpus, rooms, strict=True)]
            if min(slack) >= 0 or group.shares or sum(slack) < 0:
                break
            # Caches differ by layer, and buffers and a projector take room whatever a GPU's share.
            fullest, emptiest = slack.index(min(slack)), slack.index(max(slack))
            edge = sum(counts[:fullest]) + (counts[fullest] - 1 if emptiest > fullest else 0)
            cache = sum(use.bytes for use in memory if use.kind == "kv_cache")
            layer = max(weights[edge] + cache / self._layers, 1)
            moved = min(ceil(-slack[fullest] / layer), max(counts[fullest] - 1, 1))
            counts[fullest] -= moved
            counts[emptiest] += moved
        return PlacementOption(options, memory, group)

    async def _failure(self) -> DoesNotFitError:
        smallest = self.sizing.sizes_to_try(gpu=False)[-1]
        need = sum(use.bytes for use in await self.measure(smallest))
        left = ", ".join(f"{format_size(self.room[d])} on {d}" for d in (*self.gpus, HOST))
        fixes = ["Unload other models", "raise pool.memory_budget", "use a smaller quantisation"]
        fixes += [f"unset `{name}`" for name in _DEMANDS if getattr(self.sizing.model, name)]
        model = self.sizing.model
        if self.sizing.traits.image_max_tokens:
            fixes.append("lower `image_max_tokens`")
        if self._may_use_cpu and model.mmap and not (model.mlock or model.page_weights):
            fixes.append("set `page_weights` to run it slowly from disk")
        return DoesNotFitError(
            f"The model does not fit: it needs about {format_size(need)} with a cache of "
            f"{smallest.cache_tokens} tokens, and may take {left}. "
            f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
        )


def _tiers(sizes: list[LoadOptions]) -> tuple[list[LoadOptions], list[LoadOptions]]:
    """The sizes that are useful, and those of last resort."""
    default, smaller = sizes[:1], sizes[1:]
    useful = [size for size in smaller if size.cache_tokens >= _USEFUL_CACHE]
    return default + useful, smaller[len(useful) :]
