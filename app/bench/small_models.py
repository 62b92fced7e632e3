"""Writes the two-layer random models, whose steps take almost no time."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from app.bench.random_vocabulary import copy_vocabulary
from app.bench.random_weights import RandomWeights

_LAYERS = 2
_HEAD_WIDTH = 32
_CONTEXT = 32768
_LOGIT_DEVIATION = 5.0
# A space, as byte-level BPE writes it, and ASCII letters.
_WORD = re.compile("Ġ[A-Za-z]+")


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

    def add_feed_forward(self, layer: int) -> None:
        block, width = f"blk.{layer}", self.width
        self.norm(f"{block}.ffn_norm")
        self._matrix(f"{block}.ffn_gate", 2 * width, width)
        self._matrix(f"{block}.ffn_up", 2 * width, width)
        self._matrix(f"{block}.ffn_down", width, 2 * width)

    def _matrix(
        self, name: str, rows: int, columns: int, gain: float | NDArray[np.float64] = 1.0
    ) -> None:
        values = self.random.standard_normal((rows, columns), np.float32)
        values *= gain / math.sqrt(columns)
        blocks = gguf.quantize(values, Type.Q4_0)
        self.writer.add_tensor(f"{name}.weight", blocks, raw_dtype=Type.Q4_0)
