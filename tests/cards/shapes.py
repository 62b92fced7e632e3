"""Sparse GGUFs with the shapes of well-known models: a real tensor table, and a hole for the data.

Dimensions are from the models' published configurations. Tensor types follow Q4_K_M's mix, or
MXFP4 for gpt-oss. There is no tokenizer, which takes no device memory and is slow to load.
"""

import math
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from app.core.loading import ModelFiles


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    context: int
    tied: bool = False
    experts: int = 0
    experts_used: int = 0
    window: int = 0
    vision: bool = False
    embeds: bool = False
    mtp: bool = False


SHAPES = {
    "Qwen3 4B": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 40960, tied=True),
    "Llama 3.1 8B": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
    "Qwen3.5 9B (hybrid)": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, 262144),
    "Gemma 3 12B (vision)":
        Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, 131072, True, 0, 0, 1024, vision=True),
    "gpt-oss 20B (experts)":
        Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, False, 32, 4, window=128),
    "Gemma 3 27B (windows)":
        Shape("gemma3", 62, 5376, 21504, 32, 16, 128, 262208, 131072, tied=True, window=1024),
    "Qwen3 30B-A3B (experts)":
        Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 262144, False, 128, 8),
    "Qwen3 32B": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 40960),
    "Llama 3.3 70B": Shape("llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072),
    "gpt-oss 120B (experts)":
        Shape("gpt-oss", 36, 2880, 2880, 64, 8, 64, 201088, 131072, False, 128, 4, window=128),
    "Qwen3 Embedding 4B":
        Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151665, 40960, tied=True, embeds=True),
}  # fmt: skip
# Qwen3.5's linear attention, which is in three layers of four.
_KEY_HEADS, _VALUE_HEADS, _STATE, _KERNEL = 16, 32, 128, 4


def write_shape(folder, name, **changes):
    shape = replace(SHAPES[name], **changes)
    stem = name.partition(" (")[0].replace(" ", "-")
    writer = gguf.GGUFWriter(folder / f"{stem}.gguf", shape.architecture)
    _describe(writer, shape)
    model = write_sparse(writer, _tensors(shape))
    projector = _write_siglip(folder / f"mmproj-{stem}.gguf", shape) if shape.vision else None
    return ModelFiles(model, projector)


def write_sparse(writer, tensors):
    data = 0
    for name, kind, *dimensions in tensors:
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(dimensions) // block * block_bytes
        writer.add_tensor_info(name, dimensions[::-1], np.dtype(np.float32), size, raw_dtype=kind)
        data += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    (file,) = writer.fout
    file.truncate(writer.ggml_pad(file.tell(), writer.data_alignment) + data)
    writer.close()
    return str(writer.path)


def _describe(writer, shape):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(shape.context)
    writer.add_block_count(shape.layers + shape.mtp)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    if shape.mtp:
        writer.add_nextn_predict_layers(1)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head)
    writer.add_value_length(shape.head)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.embeds:
        writer.add_pooling_type(gguf.PoolingType.LAST)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.feed_forward)
    if shape.architecture == "qwen35":
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(_KERNEL)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_group_count(_KEY_HEADS)
        writer.add_ssm_time_step_rank(_VALUE_HEADS)
        writer.add_ssm_inner_size(_VALUE_HEADS * _STATE)


def _tensors(shape):
    """Each is a name, a type and its dimensions, with the length of a row first."""
    usual, finer = (Type.Q8_0,) * 2 if shape.architecture == "gpt-oss" else (Type.Q4_K, Type.Q6_K)
    yield "token_embd.weight", finer if shape.tied else usual, shape.width, shape.vocabulary
    yield "output_norm.weight", Type.F32, shape.width
    if not shape.tied:
        yield "output.weight", finer, shape.width, shape.vocabulary
    eighth = shape.layers // 8
    for layer in range(shape.layers + shape.mtp):
        is_finer = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        types = usual, finer if is_finer else usual
        is_linear = shape.architecture == "qwen35" and layer % 4 != 3 and layer < shape.layers
        mixer = _linear_attention if is_linear else _attention
        for name, *rest in (*_norms(shape), *mixer(shape, *types), *_feed_forward(shape, *types)):
            yield f"blk.{layer}.{name}", *rest
    if shape.mtp:
        block = f"blk.{shape.layers}.nextn"
        yield f"{block}.eh_proj.weight", Type.Q8_0, 2 * shape.width, shape.width
        yield f"{block}.enorm.weight", Type.F32, shape.width
        yield f"{block}.hnorm.weight", Type.F32, shape.width


def _norms(shape):
    names = {
        "gemma3": ("post_attention_norm", "ffn_norm", "post_ffw_norm"),
        "gpt-oss": ("post_attention_norm",),
        "qwen35": ("post_attention_norm",),
    }.get(shape.architecture, ("ffn_norm",))
    return [(f"{name}.weight", Type.F32, shape.width) for name in ("attn_norm", *names)]


def _attention(shape, usual, finer):
    queries, keys = shape.heads * shape.head, shape.kv_heads * shape.head
    gated = 2 if shape.architecture == "qwen35" else 1
    yield "attn_q.weight", usual, shape.width, queries * gated
    yield "attn_k.weight", usual, shape.width, keys
    yield "attn_v.weight", finer, shape.width, keys
    yield "attn_output.weight", usual, queries, shape.width
    if shape.architecture == "gpt-oss":
        yield "attn_output.bias", Type.F32, shape.width
        yield "attn_sinks.weight", Type.F32, shape.heads
    elif shape.architecture != "llama":
        yield "attn_q_norm.weight", Type.F32, shape.head
        yield "attn_k_norm.weight", Type.F32, shape.head


def _linear_attention(shape, usual, finer):
    values = _VALUE_HEADS * _STATE
    mixed = 2 * _KEY_HEADS * _STATE + values
    yield "attn_qkv.weight", finer, shape.width, mixed
    yield "attn_gate.weight", usual, shape.width, values
    yield "ssm_conv1d.weight", Type.F32, _KERNEL, mixed
    yield "ssm_dt.bias", Type.F32, _VALUE_HEADS
    yield "ssm_a", Type.F32, _VALUE_HEADS
    yield "ssm_alpha.weight", usual, shape.width, _VALUE_HEADS
    yield "ssm_beta.weight", usual, shape.width, _VALUE_HEADS
    yield "ssm_norm.weight", Type.F32, _STATE
    yield "ssm_out.weight", usual, values, shape.width


def _feed_forward(shape, usual, finer):
    is_mxfp4 = shape.architecture == "gpt-oss"
    experts, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    if experts:
        yield "ffn_gate_inp.weight", Type.F32, shape.width, *experts
    if is_mxfp4:
        yield "ffn_gate_inp.bias", Type.F32, *experts
    inward, outward = (shape.width, shape.feed_forward), (shape.feed_forward, shape.width)
    for name, kind, sides in (
        ("gate", usual, inward),
        ("up", usual, inward),
        ("down", finer, outward),
    ):
        yield f"ffn_{name}{suffix}.weight", Type.MXFP4 if is_mxfp4 else kind, *sides, *experts
        if is_mxfp4:
            yield f"ffn_{name}{suffix}.bias", Type.F32, sides[1], *experts


def _write_siglip(path, shape):
    """Gemma 3's vision encoder, in F16."""
    layers, width, feed_forward, image, patch = 27, 1152, 4304, 896, 14
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_block_count(layers)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(feed_forward)
    writer.add_vision_head_count(16)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projection_dim(shape.width)
    writer.add_vision_image_size(image)
    writer.add_vision_patch_size(patch)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    tensors = [
        ("mm.input_projection.weight", Type.F16, shape.width, width),
        ("mm.soft_emb_norm.weight", Type.F32, width),
        ("v.patch_embd.weight", Type.F32, patch, patch, 3, width),
        ("v.patch_embd.bias", Type.F32, width),
        ("v.position_embd.weight", Type.F32, width, (image // patch) ** 2),
    ]
    norms = ["v.post_ln", *(f"v.blk.{n}.ln{i}" for n in range(layers) for i in (1, 2))]
    tensors += [
        (f"{norm}.{part}", Type.F32, width) for norm in norms for part in ("weight", "bias")
    ]
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    matrices |= {"ffn_up": (width, feed_forward), "ffn_down": (feed_forward, width)}
    for layer in range(layers):
        for name, sides in matrices.items():
            tensors.append((f"v.blk.{layer}.{name}.weight", Type.F16, *sides))
            tensors.append((f"v.blk.{layer}.{name}.bias", Type.F32, sides[1]))
    return write_sparse(writer, tensors)
