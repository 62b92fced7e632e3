"""The placement policy. It is pure: memory figures come from the `Measure` that it is given."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil

from msgspec import structs

from app.core.devices import HOST, bytes_by_device, format_size
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse
from app.pool.layout import Group, deal, groups
from app.pool.sizing import Sizing

Measure = Callable[[LoadOptions], Awaitable[tuple[MemoryUse, ...]]]

# The cache shrinks this far to keep a model on the GPU. Any further is the last resort.
_USEFUL_CACHE = 8192
_REBALANCES = 4
_RETRY_FRACTION = 0.8
_DEMANDS = ("require_gpu", "gpu_layers", "context", "cache_tokens")


class DoesNotFitError(ModelLoadError):
    """No placement that the settings allow fits the memory that is left."""


@dataclass(frozen=True)
class Candidate:
    options: LoadOptions
    memory: tuple[MemoryUse, ...]


@dataclass(frozen=True)
class Fit:
    """One model's search for a place. `room` is what it may take on each device."""

    sizing: Sizing
    gpus: Sequence[str]
    room: Mapping[str, int]
    measure: Measure
    # For each integrated GPU, the free memory that is its own. Any more comes out of the host's.
    carve_outs: Mapping[str, int] = field(default_factory=dict)

    async def best(self, *, grow: bool) -> Candidate:
        for place, size in self._attempts():
            if candidate := await place(size):
                return await self._grown(candidate) if grow else candidate
        raise await self._failure()

    async def smaller_than(self, failed: Candidate) -> Candidate:
        """For the retry after an allocation that should have fitted did not."""
        used = bytes_by_device(failed.memory)
        weights = bytes_by_device(use for use in failed.memory if use.kind == "weights")
        room = dict(self.room)
        for device in failed.options.devices or (HOST,):
            if device != HOST and self._may_offload_less:
                room[device] = int(used[device] * _RETRY_FRACTION)
            else:
                paged = self._pageable(failed) if device == HOST else 0
                room[device] = (used[device] + weights[device]) // 2 - paged
        return await replace(self, room=room).best(grow=False)

    def borrowed(self, candidate: Candidate) -> int:
        """The host memory that integrated GPUs take."""
        used = bytes_by_device(candidate.memory)
        return sum(max(used[gpu] - own, 0) for gpu, own in self.carve_outs.items())

    def shortfalls(self, candidate: Candidate) -> list[str]:
        """What the model lost for lack of memory."""
        options = candidate.options
        traits, on_gpu = self.sizing.traits, bool(options.devices)
        lost = []
        if self.gpus and options.gpu_layers not in (-1, self._wanted_layers):
            experts = " or `cpu_moe_layers`" if traits.has_experts else ""
            lost.append(
                f"Only {options.gpu_layers} of {traits.layers} layers fit on the GPU, and the "
                "rest run far slower on the CPU. Free some memory, or try a smaller "
                f"quantisation{experts}."
            )
        default = self.sizing.ladder(gpu=on_gpu)[0]
        cuts = [
            f"`{name}` is {getattr(options, name)} instead of {getattr(default, name)}"
            for name in ("context", "cache_tokens", "max_sequences")
            if getattr(options, name) < getattr(default, name)
        ]
        if cuts:
            lost.append(f"To fit in memory, {' and '.join(cuts)}.")
        if (paged := self._demand(candidate)[HOST] - self.room[HOST]) > 0:
            lost.append(
                f"{format_size(paged)} of the weights do not fit in memory, and are read from "
                "disk as they are needed (`page_weights`). Expect it to be very slow."
            )
        return lost

    @cached_property
    def _groups(self) -> list[Group]:
        return groups(self.gpus, self.sizing.model, self.room)

    @property
    def _wanted_layers(self) -> int:
        chosen, layers = self.sizing.model.gpu_layers, self.sizing.traits.layers
        return layers if chosen is None or chosen < 0 else min(chosen, layers)

    @property
    def _may_offload_less(self) -> bool:
        return self.sizing.model.gpu_layers is None and not self.sizing.model.require_gpu

    @property
    def _may_use_cpu(self) -> bool:
        return self._may_offload_less or not self.gpus

    def _attempts(
        self,
    ) -> Iterator[tuple[Callable[[LoadOptions], Awaitable[Candidate | None]], LoadOptions]]:
        model = self.sizing.model
        if model.require_gpu and self._wanted_layers < self.sizing.traits.layers:
            raise ModelLoadError("`require_gpu` contradicts `gpu_layers`. Remove one.")
        on_gpu = _tiers(self.sizing.ladder(gpu=True) if self._groups else [])
        on_cpu = _tiers(self.sizing.ladder(gpu=False) if self._may_use_cpu else [])
        for gpu_sizes, cpu_sizes in zip(on_gpu, on_cpu, strict=True):
            yield from ((self._whole, size) for size in gpu_sizes)
            if self._may_offload_less:
                yield from ((self._partial, size) for size in gpu_sizes[-1:])
            yield from ((self._if_fitting, size) for size in cpu_sizes)

    async def _whole(self, size: LoadOptions) -> Candidate | None:
        for group in self._groups:
            candidate = await self._spread(size, group, self._wanted_layers)
            if candidate and self._fits(candidate):
                return candidate
        return None

    async def _partial(self, size: LoadOptions) -> Candidate | None:
        """Bisects for the most layers that the GPUs can take."""
        best, fitting, too_many = None, 0, self._wanted_layers
        while too_many - fitting > 1:
            layers = (fitting + too_many) // 2
            if candidate := await self._spread(size, self._groups[-1], layers):
                best, fitting = candidate, layers
            else:
                too_many = layers
        return best if best and self._fits(best) else None

    async def _spread(self, size: LoadOptions, group: Group, layers: int) -> Candidate | None:
        """The last `layers` layers on these GPUs, if they can take them."""
        traits, model = self.sizing.traits, self.sizing.model
        rooms = [self.room[gpu] for gpu in group.gpus]
        weights = 0 if size.cpu_moe_layers else sum(traits.layer_bytes[traits.layers - layers :])
        if weights >= sum(rooms):
            return None
        size = structs.replace(size, split_mode=model.split_mode or size.split_mode)
        counts = deal(max(layers, 1), rooms)
        for _ in range(_REBALANCES):
            gpu_layers = -1 if layers == traits.layers else layers
            options = group.options(size, gpu_layers, group.shares or counts)
            memory = await self.measure(options)
            used = bytes_by_device(memory)
            slack = [room - used[gpu] for gpu, room in zip(group.gpus, rooms, strict=True)]
            if min(slack) >= 0:
                return Candidate(options, memory)
            if group.shares or sum(slack) < 0:
                break
            # Layers differ in size, and buffers and a projector take room whatever a GPU's share.
            fullest, emptiest = slack.index(min(slack)), slack.index(max(slack))
            cache = sum(use.bytes for use in memory if use.kind == "kv_cache")
            average = (sum(traits.layer_bytes) + cache) / traits.layers
            layer = min(average, used[group.gpus[fullest]] / counts[fullest])
            moved = min(ceil(-slack[fullest] / layer), max(counts[fullest] - 1, 1))
            counts[fullest] -= moved
            counts[emptiest] += moved
        return None

    async def _if_fitting(self, options: LoadOptions) -> Candidate | None:
        candidate = Candidate(options, await self.measure(options))
        return candidate if self._fits(candidate) else None

    def _fits(self, candidate: Candidate) -> bool:
        used = self._demand(candidate)
        used[HOST] -= self._pageable(candidate)
        return all(size <= self.room.get(device, 0) for device, size in used.items())

    def _demand(self, candidate: Candidate) -> Counter[str]:
        return bytes_by_device(candidate.memory) + Counter({HOST: self.borrowed(candidate)})

    def _pageable(self, candidate: Candidate) -> int:
        if not candidate.options.page_weights:
            return 0
        weights = bytes_by_device(use for use in candidate.memory if use.kind == "weights")
        # Not a projector's or an adapter's, which are copied out of their files.
        return min(weights[HOST], sum(self.sizing.traits.layer_bytes))

    async def _grown(self, candidate: Candidate) -> Candidate:
        """A larger cache may take half of the spare room: the rest is for other models."""
        options = candidate.options
        if options.gpu_layers != -1 or not options.offload_kv or self.shortfalls(candidate):
            return candidate
        used = self._demand(candidate)
        modest = replace(self, room={d: (room + used[d]) // 2 for d, room in self.room.items()})
        for larger in self.sizing.enlarged(options):
            if grown := await modest._if_fitting(larger):
                return grown
        return candidate

    async def _failure(self) -> DoesNotFitError:
        smallest = self.sizing.ladder(gpu=False)[-1]
        need = sum(use.bytes for use in await self.measure(smallest))
        left = ", ".join(f"{format_size(self.room[d])} on {d}" for d in (*self.gpus, HOST))
        fixes = ["Unload other models", "raise pool.memory_budget", "use a smaller quantisation"]
        fixes += [f"unset `{name}`" for name in _DEMANDS if getattr(self.sizing.model, name)]
        model = self.sizing.model
        if self._may_use_cpu and model.mmap and not (model.mlock or model.page_weights):
            fixes.append("set `page_weights` to run it slowly from disk")
        return DoesNotFitError(
            f"The model does not fit: it needs about {format_size(need)} with a cache of "
            f"{smallest.cache_tokens} tokens, and may take {left}. "
            f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
        )


def _tiers(ladder: list[LoadOptions]) -> tuple[list[LoadOptions], list[LoadOptions]]:
    """The sizes that are useful, and those of last resort."""
    default, smaller = ladder[:1], ladder[1:]
    useful = [size for size in smaller if size.cache_tokens >= _USEFUL_CACHE]
    return default + useful, smaller[len(useful) :]
