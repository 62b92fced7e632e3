"""Tiny GGUFs with seeded random weights, one for each kind of memory that llama.cpp has.

Decoders have a byte-level BPE vocabulary in which a byte's id is its value, so ASCII text takes
about one token per character. Their special tokens always get a logit of zero, far below the best:
a reply runs to its limit unless a test biases one of them.
"""

import itertools
import string
from pathlib import Path

import gguf
import numpy as np

from app.bench.random_vocabulary import CHATML, CONTROL_TOKENS, add_bpe
from app.bench.random_weights import RandomWeights

MARKER_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
INFILL_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
# The infill tokens have these ids only in a model written with `infill=True`.
TOKEN_IDS = {
    text: 256 + index for index, text in enumerate(CONTROL_TOKENS + MARKER_TOKENS + INFILL_TOKENS)
}
SLIDING_WINDOW = 16

ARCHITECTURES = {
    "plain": "llama",
    "moe": "llama",
    "embedder": "llama",
    "sliding_window": "gemma3",
    "recurrent": "mamba",
    "hybrid": "jamba",
    "hybrid_window": "lfm2",
    "bert": "bert",
    "bert_no_pooling": "bert",
    "reranker": "bert",
}
_POOLING = {
    "embedder": gguf.PoolingType.LAST,
    "bert": gguf.PoolingType.MEAN,
    "reranker": gguf.PoolingType.RANK,
}
_HEADS = 2
_EXPERTS = 4
_SSM_KERNEL, _SSM_STATE, _SSM_RANK = 4, 16, 8


class FloatWeights(RandomWeights):
    """Adds the tensors that only tiny models have."""

    def table(self, name: str, rows: int) -> None:
        self.add(name, self.random.normal(0, 1, (rows, self.width)))

    def norm(self, name: str, size: int | None = None, bias: bool = False) -> None:
        super().norm(name, size)
        if bias:
            self.add(f"{name}.bias", np.zeros(self.width))


def write_tiny_model(
    path,
    kind="plain",
    *,
    seed=0,
    vocab_size=None,
    context=2048,
    layers=2,
    width=64,
    add_bos=False,
    chat_template=CHATML,
    infill=False,
    tensors_per_part=0,
    name=None,
    window=SLIDING_WINDOW,
    describe=lambda writer: None,
):
    """Returns the file, or its first part if `tensors_per_part` splits it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    architecture = ARCHITECTURES[kind]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    writer.add_name(name or f"tiny-{kind}")
    describe(writer)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(layers)
    if kind.endswith("_window"):
        writer.add_sliding_window(window)
    if kind in _POOLING:
        writer.add_pooling_type(_POOLING[kind])

    weights = FloatWeights(writer, seed, width)
    if architecture == "bert":
        _add_encoder(weights, kind, layers, context, _add_wordpiece(writer, vocab_size))
    else:
        types = _add_bpe(writer, vocab_size, add_bos, infill)
        _add_decoder(weights, kind, layers, types)
        if chat_template is not None:
            writer.add_chat_template(chat_template)
    return weights.write()


def write_lora(path, base_kind="plain", *, seed=0, layers=2, width=64, rank=4):
    """An adapter, strong enough to change greedy output, for the tiny model of the same shape."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES[base_kind])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
    weights = FloatWeights(writer, seed + 1000, width)
    for layer in range(layers):
        recurrent = _is_recurrent(base_kind, layer)
        name, inputs = ("ssm_out", 2 * width) if recurrent else ("attn_output", width)
        weights.matrix(f"blk.{layer}.{name}.weight.lora_a", rank, inputs)
        weights.matrix(f"blk.{layer}.{name}.weight.lora_b", width, rank)
    return weights.write()


def write_projector(path, *, width=64):
    """Gemma 3's kind of vision encoder. An image takes 64 cells, which attend to each other."""
    side, patch = 64, 2
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_block_count(0)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(width)
    writer.add_vision_head_count(_HEADS)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projection_dim(width)
    writer.add_vision_image_size(side)
    writer.add_vision_patch_size(patch)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    weights = FloatWeights(writer, 0, width)
    weights.matrix("v.patch_embd.weight", width, 3, patch, patch)
    weights.table("v.position_embd.weight", (side // patch) ** 2)
    weights.norm("mm.soft_emb_norm")
    weights.matrix("mm.input_projection.weight", width, width)
    return weights.write()


def poison(path, token):
    """Makes the model compute NaN from this token on, as an overflow would."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["token_embd.weight"].data[token] = np.nan
    return path


def _add_bpe(writer, vocab_size, add_bos, infill):
    special = dict.fromkeys(CONTROL_TOKENS, gguf.TokenType.CONTROL)
    special |= dict.fromkeys(MARKER_TOKENS, gguf.TokenType.USER_DEFINED)
    special |= dict.fromkeys(INFILL_TOKENS if infill else (), gguf.TokenType.CONTROL)
    # Merges of capitals leave ordinary text at one token per byte.
    words = itertools.chain.from_iterable(
        itertools.product(string.ascii_uppercase, repeat=length) for length in itertools.count(2)
    )
    count = (vocab_size or 288) - 256 - len(special)
    merged = ["".join(word) for word in itertools.islice(words, count)]
    return add_bpe(writer, special, merged, add_bos)


def _add_wordpiece(writer, vocab_size):
    control = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = string.ascii_lowercase + string.digits
    tokens = [*control, *letters, *(f"▁{start}" for start in letters + string.punctuation)]
    tokens += [f"▁word{index}" for index in range((vocab_size or 128) - len(tokens))]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_type_count(2)
    writer.add_pad_token_id(0)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(3)
    writer.add_sep_token_id(3)
    writer.add_mask_token_id(4)
    return len(tokens)


def _add_encoder(weights, kind, layers, context, vocab_size):
    writer, width = weights.writer, weights.width
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    weights.table("token_embd.weight", vocab_size)
    weights.table("token_types.weight", 2)
    weights.table("position_embd.weight", context)
    weights.norm("token_embd_norm", bias=True)
    for layer in range(layers):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            weights.matrix(f"blk.{layer}.{name}.weight", width, width)
        weights.matrix(f"blk.{layer}.ffn_up.weight", 2 * width, width)
        weights.matrix(f"blk.{layer}.ffn_down.weight", width, 2 * width)
        weights.norm(f"blk.{layer}.attn_output_norm", bias=True)
        weights.norm(f"blk.{layer}.layer_output_norm", bias=True)
    if kind == "reranker":
        weights.matrix("cls.weight", width, width)
        weights.matrix("cls.bias", width)
        weights.matrix("cls.output.weight", 1, width, gain=3)
        weights.matrix("cls.output.bias", 1)


def _is_recurrent(kind, layer):
    return kind == "recurrent" or (kind.startswith("hybrid") and layer % 2 == 0)


def _add_decoder(weights, kind, layers, token_types):
    _describe_decoder(weights.writer, kind, layers, weights.width)
    weights.table("token_embd.weight", len(token_types))
    weights.norm("token_embd_norm" if kind == "hybrid_window" else "output_norm")
    output = weights.random.normal(0, 3 / np.sqrt(weights.width), (len(token_types), weights.width))
    output[np.array(token_types) != gguf.TokenType.NORMAL] = 0
    weights.add("output.weight", output)
    for layer in range(layers):
        block = f"blk.{layer}"
        weights.norm(f"{block}.attn_norm")
        add_recurrent = _add_convolution if kind == "hybrid_window" else _add_state_space
        add_mixer = add_recurrent if _is_recurrent(kind, layer) else _add_attention
        add_mixer(weights, kind, block)
        if kind != "recurrent":
            _add_feed_forward(weights, kind, block)


def _describe_decoder(writer, kind, layers, width):
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_head_count(0 if kind == "recurrent" else _HEADS)
    kv_heads = [0 if _is_recurrent(kind, layer) else 1 for layer in range(layers)]
    writer.add_head_count_kv(kv_heads if kind.startswith("hybrid") else kv_heads[0])
    if kind in ("recurrent", "hybrid"):
        writer.add_ssm_conv_kernel(_SSM_KERNEL)
        writer.add_ssm_inner_size(2 * width)
        writer.add_ssm_state_size(_SSM_STATE)
        writer.add_ssm_time_step_rank(_SSM_RANK)
    if kind == "sliding_window":
        writer.add_sliding_window_pattern(2)
    if kind == "hybrid_window":
        writer.add_shortconv_l_cache(_SSM_KERNEL)
    if kind == "moe":
        writer.add_expert_count(_EXPERTS)
        writer.add_expert_used_count(2)


def _add_attention(weights, kind, block):
    width, head = weights.width, weights.width // _HEADS
    weights.matrix(f"{block}.attn_q.weight", width, width, gain=1.5)
    weights.matrix(f"{block}.attn_k.weight", head, width)
    weights.matrix(f"{block}.attn_v.weight", head, width)
    # Attention averages many values into a small one; the gain makes it count again.
    weights.matrix(f"{block}.attn_output.weight", width, width, gain=3)
    if kind.endswith("_window"):
        weights.norm(f"{block}.attn_q_norm", head)
        weights.norm(f"{block}.attn_k_norm", head)
    if kind == "sliding_window":
        # Gemma scales embeddings up by the root of the width, which would drown the context.
        for name in ("post_attention_norm", "post_ffw_norm"):
            weights.add(f"{block}.{name}.weight", np.full(width, np.sqrt(width)))


def _add_convolution(weights, kind, block):
    width = weights.width
    weights.matrix(f"{block}.shortconv.in_proj.weight", 3 * width, width)
    weights.matrix(f"{block}.shortconv.conv.weight", width, _SSM_KERNEL)
    weights.matrix(f"{block}.shortconv.out_proj.weight", width, width)


def _add_state_space(weights, kind, block):
    width, inner = weights.width, 2 * weights.width
    weights.matrix(f"{block}.ssm_in.weight", 2 * inner, width)
    weights.matrix(f"{block}.ssm_conv1d.weight", inner, _SSM_KERNEL)
    weights.matrix(f"{block}.ssm_conv1d.bias", inner)
    weights.matrix(f"{block}.ssm_x.weight", _SSM_RANK + 2 * _SSM_STATE, inner)
    weights.matrix(f"{block}.ssm_dt.weight", inner, _SSM_RANK)
    weights.add(f"{block}.ssm_dt.bias", np.full(inner, -2))
    # Slow decay, so that the state remembers hundreds of tokens.
    weights.add(f"{block}.ssm_a", -weights.random.uniform(0.005, 0.2, (inner, _SSM_STATE)))
    weights.add(f"{block}.ssm_d", np.ones(inner))
    weights.matrix(f"{block}.ssm_out.weight", width, inner)
    if kind == "hybrid":
        weights.norm(f"{block}.ssm_dt_norm", _SSM_RANK)
        weights.norm(f"{block}.ssm_b_norm", _SSM_STATE)
        weights.norm(f"{block}.ssm_c_norm", _SSM_STATE)


def _add_feed_forward(weights, kind, block):
    width = weights.width
    experts, suffix = ((_EXPERTS,), "_exps") if kind == "moe" else ((), "")
    weights.norm(f"{block}.ffn_norm")
    if experts:
        weights.matrix(f"{block}.ffn_gate_inp.weight", _EXPERTS, width)
    weights.matrix(f"{block}.ffn_gate{suffix}.weight", *experts, 2 * width, width)
    weights.matrix(f"{block}.ffn_up{suffix}.weight", *experts, 2 * width, width)
    weights.matrix(f"{block}.ffn_down{suffix}.weight", *experts, width, 2 * width)
