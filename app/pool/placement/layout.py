"""Chooses the GPUs that a model may use, and splits its layers among them."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.devices import HOST, Device, card_of, is_remote, merge_memory
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse
from app.core.probing import ModelTraits

# A layer's experts are three matrices of about one size: gate, up and down.
EXPERT_MATRICES = 3


@dataclass(frozen=True)
class GpuGroup:
    """GPUs to use together, in the order of the layers that they take."""

    gpus: tuple[str, ...]
    main: str
    # The operator's proportions. Otherwise layers are split by free room.
    shares: tuple[float, ...] | None = None

    def options(self, size: LoadOptions, layers: int, shares: Sequence[float]) -> LoadOptions:
        """Leaves out a GPU with no share, which would cost a context and hold nothing."""
        used = {gpu: float(share) for gpu, share in zip(self.gpus, shares, strict=True) if share}
        return replace(
            size,
            devices=tuple(used),
            gpu_layers=layers,
            main_gpu=list(used).index(self.main) if self.main in used else 0,
            tensor_split=tuple(used.values()) if len(used) > 1 else None,
        )

    def extends(self, other: "GpuGroup") -> bool:
        """Whether it adds GPUs, and none that would take the model across a network."""
        added = set(self.gpus) - set(other.gpus)
        crosses = any(map(is_remote, added)) and not any(map(is_remote, other.gpus))
        return set(self.gpus) > set(other.gpus) and not crosses


def usable_gpus(devices: Sequence[Device], model: ModelSettings) -> list[str]:
    """The GPUs that the model may use. `main_gpu` and `tensor_split` refer to this list."""
    gpus = [device for device in devices if device.is_gpu]
    if model.devices is not None:
        names = [gpu.name for gpu in gpus]
        if unknown := [name for name in model.devices if name not in (*names, HOST)]:
            raise ModelLoadError(
                f"`devices` names {unknown[0]}, but the devices are {', '.join([HOST, *names])}. "
                "See `corral devices`."
            )
        named = [name for name in dict.fromkeys(model.devices) if name != HOST]
        # With no layers, a local GPU still helps with prefill. A remote one would do nothing.
        return [name for name in named if model.gpu_layers != 0 or not is_remote(name)]
    if model.gpu_layers == 0:
        return []
    # Like llama.cpp, skip an integrated GPU beside a discrete one, and list each card once.
    if any(gpu.type == "gpu" and not is_remote(gpu.name) for gpu in gpus):
        gpus = [gpu for gpu in gpus if gpu.type == "gpu"]
    cards: dict[str, str] = {}
    for gpu in gpus:
        cards.setdefault(gpu.pci_id or gpu.name, gpu.name)
    return list(cards.values())


def groups(gpus: Sequence[str], model: ModelSettings, room: Mapping[str, int]) -> list[GpuGroup]:
    """The sets of GPUs to try: few before many, local before remote, and the emptiest first."""
    _check(gpus, model)
    _check_cache_types(gpus, model)
    if not gpus:
        return []
    main = None if model.main_gpu is None else gpus[model.main_gpu]
    if model.tensor_split:
        return [GpuGroup(tuple(gpus), main or gpus[0], model.tensor_split)]
    if model.split_mode in ("row", "tensor"):
        return [GpuGroup(tuple(gpus), main or gpus[0], (1,) * len(gpus))]
    ranked = sorted(gpus, key=lambda gpu: (gpu != main, is_remote(gpu), -room[gpu]))
    ranked = [gpu for gpu in ranked if room[gpu] > 0 or gpu == main]
    if model.split_mode == "none":
        ranked = ranked[:1]
    # Remote devices take the first layers, so that the logits never cross the network.
    order = sorted(gpus, key=lambda gpu: not is_remote(gpu))
    return [
        GpuGroup(tuple(gpu for gpu in order if gpu in ranked[:count]), ranked[0])
        for count in range(1, len(ranked) + 1)
    ]


def offloaded_bytes(traits: ModelTraits, options: LoadOptions, layers: int) -> list[int]:
    """The weights that each of the last `layers` layers puts on a GPU."""
    moved = traits.layers if options.cpu_moe_layers < 0 else options.cpu_moe_layers
    sizes = list(traits.layer_bytes)
    for layer, experts in enumerate(traits.expert_bytes[:moved]):
        kept = options.kept_expert_matrices if layer == moved - 1 else 0
        sizes[layer] -= experts - experts * kept // EXPERT_MATRICES
    return sizes[traits.layers - layers :]


def host_expert_bytes(traits: ModelTraits, options: LoadOptions) -> int:
    """The experts that a GPU can cache: those of its layers that keep all theirs on the host."""
    if not options.devices:
        return 0
    first = 0 if options.gpu_layers < 0 else traits.layers - options.gpu_layers
    whole = options.cpu_moe_layers - bool(options.kept_expert_matrices)
    return sum(traits.expert_bytes[first : traits.layers if whole < 0 else whole])


def split_layers(sizes: Sequence[int], shares: Sequence[float]) -> list[int]:
    """How many of these layers each share takes, so that their sizes are in proportion to it."""
    ends = list(accumulate(sizes))
    middles = [end - size / 2 for end, size in zip(ends, sizes, strict=True)]
    scale = sum(sizes) / (sum(shares) or 1)
    bounds = [bisect(middles, share * scale) if share else 0 for share in accumulate(shares[:-1])]
    return [end - start for start, end in pairwise([0, *bounds, len(sizes)])]


def estimate_from_cpu(
    on_host: Sequence[MemoryUse], options: LoadOptions, traits: ModelTraits
) -> tuple[MemoryUse, ...]:
    """Estimate the memory on GPUs that cannot be probed from what the sizes take on the CPU."""
    sizes = {use.kind: use.bytes for use in on_host}
    offloaded = traits.layers if options.gpu_layers < 0 else options.gpu_layers
    counts = split_layers([1] * offloaded, options.tensor_split or [1])
    bounds = accumulate(counts, initial=traits.layers - offloaded)
    layer_bytes = offloaded_bytes(traits, options, traits.layers)
    cached = min(options.moe_cache_size, host_expert_bytes(traits, options))
    uses = list(on_host)
    for device, (start, end) in zip(options.devices, pairwise(bounds), strict=True):
        weights = sum(layer_bytes[start:end])
        blocks = min(end, traits.layers - 1) - start if options.offload_kv else 0
        cache = sizes.get("kv_cache", 0) * max(blocks, 0) // (traits.layers - 1)
        # The input embeddings stay on the host, and an output that shares them takes a copy.
        tied = end == traits.layers > start and not traits.layer_bytes[-1]
        copy = sizes["weights"] - sum(traits.layer_bytes) if tied else 0
        uses += [
            MemoryUse(device, "weights", weights + copy),
            MemoryUse(HOST, "weights", -weights),
            MemoryUse(device, "weights", cached * (end - start) // max(offloaded, 1)),
            MemoryUse(device, "kv_cache", cache),
            MemoryUse(HOST, "kv_cache", -cache),
            MemoryUse(device, "compute", sizes["compute"]),
        ]
    return merge_memory(uses)


def _check(gpus: Sequence[str], model: ModelSettings) -> None:
    usable = f"the GPUs that this model can use are: {', '.join(gpus) or 'none'}"
    if model.require_gpu and not gpus:
        raise ModelLoadError(f"`require_gpu` is set, but {usable}. See `corral devices`.")
    if model.main_gpu is not None and model.main_gpu >= len(gpus):
        raise ModelLoadError(f"`main_gpu` is {model.main_gpu} and counts from 0, but {usable}.")
    if shares := model.tensor_split:
        if len(shares) != len(gpus):
            raise ModelLoadError(f"`tensor_split` has {len(shares)} shares, but {usable}.")
        if min(shares) < 0 or not any(shares):
            raise ModelLoadError("`tensor_split` needs a positive share, and no negative one.")
        if model.split_mode == "none":
            raise ModelLoadError('`tensor_split` contradicts `split_mode = "none"`. Remove one.')


def _check_cache_types(gpus: Sequence[str], model: ModelSettings) -> None:
    """CUDA and ROCm have no flash attention for iq4_nl, and llama.cpp would not say so."""
    cards = [gpu for gpu in gpus if card_of(gpu)]
    # Unless it is forced on, as a quantised V cache does, llama.cpp does without it.
    is_forced = model.flash_attention or model.cache_type_v not in ("f32", "f16", "bf16")
    if cards and is_forced and model.offload_kv and model.gpu_layers != 0:
        for name in ("cache_type_k", "cache_type_v"):
            if getattr(model, name) == "iq4_nl":
                raise ModelLoadError(
                    f'`{name}` is "iq4_nl", for which {cards[0]} has no attention kernel, so '
                    'attention would run on the CPU. Use "q4_0", which is the same size, or "q8_0".'
                )
