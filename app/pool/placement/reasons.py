"""Explains a placement: why each choice was made, and what the model lost for lack of memory."""

from collections.abc import Sequence

from app.core.devices import HOST, format_size
from app.pool.placement.fit import Fit, PlacementOption


def shortfalls(fit: Fit, candidate: PlacementOption) -> list[str]:
    """What the model lost for lack of memory. Each warning says how to change the trade-off."""
    options, sizing = candidate.options, fit.sizing
    lost = []
    if _lost_layers(fit, candidate):
        lost.append(
            f"Only {options.gpu_layers} of {sizing.traits.layers} layers fit on the GPU, and the "
            "rest run far slower on the CPU. Free some memory, or try a smaller quantisation."
        )
    elif _lost_experts(fit, candidate) and options.moe_cache_size:
        lost.append(
            "The experts do not all fit on the GPU, which caches some of them. Try a smaller "
            f"quantisation, or accept this by setting `cpu_moe_layers = {options.cpu_moe_layers}`."
        )
    elif _lost_experts(fit, candidate):
        lost.append(
            f"The experts of {options.cpu_moe_layers} layers do not fit on the GPU, and run on the "
            "CPU. Try a smaller quantisation, or accept this by setting "
            f"`cpu_moe_layers = {options.cpu_moe_layers}`."
        )
    if options.devices and not options.offload_projector and sizing.model.offload_projector is None:
        smaller = ", lower `image_max_tokens`" if sizing.traits.image_max_tokens else ""
        lost.append(
            "The projector does not fit on the GPU, and reads images far slower on the CPU. Free "
            f"some memory{smaller}, or set `offload_projector = true`, which moves layers instead."
        )
    default = sizing.default(gpu=bool(options.devices))
    cuts = [
        f"`{name}` is {getattr(options, name)} instead of {getattr(default, name)}"
        for name in ("context", "cache_tokens", "max_sequences")
        if getattr(options, name) < getattr(default, name)
    ]
    if cuts:
        lost.append(f"To fit in memory, {' and '.join(cuts)}.{_ways_to_context(fit, candidate)}")
    if (paged := fit.demand(candidate)[HOST] - fit.room[HOST]) > 0:
        lost.append(
            f"{format_size(paged)} of the weights do not fit in memory, and are read from "
            "disk as they are needed (`page_weights`). Expect it to be very slow."
        )
    return lost


def reasons(
    fit: Fit, candidate: PlacementOption, beside: Sequence[str], held_back: str | None
) -> dict[str, str]:
    """A sentence for each choice. `held_back` says why the model was not let into spare room."""
    return {
        "layers": _layers(fit, candidate),
        "context": _context(fit, candidate, beside, held_back),
        "cache": _cache(fit, candidate),
        "sequences": _sequences(fit),
        "batch": _batch(fit, candidate),
    }


def _lost_layers(fit: Fit, candidate: PlacementOption) -> bool:
    return bool(fit.gpus) and candidate.options.gpu_layers not in (-1, fit.wanted_layers)


def _lost_experts(fit: Fit, candidate: PlacementOption) -> bool:
    return bool(candidate.options.cpu_moe_layers) and not fit.sizing.model.cpu_moe_layers


def _ways_to_context(fit: Fit, candidate: PlacementOption) -> str:
    options = candidate.options
    ways = []
    if options.task == "generate" and options.cache_type_k == options.cache_type_v == "f16":
        ways.append('set `cache_type_k` and `cache_type_v` to "q8_0", which halves the cache')
    if options.devices and not (fit.sizing.model.context or fit.sizing.model.require_gpu):
        ways.append("set `context`, which moves layers to the CPU")
    return f" For more, {', or '.join(ways)}." if ways else ""


def _layers(fit: Fit, candidate: PlacementOption) -> str:
    options, model = candidate.options, fit.sizing.model
    gpus = " and ".join(options.devices)
    if model.gpu_layers is not None and fit.gpus:
        return "`gpu_layers` is set."
    if not fit.gpus:
        chosen = model.devices is not None or model.gpu_layers == 0
        return "The settings keep it on the CPU." if chosen else "llama.cpp found no GPU."
    if not options.devices:
        return "No GPU has room for a layer."
    if _lost_layers(fit, candidate):
        return f"No more fit on {gpus} beside a cache of {options.cache_tokens} tokens."
    if _lost_experts(fit, candidate):
        return (
            f"The weights do not fit on {gpus} beside the cache. Experts go to the CPU first, "
            "because each token uses few of them, so all attention and the cache stay."
        )
    if options.cpu_moe_layers:
        return f"`cpu_moe_layers` is set, and the rest fits on {gpus}."
    return f"Every layer fits on {gpus}."


def _context(
    fit: Fit, candidate: PlacementOption, beside: Sequence[str], held_back: str | None
) -> str:
    sizing, context = fit.sizing, candidate.options.context
    if sizing.model.context:
        return "`context` is set."
    if context == sizing.traits.trained_context:
        return "It is all that the model was trained on."
    if context >= sizing.longest_context:
        return "It is the longest that the cache or the batch allows."
    if shortfalls(fit, candidate):
        return "A longer one would put more of the weights on the CPU, or would not fit."
    if held_back:
        return held_back
    where = "" if candidate.is_offloaded else " in half of the host's spare memory"
    sharing = f", with a fair share of the room kept for {', '.join(beside)}" if beside else ""
    return f"It is the longest that fits{where}{sharing}."


def _cache(fit: Fit, candidate: PlacementOption) -> str:
    options = candidate.options
    if fit.sizing.model.cache_tokens:
        reason = "`cache_tokens` is set."
    elif options.task != "generate":
        return "It holds one batch, or one input of the full context."
    elif options.cache_tokens > options.context:
        reason = "There is room for more than one full context."
    else:
        reason = "Requests share the cells of one full context."
    if fit.sizing.has_short_windows:
        reason += " Sliding-window layers keep only their window."
    return reason


def _sequences(fit: Fit) -> str:
    if fit.sizing.model.max_sequences:
        return "`max_sequences` is set."
    if size := fit.sizing.sequence_bytes:
        return f"Each takes {format_size(size)} in advance, and the context comes first."
    return "They take no memory of their own."


def _batch(fit: Fit, candidate: PlacementOption) -> str:
    options, model = candidate.options, fit.sizing.model
    if "micro_batch_size" in fit.tuned:
        return "`micro_batch_size` is tuned."
    if model.micro_batch_size or model.batch_size:
        return "`batch_size` or `micro_batch_size` is set."
    if options.task != "generate" and options.batch_size >= options.context:
        return "An input is pooled within one batch."
    if options.micro_batch_size == fit.sizing.image_batch:
        return "An image must fit one micro-batch."
    if (
        options.cpu_moe_layers
        and options.devices
        and options.micro_batch_size == options.batch_size
    ):
        return "Each prefill pass copies experts to the GPU, so the passes are long."
    return f"It is the default for {'a GPU' if options.devices else 'the CPU'}."
