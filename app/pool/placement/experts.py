"""What speeds up the experts that stay on the host: a cache of them on the GPU, and pinned memory.

Whether a cache pays depends on the link, the RAM and how the model routes, and it can lose. So it
is used only when it is set or measured, and `alternatives` lists what is worth measuring.
"""

from collections.abc import Mapping, Sequence
from math import ceil

from msgspec.structs import replace

from app.core.devices import HOST, card_of, format_size, is_remote
from app.pool.placement.fit import Fit, PlacementOption
from app.pool.placement.layout import host_expert_bytes
from app.pool.placement.search import largest

# A cache is sized in steps of this fraction of the largest layer's experts.
_STEPS_PER_LAYER = 8
# The shares that llama.cpp's own tuning script times.
_CPU_SHARES = (0.0, 0.5, 0.95)
_TIMED = {
    "moe_cache_size": "a cache",
    "moe_cache_cpu_share": "the CPU's share of misses",
    "pin_experts": "pinning",
}


async def fill_cache(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    """For `moe_cache_size = "max"`: the cache takes the GPUs' spare room, and their experts'."""
    model, traits = fit.sizing.model, fit.sizing.traits
    if model.moe_cache_size != "max" or not host_expert_bytes(traits, candidate.options):
        return candidate
    emptied = await _emptied(fit, candidate) if model.cpu_moe_layers is None else candidate
    size, layer = emptied.options, max(traits.expert_bytes)

    async def attempt(cache: int) -> PlacementOption:
        return await fit.resized(emptied, replace(size, moe_cache_size=cache))

    spare = sum(fit.slack(emptied).get(gpu, 0) for gpu in size.devices)
    most = min(spare, host_expert_bytes(traits, size))
    step = ceil(layer / _STEPS_PER_LAYER)
    # Less than one layer's experts would hit too seldom.
    sizes = range(most, max(layer, fit.sizing.least_expert_cache) - 1, -step)[::-1]
    return await largest(sizes, attempt, fit.slack) or candidate


async def _emptied(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    """The candidate with the experts of as many layers on the host as fit there."""

    async def attempt(layers: int) -> PlacementOption:
        size = replace(candidate.options, cpu_moe_layers=layers, kept_expert_matrices=0)
        return await fit.resized(candidate, size)

    moved = candidate.options.cpu_moe_layers
    counts = range(moved, fit.sizing.traits.layers) if moved > 0 else range(0)
    return await largest(counts, attempt, fit.slack) or candidate


def pin(fit: Fit, candidate: PlacementOption) -> PlacementOption:
    """Unmapped weights go into the GPU's pinned memory, from which it copies at the link's speed.

    They take as much room as mapped ones, but the kernel cannot reclaim it.
    """
    if _why_not_pinned(fit, candidate):
        return candidate
    return PlacementOption(
        replace(candidate.options, mmap=False), candidate.memory, candidate.group
    )


def _why_not_pinned(fit: Fit, candidate: PlacementOption) -> str | None:
    options, model = candidate.options, fit.sizing.model
    if not host_expert_bytes(fit.sizing.traits, options):
        return "no experts are copied to a GPU"
    if setting := _pinning_setting(fit):
        return setting if options.mmap else None
    # Only CUDA has been reported to gain. Vulkan may hand out memory that the CPU reads slowly.
    card = card_of(options.devices[0])
    if not card or card[0] != "CUDA" or fit.carve_outs or not model.offload_ops:
        return "only prefill on a CUDA card is known to gain from pinning"
    if 2 * fit.demand(candidate)[HOST] > fit.room[HOST]:
        return "pinning would lock up more than half of the free RAM"
    return None


def _pinning_setting(fit: Fit) -> str | None:
    """A clause about the setting that decides whether the weights are mapped, if there is one."""
    if "pin_experts" in fit.tuned:
        return "`pin_experts` is tuned"
    model = fit.sizing.model
    settings = {
        "pin_experts": model.pin_experts is not None,
        "mmap": "mmap" in model.model_fields_set,
        "page_weights": model.page_weights,
    }
    return next((f"`{name}` is set" for name, is_set in settings.items() if is_set), None)


def alternatives(fit: Fit, candidate: PlacementOption) -> tuple[Mapping[str, object], ...]:
    """Changes to the settings that may be faster, each to be tried on top of the best so far.

    None touches a key that is set. Pinning comes first, since the best CPU share depends on it.
    """
    options, model = candidate.options, fit.sizing.model
    if not host_expert_bytes(fit.sizing.traits, options):
        return ()
    changes: list[Mapping[str, object]] = []
    if not _pinning_setting(fit) and not all(map(is_remote, options.devices)):
        changes.append({"pin_experts": options.mmap})
    if model.moe_cache_size != 0 and options.split_mode != "tensor":
        size = {} if model.moe_cache_size else {"moe_cache_size": "max"}
        if model.moe_cache_cpu_share is None:
            shares = _CPU_SHARES if size else _CPU_SHARES[1:]
            changes += [{**size, "moe_cache_cpu_share": share} for share in shares]
    return tuple(changes)


def expert_reasons(
    fit: Fit, candidate: PlacementOption, layouts: Sequence[Mapping[str, object]]
) -> dict[str, str]:
    """A sentence each on the cache, on pinning, and on timing the `alternatives`."""
    options, model = candidate.options, fit.sizing.model
    if not (on_host := host_expert_bytes(fit.sizing.traits, options)):
        unused = "No GPU layer has all its experts on the host, so `moe_cache_size` is not used."
        return {"experts": unused} if model.moe_cache_size else {}
    if options.moe_cache_size:
        size = min(options.moe_cache_size, on_host)
        cache = (
            f"`moe_cache_size` keeps {format_size(size)} of the host's {format_size(on_host)} on "
            f"the GPU, and the CPU computes {options.moe_cache_cpu_share:.0%} of the misses."
        )
    elif model.moe_cache_size:
        cache = "There is no room for a cache of even one layer's experts."
    elif model.moe_cache_size == 0:
        cache = "`moe_cache_size` turns their cache off."
    else:
        cache = (
            f"The host's {format_size(on_host)} have no cache on the GPU, since one can double "
            "the speed or lower it."
        )
    if why := _why_not_pinned(fit, candidate):
        pinning = f"The host's experts stay mapped, because {why}."
    elif setting := _pinning_setting(fit):
        pinning = f"{setting}, so the host's experts are pinned if the GPU can do that."
    else:
        pinning = "The host's experts are pinned, so that prefill copies them to the GPU faster."
    reasons = {"experts": cache, "pinning": pinning}
    if names := [name for key, name in _TIMED.items() if any(key in each for each in layouts)]:
        reasons["tuning"] = (
            "With experts on the host, `corral tune` is likely to pay. It times: "
            f"{', '.join(names)}."
        )
    return reasons
