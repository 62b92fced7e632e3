"""Maps `LoadOptions` to llama.cpp's parameter structs. A new load option needs one line here."""

import ctypes
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp

from app.core.loading import LoadOptions
from app.llama import library, private

# A layer's expert matrices, in the order in which they are moved to the CPU.
# Some files hold `gate` and `up` as one.
_EXPERT_MATRICES = ("down", "gate|gate_up", "up")
_FLASH_ATTENTION = {
    None: llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
}


def model_params(options: LoadOptions) -> llama_cpp.llama_model_params:
    """Keep the result for as long as the model lives: it owns arrays that llama.cpp points to."""
    handles = [library.device_handle(name) for name in options.devices]
    devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
    shares = options.tensor_split or ()
    params: llama_cpp.llama_model_params = llama_cpp.llama_model_default_params()
    _assign(
        params,
        devices=ctypes.cast(devices, ctypes.c_void_p),
        tensor_buft_overrides=ctypes.cast(_expert_overrides(options), ctypes.c_void_p),
        n_gpu_layers=options.gpu_layers if handles else 0,
        main_gpu=options.main_gpu,
        split_mode=_constant("LLAMA_SPLIT_MODE", options.split_mode),
        tensor_split=(ctypes.c_float * llama_cpp.llama_max_devices())(*shares),
        load_mode=_load_mode(options),
        # Repacking for the CPU makes a copy, which could be neither paged nor cached on a GPU.
        use_extra_bufts=not (options.page_weights or options.moe_cache_size),
        load_mtp=options.head == "model_file",
    )
    return params


def context_params(options: LoadOptions) -> llama_cpp.llama_context_params:
    """An option that is None keeps llama.cpp's default."""
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    _assign(
        params,
        n_ctx=options.cache_tokens,
        n_batch=options.batch_size,
        n_ubatch=options.micro_batch_size,
        n_seq_max=options.max_sequences,
        n_rs_seq=options.state_snapshots,
        ctx_type=llama_cpp.LLAMA_CONTEXT_TYPE_MTP if options.runs_head else None,
        n_outputs_max=options.max_outputs,
        n_outputs_max_per_seq=options.max_outputs,
        n_threads=options.threads,
        n_threads_batch=options.batch_threads,
        embeddings=options.task != "generate",
        kv_unified=True,
        type_k=_cache_type(options.cache_type_k),
        type_v=_cache_type(options.cache_type_v),
        flash_attn_type=_FLASH_ATTENTION[options.flash_attention],
        offload_kqv=options.offload_kv,
        op_offload=options.offload_ops,
        moe_cache_size=options.moe_cache_size,
        moe_cache_cpu_share=options.moe_cache_cpu_share,
        swa_full=bool(options.full_sliding_window),
        attention_type=_constant("LLAMA_ATTENTION_TYPE", options.attention),
        pooling_type=_constant("LLAMA_POOLING_TYPE", options.pooling),
        rope_scaling_type=_constant("LLAMA_ROPE_SCALING_TYPE", options.rope_scaling),
        rope_freq_base=options.rope_freq_base,
        rope_freq_scale=options.rope_freq_scale,
        yarn_ext_factor=options.yarn_ext_factor,
        yarn_attn_factor=options.yarn_attn_factor,
        yarn_beta_fast=options.yarn_beta_fast,
        yarn_beta_slow=options.yarn_beta_slow,
        yarn_orig_ctx=options.yarn_original_context,
    )
    return params


def projector_params(options: LoadOptions) -> mtmd_cpp.mtmd_context_params:
    """The projector goes on the model's main GPU; left alone, mtmd takes the machine's first."""
    params: mtmd_cpp.mtmd_context_params = mtmd_cpp.mtmd_context_params_default()
    device = options.projector_device
    _assign(
        params,
        use_gpu=bool(device),
        device=library.device_handle(device) if device else None,
        image_max_tokens=options.image_max_tokens,
        warmup=True,
        n_threads=options.batch_threads,
        flash_attn_type=_FLASH_ATTENTION[options.flash_attention],
        print_timings=False,
    )
    return params


def expert_pattern(layers: str = r"\d+", kept: int = 0) -> str:
    """Matches the names of these layers' expert tensors, less those of the last `kept` matrices."""
    matrices = "|".join(_EXPERT_MATRICES[: len(_EXPERT_MATRICES) - kept])
    return rf"blk\.({layers})\.ffn_({matrices})_(ch)?exps"


def _assign(struct: ctypes.Structure, **fields: Any) -> None:
    """Sets the fields that are not None. Plain assignment would accept a misspelt name."""
    for name, value in fields.items():
        if not hasattr(type(struct), name):
            raise AttributeError(f"{type(struct).__name__} has no field {name}")
        if value is not None:
            setattr(struct, name, value)


def _constant(prefix: str, choice: str | None) -> int | None:
    return None if choice is None else int(getattr(llama_cpp, f"{prefix}_{choice.upper()}"))


def _cache_type(name: str) -> int | None:
    return private.GGML_TYPE_BF16 if name == "bf16" else _constant("GGML_TYPE", name)


def _load_mode(options: LoadOptions) -> int:
    if options.page_weights:
        return llama_cpp.LLAMA_LOAD_MODE_MMAP
    return {
        # AUTO maps the file unless a device cannot use a mapping, as integrated GPUs cannot.
        (True, False): llama_cpp.LLAMA_LOAD_MODE_AUTO,
        (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
        (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
        (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
    }[options.mmap, options.mlock]


def _expert_overrides(options: LoadOptions) -> Any:
    """A NULL-terminated array, or NULL: any override turns pipeline parallelism off."""
    if options.cpu_moe_layers == 0:
        return None
    *earlier, last = list(map(str, range(options.cpu_moe_layers))) or [r"\d+"]
    patterns = [expert_pattern(last, kept=options.kept_expert_matrices)]
    patterns += [expert_pattern("|".join(earlier))] if earlier else []
    overrides = (private.BufferOverride * 2)()
    overrides[0].pattern = "|".join(patterns).encode()
    overrides[0].buft = private.cpu_buffer_type()
    return overrides
