"""A tiny Gemma 4 and its assistant, which is often right in the way of `head_models.py`."""

from pathlib import Path

import gguf
import numpy as np

from app.bench.random_vocabulary import CHATML
from tests.fakes.head_models import successors
from tests.fakes.tiny_models import FloatWeights, _add_bpe

_WIDTH, _ASSISTANT_WIDTH, _HEADS = 64, 96, 2
_WINDOW_HEAD, _FULL_HEAD = 32, 64


def write_gemma4(path, *, window=128, shared_layers=2, mixing=0.8):
    """Its last `shared_layers` read the cache of earlier ones, as in the smaller real models."""
    layers = 2 + shared_layers
    weights, embeddings, output = _start(path, "gemma4", _WIDTH, layers, window, _FULL_HEAD)
    weights.writer.add_uint32("gemma4.attention.shared_kv_layers", shared_layers)
    weights.writer.add_uint32("gemma4.embedding_length_per_layer_input", 0)
    weights.add("token_embd.weight", embeddings)
    weights.add("output.weight", output)
    for layer in range(layers):
        head = _add_block(weights, layer, _FULL_HEAD, mixing)
        if layer < layers - shared_layers:
            weights.matrix(f"blk.{layer}.attn_k.weight", head, _WIDTH)
            weights.matrix(f"blk.{layer}.attn_v.weight", head, _WIDTH)
            weights.norm(f"blk.{layer}.attn_k_norm", head)
    return weights.write()


def write_assistant(path, *, window=128, full_head=_FULL_HEAD, mixing=0.8):
    weights, _, output = _start(path, "gemma4-assistant", _ASSISTANT_WIDTH, 2, window, full_head)
    weights.writer.add_uint32("gemma4-assistant.embedding_length_out", _WIDTH)
    weights.writer.add_nextn_predict_layers(2)
    # Its output is tied to this table. Its input comes from the model's.
    weights.add("token_embd.weight", output @ np.eye(_WIDTH, _ASSISTANT_WIDTH))
    from_hidden = weights.random.normal(0, mixing, (_ASSISTANT_WIDTH, _WIDTH))
    projection = np.hstack([np.eye(_ASSISTANT_WIDTH, _WIDTH), from_hidden])
    weights.add("nextn.pre_projection.weight", projection)
    weights.matrix("nextn.post_projection.weight", _WIDTH, _ASSISTANT_WIDTH)
    for layer in range(2):
        _add_block(weights, layer, full_head, mixing)
        weights.add(f"blk.{layer}.layer_output_scale.weight", [1])
    return weights.write()


def _start(path, architecture, width, layers, window, full_head):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(8192)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sliding_window(window)
    writer.add_sliding_window_pattern([layer % 2 == 0 for layer in range(layers)])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"{architecture}.{key}", full_head)
        writer.add_uint32(f"{architecture}.{key}_swa", _WINDOW_HEAD)
    types = np.array(_add_bpe(writer, None, False, False))
    writer.add_chat_template(CHATML)
    weights = FloatWeights(writer, 0, width)
    embeddings, output, _ = successors(weights.random, types, _WIDTH)
    weights.norm("output_norm")
    weights.add("rope_freqs.weight", np.ones(full_head // 2))
    return weights, embeddings, output


def _add_block(weights, layer, full_head, mixing):
    """Returns the size of its attention heads."""
    block, width = f"blk.{layer}", weights.width
    head = full_head if layer % 2 else _WINDOW_HEAD
    weights.norm(f"{block}.attn_norm")
    weights.norm(f"{block}.ffn_norm")
    weights.matrix(f"{block}.attn_q.weight", _HEADS * head, width)
    weights.matrix(f"{block}.attn_output.weight", width, _HEADS * head)
    # Gemma 4 does not scale its attention scores.
    weights.add(f"{block}.attn_q_norm.weight", np.full(head, 2 / np.sqrt(head)))
    for name in ("gate", "up", "down"):
        weights.matrix(f"{block}.ffn_{name}.weight", width, width)
    # It scales embeddings up by the root of the width, and each layer's noise must keep up.
    for name in ("post_attention_norm", "post_ffw_norm"):
        weights.add(f"{block}.{name}.weight", np.full(width, mixing * np.sqrt(_WIDTH)))
    return head
