"""Tiny GGUFs with a multi-token-prediction head that is often right, though nothing is trained.

Each ordinary token has a successor, which the output matrix reads from its embedding. The layers
add noise that depends on the context, so `mixing` sets how often the model strays from it. The
head gets the same embedding, and noise of its own from the model's hidden state and its own cache.
"""

from pathlib import Path

import gguf
import numpy as np

from app.bench.random_vocabulary import CHATML
from tests.fakes.tiny_models import FloatWeights, _add_bpe

# The first has attention in every layer, and the others in every second one.
ARCHITECTURES = ("glm4moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp")
_HEADS, _EXPERTS, _STATE, _KERNEL = 2, 2, 16, 4
# Only qwen4exp has residual streams, an indexer that picks the cells to attend to, and n-grams.
_STREAMS, _RANK, _INDEXER_HEADS, _NGRAM_ROWS = 2, 8, 8, 97


class _Weights(FloatWeights):
    """Draws every tensor and writes only those wanted, so that a model's files agree."""

    def __init__(self, writer, width, mixing, is_wanted):
        super().__init__(writer, 0, width)
        self.mixing, self._is_wanted = mixing, is_wanted

    def add(self, name, values):
        if self._is_wanted(name):
            super().add(name, values)


def successors(random, types, width):
    """Embeddings, an output matrix that reads each one's successor, and the tokens in order."""
    embeddings = random.normal(0, 1, (len(types), width))
    cycle = random.permutation(np.flatnonzero(types == gguf.TokenType.NORMAL))
    output = np.zeros_like(embeddings)
    output[np.roll(cycle, -1)] = embeddings[cycle] * 3 / np.sqrt(width)
    return embeddings, output, cycle


def write_head_model(
    path,
    architecture="qwen35",
    *,
    holds=("model", "head"),
    layers=2,
    width=64,
    vocab_size=None,
    mixing=1.2,
    head_errors=0.0,
):
    """`head_errors` is the share of tokens for which the head has learnt a wrong successor."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, layers, width)
    types = np.array(_add_bpe(writer, vocab_size, False, False))
    writer.add_chat_template(CHATML)

    def is_wanted(name):
        part = "head" if name.startswith(f"blk.{layers}.") else "model"
        return part in holds or not name.startswith("blk.")

    weights = _Weights(writer, width, mixing, is_wanted)
    embeddings, output, cycle = successors(weights.random, types, width)
    weights.add("token_embd.weight", embeddings)
    weights.add("output.weight", output)
    _add_norm(weights, "output_norm", "output_hc")
    if architecture == "qwen4exp":
        _add_ngrams(weights, "blk.0")
    for layer in range(layers + 1):
        is_linear = architecture != "glm4moe" and layer % 2 == 0 and layer < layers
        _add_norm(weights, f"blk.{layer}.attn_norm", f"blk.{layer}.hc_attn")
        _add_norm(weights, f"blk.{layer}.post_attention_norm", f"blk.{layer}.hc_ffn")
        (_add_delta_net if is_linear else _add_attention)(weights, f"blk.{layer}")
        _add_feed_forward(weights, f"blk.{layer}")
    wrong = weights.random.permutation(cycle)[: int(head_errors * len(cycle))]
    mistaken = output.copy()
    mistaken[wrong] = output[np.roll(wrong, 1)]
    _add_head(weights, f"blk.{layers}.nextn", mistaken)
    return weights.write()


def _describe(writer, layers, width):
    head = width // _HEADS
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(2048)
    writer.add_block_count(layers + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(head)
    if writer.arch != "qwen35":
        writer.add_expert_count(_EXPERTS)
        # All are used, since a near tie between two would make runs differ.
        writer.add_expert_used_count(_EXPERTS)
        writer.add_expert_shared_count(1)
        writer.add_expert_feed_forward_length(width)
        writer.add_expert_shared_feed_forward_length(width)
    if writer.arch == "qwen4exp":
        _describe_qwen4exp(writer, layers, width)
    if writer.arch.startswith(("qwen35", "qwen4")):
        writer.add_rope_dimension_sections([head // 4, head // 8, head // 8, 0])
    if writer.arch != "glm4moe":
        writer.add_full_attention_interval(2)
        writer.add_ssm_conv_kernel(_KERNEL)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_group_count(_HEADS)
        writer.add_ssm_time_step_rank(_HEADS)
        writer.add_ssm_inner_size(_HEADS * _STATE)


def _describe_qwen4exp(writer, layers, width):
    sizes = {
        "hyper_connection.count": _STREAMS,
        "hyper_connection.low_rank": _RANK,
        "attention.indexer.head_count": _INDEXER_HEADS,
        "attention.indexer.key_length": width // _HEADS,
        "attention.indexer.top_k": 64,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 1,
        "ple.conv_kernel": _KERNEL,
        "ple.eos_token_id": 256,
        "embedding_length_per_layer_input": width // 2,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"qwen4exp.{key}", size)
    ratios = [4 * (layer % 2 == 1 or layer == layers) for layer in range(layers + 1)]
    writer.add_array("qwen4exp.attention.compress_ratios", ratios)
    writer.add_array("qwen4exp.ple.layers", [0])
    hashing = {
        "layer_multipliers": [3, 5, 7],
        "head_offsets": [0, _NGRAM_ROWS],
        "head_vocab_sizes": [_NGRAM_ROWS] * 2,
    }
    types = gguf.GGUFValueType
    for key, values in hashing.items():
        writer.add_key_value(f"qwen4exp.ple.{key}", values, types.ARRAY, sub_type=types.UINT64)


def _add_norm(weights, name, mixer):
    """qwen4exp has a mixer of its residual streams in place of each norm."""
    if weights.writer.arch != "qwen4exp":
        weights.norm(name)
        return
    wide = _STREAMS * weights.width
    # Its gates are about a half.
    weights.add(f"{mixer}_norm.weight", np.full(wide, 2))
    weights.matrix(f"{mixer}_down.weight", _RANK, wide)
    weights.matrix(f"{mixer}_up.weight", wide, _RANK, gain=0.3)
    if mixer.endswith(("attn", "ffn")):
        weights.matrix(f"{mixer}_inject.weight", _STREAMS, wide, gain=0.3)


def _add_ngrams(weights, block):
    width, wide = weights.width, _STREAMS * weights.width
    weights.matrix("per_layer_token_embd.weight", 2 * _NGRAM_ROWS, width // 2, gain=4)
    weights.matrix(f"{block}.ple_key.weight", wide, width)
    weights.matrix(f"{block}.ple_value.weight", width, width, gain=0.5)
    weights.matrix(f"{block}.ple_conv1d.weight", wide, _KERNEL, gain=0.5)
    for name in ("key", "query", "conv"):
        weights.norm(f"{block}.ple_norm_{name}", wide)


def _add_attention(weights, block):
    width, head = weights.width, weights.width // _HEADS
    if weights.writer.arch == "qwen4exp":
        for name, heads in (("q", _INDEXER_HEADS), ("k", 1)):
            weights.matrix(f"{block}.indexer.{name}_proj.weight", heads * head, width)
            weights.norm(f"{block}.indexer.{name}_norm", head)
    # Qwen's queries come with a gate each.
    queries = width if weights.writer.arch == "glm4moe" else 2 * width
    weights.matrix(f"{block}.attn_q.weight", queries, width)
    weights.matrix(f"{block}.attn_k.weight", head, width)
    weights.matrix(f"{block}.attn_v.weight", head, width)
    weights.matrix(f"{block}.attn_output.weight", width, width, gain=3 * weights.mixing)
    weights.add(f"{block}.attn_q_norm.weight", np.full(head, 2))
    weights.norm(f"{block}.attn_k_norm", head)


def _add_delta_net(weights, block):
    width, inner = weights.width, _HEADS * _STATE
    weights.matrix(f"{block}.attn_qkv.weight", 3 * inner, width)
    weights.matrix(f"{block}.attn_gate.weight", inner, width)
    weights.matrix(f"{block}.ssm_conv1d.weight", 3 * inner, _KERNEL)
    weights.add(f"{block}.ssm_dt.bias", np.full(_HEADS, -2))
    weights.add(f"{block}.ssm_a", np.full(_HEADS, -0.1))
    if weights.writer.arch == "qwen3next":
        weights.matrix(f"{block}.ssm_ba.weight", 2 * _HEADS, width)
    else:
        weights.matrix(f"{block}.ssm_beta.weight", _HEADS, width)
        weights.matrix(f"{block}.ssm_alpha.weight", _HEADS, width)
    weights.norm(f"{block}.ssm_norm", _STATE)
    weights.matrix(f"{block}.ssm_out.weight", width, inner, gain=2 * weights.mixing)


def _add_feed_forward(weights, block):
    width, architecture = weights.width, weights.writer.arch
    kinds = {"": ()} if architecture == "qwen35" else {"_exps": (_EXPERTS,), "_shexp": ()}
    for suffix, experts in kinds.items():
        for name, gain in (("gate", 1), ("up", 1), ("down", weights.mixing)):
            weights.matrix(f"{block}.ffn_{name}{suffix}.weight", *experts, width, width, gain=gain)
    if architecture != "qwen35":
        weights.matrix(f"{block}.ffn_gate_inp.weight", _EXPERTS, width)
    if architecture == "glm4moe":
        weights.add(f"{block}.exp_probs_b.bias", np.zeros(_EXPERTS))
    elif architecture != "qwen35":
        weights.matrix(f"{block}.ffn_gate_inp_shexp.weight", width)


def _add_head(weights, block, output):
    width = weights.width
    from_hidden = weights.random.normal(0, weights.mixing / np.sqrt(width), (width, width))
    weights.add(f"{block}.eh_proj.weight", np.hstack([np.eye(width), from_hidden]))
    weights.norm(f"{block}.enorm")
    if weights.writer.arch == "qwen4exp":
        weights.norm(f"{block}.hnorm", _STREAMS * width)
        _add_norm(weights, None, f"{block}.hc_head")
    else:
        weights.norm(f"{block}.hnorm")
        weights.add(f"{block}.shared_head_head.weight", output)
