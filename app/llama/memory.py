"""What llama.cpp has allocated, or with `no_alloc` would allocate, on each device."""

import ctypes
from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path

import llama_cpp

from app.core.devices import HOST, bytes_by_device, merge_memory
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryKind, MemoryUse
from app.llama import handles, library, log, private, shortlister

_KINDS: tuple[MemoryKind, ...] = ("weights", "kv_cache", "compute")
_FLOAT_BYTES = ctypes.sizeof(ctypes.c_float)


def breakdown(context: llama_cpp.llama_context_p, options: LoadOptions) -> tuple[MemoryUse, ...]:
    """The context's buffers and its model's. `options` are those that it was loaded with."""
    try:
        uses = [
            MemoryUse(owner, kind, size)
            for buffer_type, sizes in private.buffer_sizes(context).items()
            for owner in _owners(buffer_type, options.devices)
            for kind, size in zip(_KINDS, (sizes.model, sizes.context, sizes.compute), strict=True)
        ]
    except private.UnavailableError as error:
        if handles.has_recurrent_state(llama_cpp.llama_get_model(context)):
            raise ModelLoadError(f"A model's recurrent state cannot be sized. {error}") from None
        log.warn_once(f"Memory use is only estimated, so plans will be cautious. {error}")
        uses = _estimate(context, options)
    return merge_memory([*uses, MemoryUse(HOST, "compute", _logits_bytes(context, options))])


def has_repacked_weights(context: llama_cpp.llama_context_p) -> bool:
    """Whether the CPU is known to hold weights in a layout of its own, and so a second copy."""
    try:
        return any(
            sizes.model and not private.buffer_type_is_host(kind) and _owners(kind, ()) == [HOST]
            for kind, sizes in private.buffer_sizes(context).items()
        )
    except private.UnavailableError:
        return False


def without_weights(uses: Iterable[MemoryUse]) -> tuple[MemoryUse, ...]:
    """What a further context adds to a model that is counted already."""
    return tuple(use for use in uses if use.kind != "weights")


def adapter_memory(paths: Iterable[str], model: Iterable[MemoryUse]) -> tuple[MemoryUse, ...]:
    """An adapter's tensors go wherever the weights that they change are."""
    size = sum(Path(path).stat().st_size for path in paths)
    weights = bytes_by_device(use for use in model if use.kind == "weights")
    return merge_memory(
        MemoryUse(device, "weights", size * part // weights.total())
        for device, part in weights.items()
    )


def _estimate(context: llama_cpp.llama_context_p, options: LoadOptions) -> list[MemoryUse]:
    """From public calls alone. It errs high: every layer has a full, unquantised cache."""
    model = llama_cpp.llama_get_model(context)
    assert model
    width, cells = llama_cpp.llama_model_n_embd(model), llama_cpp.llama_n_ctx(context)
    heads = max(llama_cpp.llama_model_n_head(model), 1)
    key = handles.metadata(model, f"{handles.architecture(model)}.attention.key_length")
    row = int(key or width // heads) * (llama_cpp.llama_model_n_head_kv(model) or heads)
    row *= sum(4 if kind == "f32" else 2 for kind in (options.cache_type_k, options.cache_type_v))
    layers = handles.block_count(model) + 1
    cache = row * cells * (layers - 1) if llama_cpp.llama_get_memory(context) else 0
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    # Two masks, and without flash attention each head's scores.
    scores = cells * (2 + heads * (options.flash_attention is False))
    compute = llama_cpp.llama_n_ubatch(context) * (vocabulary + scores + 32 * width) * _FLOAT_BYTES
    offloaded = min(options.gpu_layers, layers) if options.gpu_layers >= 0 else layers
    split = dict(zip(options.devices, options.tensor_split or repeat(1), strict=False))
    shares = {gpu: offloaded / layers * part / sum(split.values()) for gpu, part in split.items()}
    shares[HOST] = 1 - sum(shares.values())
    weights = llama_cpp.llama_model_size(model)
    return [
        MemoryUse(device, kind, round(size))
        for device, share in shares.items()
        for kind, size in zip(_KINDS, (weights * share, cache * share, compute), strict=True)
    ]


def _logits_bytes(context: llama_cpp.llama_context_p, options: LoadOptions) -> int:
    """llama.cpp allocates a row for each sequence, and leaves it out of its own figures."""
    if llama_cpp.llama_pooling_type(context) != llama_cpp.LLAMA_POOLING_TYPE_NONE:
        return 0
    model = llama_cpp.llama_get_model(context)
    vocabulary = llama_cpp.llama_model_get_vocab(model) if model else None
    row = llama_cpp.llama_vocab_n_tokens(vocabulary) if vocabulary else 0
    rows = llama_cpp.llama_n_seq_max(context)
    if model and shortlister.is_attached(model, options):
        # Any sampler adds rows for its logits, probabilities and ids, whether it uses them or not.
        rows = 4 * max(rows, options.max_outputs)
    return int(rows * row) * _FLOAT_BYTES


def _owners(buffer_type: int, devices: Sequence[str]) -> Sequence[str]:
    # A GPU's pinned staging buffers are host memory too.
    device = private.buffer_type_device(buffer_type)
    if not device or private.buffer_type_is_host(buffer_type):
        return [HOST]
    # A tensor split has one device that stands for all, and reports the largest of their parts.
    is_split = private.device_type(device) == private.GGML_BACKEND_DEVICE_TYPE_META
    return devices if is_split else [library.device_name(device)]
