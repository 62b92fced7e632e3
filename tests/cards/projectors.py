"""Sparse projectors whose memory follows the image's size. All their weights are zero."""

from dataclasses import dataclass, replace

import gguf
from gguf import GGMLQuantizationType as Type

from tests.cards.shapes import write_sparse


@dataclass(frozen=True)
class Encoder:
    kind: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    patch: int
    # The width of the model that reads its output.
    output: int
    # The file's own limit on an image, in place of llama.cpp's.
    max_pixels: int = 0
    # The width of an audio encoder in the same file.
    audio_width: int = 0


ENCODERS = {
    "Gemma 4": Encoder("gemma4v", 27, 1152, 4304, 16, 16, 5376),
    "Qwen2.5-VL": Encoder("qwen2.5vl_merger", 32, 1280, 3420, 16, 14, 3584),
    "Qwen3-VL": Encoder("qwen3vl_merger", 27, 1152, 4304, 16, 16, 4096),
}
_IMAGE_SIDE = 768
_GEMMA_POSITIONS = 10240


def write_encoder(path, name, **changes):
    shape = replace(ENCODERS[name], **changes)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_vision_projector_type(shape.kind)
    writer.add_vision_use_gelu(True)
    writer.add_vision_block_count(shape.layers)
    writer.add_vision_embedding_length(shape.width)
    writer.add_vision_feed_forward_length(shape.feed_forward)
    writer.add_vision_head_count(shape.heads)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projection_dim(shape.output)
    writer.add_vision_image_size(_IMAGE_SIDE)
    writer.add_vision_patch_size(shape.patch)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    if shape.kind == "qwen2.5vl_merger":
        writer.add_vision_n_wa_pattern(8)
    if shape.max_pixels:
        writer.add_vision_max_pixels(shape.max_pixels)
    audio = _add_audio(writer, shape) if shape.audio_width else ()
    return write_sparse(writer, [*_ends(shape), *_layers(shape), *audio])


def _add_audio(writer, shape):
    """Whisper's convolutions, and one of its layers."""
    width, bins = shape.audio_width, 128
    writer.add_clip_has_audio_encoder(True)
    writer.add_clip_audio_projector_type("qwen2a")
    writer.add_audio_block_count(1)
    writer.add_audio_embedding_length(width)
    writer.add_audio_feed_forward_length(width)
    writer.add_audio_head_count(1)
    writer.add_audio_attention_layernorm_eps(1e-6)
    writer.add_audio_projection_dim(shape.output)
    writer.add_audio_num_mel_bins(bins)
    tensors = [("a.position_embd.weight", Type.F32, width, 1500)]
    for index, inputs in ((1, bins), (2, width)):
        tensors.append((f"a.conv1d.{index}.weight", Type.F16, 3, inputs, width))
        tensors.append((f"a.conv1d.{index}.bias", Type.F32, 1, width))
    tensors.append(("a.blk.0.attn_k.weight", Type.F16, width, width))
    for name in ("attn_q", "attn_v", "attn_out", "ffn_up", "ffn_down"):
        tensors += _linear(f"a.blk.0.{name}", width, width)
    for name in ("ln1.weight", "ln1.bias", "ln2.weight", "ln2.bias"):
        tensors.append((f"a.blk.0.{name}", Type.F32, width))
    return [*tensors, *_linear("mm.a.fc", width, shape.output)]


def _ends(shape):
    width, patch = shape.width, (shape.patch, shape.patch, 3, shape.width)
    yield "v.patch_embd.weight", Type.F32, *patch
    if shape.kind == "gemma4v":
        yield "v.position_embd.weight", Type.F32, width, _GEMMA_POSITIONS, 2
        yield "mm.input_projection.weight", Type.F16, width, shape.output
        return
    yield "v.patch_embd.weight.1", Type.F32, *patch
    yield from _linear("mm.0", 4 * width, 4 * width)
    yield from _linear("mm.2", 4 * width, shape.output)
    if shape.kind == "qwen3vl_merger":
        yield "v.patch_embd.bias", Type.F32, width
        yield "v.position_embd.weight", Type.F32, width, (_IMAGE_SIDE // shape.patch) ** 2


def _layers(shape):
    width, wide = shape.width, shape.feed_forward
    matrices = {"attn_out": (width, width), "ffn_up": (width, wide), "ffn_down": (wide, width)}
    if shape.kind == "qwen3vl_merger":
        matrices["attn_qkv"] = (width, 3 * width)
    else:
        matrices |= dict.fromkeys(("attn_q", "attn_k", "attn_v"), (width, width))
        matrices["ffn_gate"] = (width, wide)
    for layer in range(shape.layers):
        for norm in ("ln1", "ln2"):
            yield f"v.blk.{layer}.{norm}.weight", Type.F32, width
        for name, sides in matrices.items():
            yield from _linear(f"v.blk.{layer}.{name}", *sides)


def _linear(name, inputs, outputs):
    yield f"{name}.weight", Type.F16, inputs, outputs
    yield f"{name}.bias", Type.F32, outputs
