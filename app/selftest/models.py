"""Writes two small random models in F32: one with a sliding window, and one that is hybrid.

Unquantised, they round so little that a few wrong cells among thousands stand out.
"""

from pathlib import Path
from typing import Literal

import gguf
import numpy as np

from app.bench.random_model import FIRST_WORD, Shape, describe
from app.bench.random_weights import RandomWeights

Kind = Literal["window", "hybrid"]
ARCHITECTURES: dict[Kind, str] = {"window": "gemma3", "hybrid": "qwen35"}
# Heads and states have a trained model's size, so that they reach the same kernels.
_SHAPE = Shape(layers=2, width=256, feed_forward=256, heads=2, kv_heads=1, vocabulary=2048)
_HEAD, _WINDOW, _KERNEL = 128, 128, 4
# Attention this sharp picks a few cells, so a wrong one is not averaged away.
_QUERY_GAIN = 3.0


def write_model(path: Path, kind: Kind) -> Path:
    """The first layer has the window or the recurrent state, and the second attends to all."""
    writer, width = gguf.GGUFWriter(path, ARCHITECTURES[kind]), _SHAPE.width
    describe(writer, _SHAPE, gguf.LlamaFileType.ALL_F32)
    weights = RandomWeights(writer, 0, width)
    # Gemma multiplies embeddings by the root of the width.
    scale = 1 if kind == "window" else np.sqrt(width)
    weights.matrix("token_embd.weight", _SHAPE.vocabulary, width, gain=scale)
    weights.norm("output_norm")
    output = weights.random.normal(0, 3 / np.sqrt(width), (_SHAPE.vocabulary, width))
    output[:FIRST_WORD] = 0
    weights.add("output.weight", output)
    for block in ("blk.0", "blk.1"):
        norms = ("ffn", "post_ffw") if kind == "window" else ()
        for name in ("attn", "post_attention", *norms):
            weights.norm(f"{block}.{name}_norm")
        for name in ("gate", "up", "down"):
            weights.matrix(f"{block}.ffn_{name}.weight", width, width)
    if kind == "window":
        writer.add_sliding_window(_WINDOW)
        writer.add_sliding_window_pattern(2)
        _add_attention(weights, "blk.0", width)
    else:
        _add_delta_net(weights, "blk.0")
    # Qwen's queries come with a gate each.
    _add_attention(weights, "blk.1", width if kind == "window" else 2 * width)
    return weights.write()


def _add_attention(weights: RandomWeights, block: str, queries: int) -> None:
    width = weights.width
    for name, rows in (("q", queries), ("k", _HEAD), ("v", _HEAD), ("output", width)):
        weights.matrix(f"{block}.attn_{name}.weight", rows, width, gain=2)
    weights.add(f"{block}.attn_q_norm.weight", np.full(_HEAD, _QUERY_GAIN))
    weights.norm(f"{block}.attn_k_norm", _HEAD)


def _add_delta_net(weights: RandomWeights, block: str) -> None:
    writer, width, heads = weights.writer, weights.width, _SHAPE.heads
    writer.add_full_attention_interval(2)
    writer.add_rope_dimension_sections([_HEAD // 4, _HEAD // 8, _HEAD // 8, 0])
    writer.add_ssm_conv_kernel(_KERNEL)
    writer.add_ssm_state_size(_HEAD)
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(width)
    rows = {"attn_qkv": 3 * width, "attn_gate": width, "ssm_out": width}
    for name, count in (rows | {"ssm_alpha": heads, "ssm_beta": heads}).items():
        weights.matrix(f"{block}.{name}.weight", count, width)
    weights.matrix(f"{block}.ssm_conv1d.weight", 3 * width, _KERNEL)
    # Slow decay, so that the state remembers hundreds of tokens.
    weights.add(f"{block}.ssm_dt.bias", np.full(heads, -2))
    weights.add(f"{block}.ssm_a", np.full(heads, -0.02))
    weights.norm(f"{block}.ssm_norm", _HEAD)
