"""The Llama decoder, alone or as the text half of a vision model."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from app.hub.convert import smolvlm
from app.hub.convert.checkpoint import (
    Checkpoint,
    CheckpointError,
    Floats,
    Json,
    NeedsUpstreamError,
    Tensor,
    require,
)
from app.hub.convert.tokenizer import BytePairs
from app.hub.convert.writer import gguf_name


class Llama:
    """The `Network` for a Llama decoder with a byte-level BPE tokenizer."""

    architecture = "llama"

    def __init__(self, checkpoint: Checkpoint, config: Json) -> None:
        require(config, "model_type", ["llama"])
        require(config, "hidden_act", ["silu", None])
        for key in ("rope_interleaved", "sliding_window"):
            require(config, key, [False, None])
        self._checkpoint = checkpoint
        self._config = config
        self._heads: int = config["num_attention_heads"]
        self._kv_heads: int = config.get("num_key_value_heads") or self._heads
        self._head_size: int = config.get("head_dim") or config["hidden_size"] // self._heads
        self._rope = _rope_settings(config)
        for key in ("attention_bias", "mlp_bias"):
            if config.get(key):
                raise NeedsUpstreamError(f"the setting {key}")
        self._vocabulary = BytePairs(checkpoint, config["vocab_size"])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        self._vocabulary.describe(writer)

    def tensors(self) -> list[Tensor]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        tensors = {
            gguf_name(names, name.replace("text_model.", "")): stored
            for name, stored in self._checkpoint.tensors().items()
            if not name.startswith(smolvlm.TENSOR_PREFIXES)
        }
        # llama.cpp would quietly use the input embeddings in its place.
        if "output.weight" not in tensors and not self._config.get("tie_word_embeddings"):
            raise CheckpointError("its weights lack lm_head.weight")
        converted = [self._tensor(name, stored) for name, stored in tensors.items()]
        if self._rope["rope_type"] == "llama3":
            factors = _llama3_factors(self._rope, self._head_size)
            converted.append(Tensor("rope_freqs.weight", factors.shape, lambda: factors))
        return converted

    def _tensor(self, name: str, stored: Tensor) -> Tensor:
        if name.endswith((".attn_q.weight", ".attn_k.weight")):
            return Tensor(name, stored.shape, partial(_pair_rotary_rows, stored, self._head_size))
        # Tied embeddings are the output layer too. On SmolLM2, rounding them to eight bits causes
        # 40% of a Q8_0 file's divergence from the original.
        tied = name == "token_embd.weight" and bool(self._config.get("tie_word_embeddings"))
        return replace(stored, name=name, sensitive=tied)


def _rope_settings(config: Json) -> Json:
    """transformers 5 keeps in `rope_parameters` what earlier versions spread over other keys."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        **given,
    }
    require(rope, "partial_rotary_factor", [1, None])
    if rope["rope_type"] in ("linear", "yarn"):
        raise NeedsUpstreamError(f"{rope['rope_type']} RoPE scaling")
    require(rope, "rope_type", ["default", "llama3"])
    return rope


def _pair_rotary_rows(stored: Tensor, head_size: int) -> Floats:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    halves = stored.load().reshape(-1, 2, head_size // 2, stored.shape[-1])
    return halves.swapaxes(1, 2).reshape(stored.shape)


def _llama3_factors(rope: Json, head_size: int) -> Floats:
    """Return each frequency's divisor: `factor` if it is low, 1 if high, and a blend between."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    fast = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - fast) / rope["factor"] + fast), dtype=np.float32)
