"""Writes a Llama with seeded random weights in Q4_K_M, which is as slow as a trained one."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Type

from app.bench.random_vocabulary import CHATML, CONTROL_TOKENS, add_bpe, word_tokens
from app.bench.random_weights import RandomWeights

FIRST_WORD = 256 + len(CONTROL_TOKENS)
_LOGIT_DEVIATION = 3.0
# Attention this sharp picks a few tokens, as a trained model's does. Flat attention would average
# the context away: faults in the KV cache would not show, and replies would fall into loops.
_QUERY_GAIN = 2.0


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The dimensions of a Llama model."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int = 32768


SHAPES = {
    "small": Shape(layers=2, width=512, feed_forward=1024, heads=4, kv_heads=2, vocabulary=2048),
    # The shapes of Llama 3.2 1B (but with an untied output matrix) and of Llama 3.1 8B.
    "1b": Shape(layers=16, width=2048, feed_forward=8192, heads=32, kv_heads=8, vocabulary=128256),
    "8b": Shape(layers=32, width=4096, feed_forward=14336, heads=32, kv_heads=8, vocabulary=128256),
}


def write_random_model(path: Path, shape: Shape, seed: int = 0) -> Path:
    """Bytes and control tokens get a logit of 0, so replies hold only words and never end."""
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, shape, gguf.LlamaFileType.MOSTLY_Q4_K_M)
    weights = RandomWeights(writer, seed, shape.width)
    size = shape.vocabulary, shape.width
    weights.quantised("token_embd.weight", *size, Type.Q4_K, math.sqrt(shape.width))
    weights.norm("output_norm")
    weights.quantised("output.weight", *size, Type.Q6_K, _LOGIT_DEVIATION, zero_rows=FIRST_WORD)
    for layer in range(shape.layers):
        _add_layer(weights, shape, layer)
    return weights.write()


def describe(writer: gguf.GGUFWriter, shape: Shape, file_type: gguf.LlamaFileType) -> None:
    writer.add_name("random")
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(shape.context)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    control = dict.fromkeys(CONTROL_TOKENS, gguf.TokenType.CONTROL)
    add_bpe(writer, control, word_tokens(shape.vocabulary - FIRST_WORD))
    writer.add_chat_template(CHATML)


def _add_layer(weights: RandomWeights, shape: Shape, layer: int) -> None:
    block, width, inner = f"blk.{layer}", shape.width, shape.feed_forward
    kv_width = width // shape.heads * shape.kv_heads
    # Q4_K_M gives two matrices more bits in half of the layers.
    sensitive = Type.Q4_K if layer % 2 else Type.Q6_K
    weights.norm(f"{block}.attn_norm")
    weights.quantised(f"{block}.attn_q.weight", width, width, Type.Q4_K, _QUERY_GAIN)
    weights.quantised(f"{block}.attn_k.weight", kv_width, width, Type.Q4_K)
    weights.quantised(f"{block}.attn_v.weight", kv_width, width, sensitive)
    weights.quantised(f"{block}.attn_output.weight", width, width, Type.Q4_K)
    weights.norm(f"{block}.ffn_norm")
    weights.quantised(f"{block}.ffn_gate.weight", inner, width, Type.Q4_K)
    weights.quantised(f"{block}.ffn_up.weight", inner, width, Type.Q4_K)
    weights.quantised(f"{block}.ffn_down.weight", width, inner, sensitive)
