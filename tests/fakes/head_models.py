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
ARCHITECTURES = ("glm4moe", "qwen35", "qwen35moe", "qwen3next")
_HEADS, _EXPERTS, _STATE, _KERNEL = 2, 2, 16, 4


class _Weights(FloatWeights):
    """Draws every tensor and writes only those wanted, so that a model's files agree."""

    def __init__(self, writer, width, mixing, is_wanted):
        super().__init__(writer, 0, width)
        self.mixing, self._is_wanted = mixing, is_wanted

    def add(self, name, values):
        if self._is_wanted(name):
            super().add(name, values)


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
    embeddings = weights.random.normal(0, 1, (len(types), width))
    cycle = weights.random.permutation(np.flatnonzero(types == gguf.TokenType.NORMAL))
    output = np.zeros_like(embeddings)
    output[np.roll(cycle, -1)] = embeddings[cycle] * 3 / np.sqrt(width)
    weights.add("token_embd.weight", embeddings)
    weights.add("output.weight", output)
    weights.norm("output_norm")
    for layer in range(layers + 1):
        is_linear = architecture != "glm4moe" and layer % 2 == 0 and layer < layers
        weights.norm(f"blk.{layer}.attn_norm")
        weights.norm(f"blk.{layer}.post_attention_norm")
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
    if writer.arch.startswith("qwen35"):
        writer.add_rope_dimension_sections([head // 4, head // 8, head // 8, 0])
    if writer.arch != "glm4moe":
        writer.add_full_attention_interval(2)
        writer.add_ssm_conv_kernel(_KERNEL)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_group_count(_HEADS)
        writer.add_ssm_time_step_rank(_HEADS)
        writer.add_ssm_inner_size(_HEADS * _STATE)


def _add_attention(weights, block):
    width, head = weights.width, weights.width // _HEADS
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
    weights.add(f"{block}.shared_head_head.weight", output)
    weights.norm(f"{block}.enorm")
    weights.norm(f"{block}.hnorm")
