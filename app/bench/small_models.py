"""Writes the two-layer random models, whose steps take almost no time."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from app.bench.random_vocabulary import (
    CONTROL_TOKENS,
    add_bpe,
    byte_symbols,
    copy_vocabulary,
    word_tokens,
)
from app.bench.random_weights import RandomWeights

# How a model remembers its context: in a KV cache, in a window of one, or partly in a state.
Memory = Literal["attention", "window", "hybrid"]

_ARCHITECTURES = {"attention": "llama", "window": "gemma3", "hybrid": "jamba"}
_WINDOW = 128
_SSM_KERNEL, _SSM_STATE, _SSM_RANK = 4, 16, 32
_LAYERS = 2
_HEAD_WIDTH = 32
_CONTEXT = 32768
_LOGIT_DEVIATION = 5.0
# A space, as byte-level BPE writes it, and ASCII letters.
_WORD = re.compile("Ġ[A-Za-z]+")
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# As in most reasoning models' templates, reasoning is kept only after the last user message.
AGENT_TEMPLATE = r"""
{%- set last = namespace(user=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}
  {{- '<|im_start|>system\n<tools>\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
  {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content and loop.index0 > last.user %}
    {{- '<think>\n' + message.reasoning_content + '\n</think>\n' }}
  {%- endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}
    {{- '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
# The prompt opens the reasoning, so a past turn differs from its own prompt's last tokens.
_OPENS_REASONING = r"{%- if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"


def write_fast_model(path: Path, vocabulary_of: Path) -> Path:
    """Write a Llama, 64 wide, with the byte-level BPE vocabulary and template of another GGUF.

    Its steps are no longer than a GPU's, so it shows what a server costs around its kernels.
    """
    model = _SmallModel(path, "llama", width=64)
    model.add_ends(copy_vocabulary(vocabulary_of, model.writer))
    model.writer.add_head_count_kv(1)
    for layer in range(_LAYERS):
        model.add_attention(layer)
        model.add_feed_forward(layer)
    return model.write()


def write_replay_model(path: Path, memory: Memory) -> Path:
    """Write a model, 32 wide, whose template has tools and reasoning.

    `memory` decides what the first layer is. The second always attends to the whole context.
    """
    model = _SmallModel(path, _ARCHITECTURES[memory], width=32)
    writer = model.writer
    special = dict.fromkeys(CONTROL_TOKENS, gguf.TokenType.CONTROL)
    special |= dict.fromkeys(_MARKERS, gguf.TokenType.USER_DEFINED)
    words = word_tokens(2048 - 256 - len(special))
    add_bpe(writer, special, words)
    writer.add_chat_template(AGENT_TEMPLATE + _OPENS_REASONING)
    model.add_ends([*byte_symbols(), *special, *words])
    writer.add_head_count_kv([0, 1] if memory == "hybrid" else 1)
    if memory == "window":
        model.add_window()
    (model.add_state_space if memory == "hybrid" else model.add_attention)(0)
    model.add_attention(1)
    for layer in range(_LAYERS):
        model.add_feed_forward(layer)
    return model.write()


class _SmallModel(RandomWeights):
    """Adds the parts of a small decoder to a GGUF, with its matrices in Q4_0."""

    def __init__(self, path: Path, architecture: str, width: int) -> None:
        writer = gguf.GGUFWriter(path, architecture)
        super().__init__(writer, 0, width)
        writer.add_name(path.stem)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_context_length(_CONTEXT)
        writer.add_block_count(_LAYERS)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(2 * width)
        writer.add_head_count(width // _HEAD_WIDTH)
        writer.add_layer_norm_rms_eps(1e-5)

    def add_ends(self, tokens: Sequence[str]) -> None:
        """Only words get a logit other than 0, so a reply is valid UTF-8 and never ends."""
        self._matrix("token_embd", len(tokens), self.width, math.sqrt(self.width))
        self.norm("output_norm")
        gains = np.array([[_LOGIT_DEVIATION * bool(_WORD.fullmatch(token))] for token in tokens])
        self._matrix("output", len(tokens), self.width, gains)

    def add_attention(self, layer: int) -> None:
        block, width = f"blk.{layer}", self.width
        self.norm(f"{block}.attn_norm")
        # Sharp attention keeps replies from falling into loops, which would flatter drafting.
        self._matrix(f"{block}.attn_q", width, width, 2.0)
        self._matrix(f"{block}.attn_k", _HEAD_WIDTH, width)
        self._matrix(f"{block}.attn_v", _HEAD_WIDTH, width)
        self._matrix(f"{block}.attn_output", width, width)

    def add_window(self) -> None:
        """Give the first layer a sliding window, and add the norms that Gemma 3 expects."""
        self.writer.add_sliding_window(_WINDOW)
        self.writer.add_sliding_window_pattern(2)
        for layer in range(_LAYERS):
            for name in "attn_q_norm", "attn_k_norm":
                self.norm(f"blk.{layer}.{name}", _HEAD_WIDTH)
            for name in "post_attention_norm", "post_ffw_norm":
                self.norm(f"blk.{layer}.{name}")

    def add_state_space(self, layer: int) -> None:
        block, inner = f"blk.{layer}", 2 * self.width
        self.writer.add_ssm_conv_kernel(_SSM_KERNEL)
        self.writer.add_ssm_inner_size(inner)
        self.writer.add_ssm_state_size(_SSM_STATE)
        self.writer.add_ssm_time_step_rank(_SSM_RANK)
        self.norm(f"{block}.attn_norm")
        self._matrix(f"{block}.ssm_in", 2 * inner, self.width)
        self._matrix(f"{block}.ssm_x", _SSM_RANK + 2 * _SSM_STATE, inner)
        self._matrix(f"{block}.ssm_dt", inner, _SSM_RANK)
        self._matrix(f"{block}.ssm_out", self.width, inner)
        self._fill(f"{block}.ssm_conv1d.weight", 1 / _SSM_KERNEL, inner, _SSM_KERNEL)
        self._fill(f"{block}.ssm_conv1d.bias", 0, inner)
        self._fill(f"{block}.ssm_dt.bias", -2, inner)
        self._fill(f"{block}.ssm_a", -0.1, inner, _SSM_STATE)
        self._fill(f"{block}.ssm_d", 1, inner)
        for name, size in ("dt", _SSM_RANK), ("b", _SSM_STATE), ("c", _SSM_STATE):
            self.norm(f"{block}.ssm_{name}_norm", size)

    def add_feed_forward(self, layer: int) -> None:
        block, width = f"blk.{layer}", self.width
        self.norm(f"{block}.ffn_norm")
        self._matrix(f"{block}.ffn_gate", 2 * width, width)
        self._matrix(f"{block}.ffn_up", 2 * width, width)
        self._matrix(f"{block}.ffn_down", width, 2 * width)

    def _fill(self, name: str, value: float, *shape: int) -> None:
        self.add(name, np.full(shape, value))

    def _matrix(
        self, name: str, rows: int, columns: int, gain: float | NDArray[np.float64] = 1.0
    ) -> None:
        values = self.random.standard_normal((rows, columns), np.float32)
        values *= gain / math.sqrt(columns)
        blocks = gguf.quantize(values, Type.Q4_0)
        self.writer.add_tensor(f"{name}.weight", blocks, raw_dtype=Type.Q4_0)
