"""Seeded random tensors, and the writing of the GGUF that holds them."""

import math
import shutil
from functools import cache, partial
from pathlib import Path
from typing import cast

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import ArrayLike, NDArray

from app.core.errors import ConfigError

# A block's half-precision fields by index, in the proportions that give its weights a mean of 0.
_SCALES = {Type.Q4_K: {0: 1.0, 1: 7.5}, Type.Q6_K: {104: 1.0}}


class RandomWeights:
    """Adds random tensors to a GGUF, and then writes it.

    A matrix's `gain` is the standard deviation of its output, for an input whose deviation is 1.
    """

    def __init__(self, writer: gguf.GGUFWriter, seed: int, width: int) -> None:
        self.writer = writer
        self.width = width
        self.random = np.random.default_rng(seed)

    def add(self, name: str, values: ArrayLike) -> None:
        self.writer.add_tensor(name, np.asarray(values, np.float32))

    def norm(self, name: str, size: int | None = None) -> None:
        self.add(f"{name}.weight", np.ones(size or self.width))

    def matrix(self, name: str, *shape: int, gain: float = 1.0) -> None:
        self.add(name, self.random.normal(0, gain / np.sqrt(shape[-1]), shape))

    def quantised(
        self, name: str, rows: int, columns: int, kind: Type, gain: float = 1.0, zero_rows: int = 0
    ) -> None:
        """The matrix is drawn only as it is written, so a large model is never all in memory."""
        scale = gain / math.sqrt(columns) / _deviation(kind)
        draw = partial(_draw, self.random, (rows, columns), kind, scale, zero_rows)
        shape = gguf.quant_shape_to_byte_shape((rows, columns), kind)
        meta = gguf.LazyNumpyTensor.meta_with_dtype_and_shape(np.uint8, shape)
        lazy = gguf.LazyNumpyTensor(meta=meta, func=draw)
        self.writer.add_tensor(name, cast(NDArray[np.uint8], lazy), raw_dtype=kind)

    def write(self) -> Path:
        """Write the GGUF, and return its path or that of its first part."""
        writer = self.writer
        assert writer.path
        size = sum(tensor.nbytes for part in writer.tensors for tensor in part.values())
        if size > (free := shutil.disk_usage(writer.path.parent).free):
            raise ConfigError(
                f"The random model needs {size / 1e6:,.0f} MB in {writer.path.parent}, and "
                f"{free / 1e6:,.0f} MB are free. Free some, or set TMPDIR to a folder on another "
                "disk."
            )
        first_part = writer.format_shard_names(writer.path)[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return first_part


def _draw(
    random: np.random.Generator, shape: tuple[int, int], kind: Type, scale: float, zero_rows: int
) -> NDArray[np.uint8]:
    """Draw random blocks and set only their scales.

    Any bytes are a valid block, and quantising real values would take minutes.
    """
    rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
    size = rows * row_bytes
    drawn = random.bit_generator.random_raw(math.ceil(size / 8)).view(np.uint8)[:size]
    fields = drawn.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)
    for index, share in _SCALES[kind].items():
        fields[:, index] = share * scale
    drawn[: zero_rows * row_bytes] = 0
    return drawn.reshape(rows, row_bytes)


@cache
def _deviation(kind: Type) -> float:
    """Return the standard deviation of the weights in random blocks whose scale is 1."""
    sample = _draw(np.random.default_rng(0), (1024, gguf.QK_K), kind, 1.0, 0)
    return float(gguf.dequantize(sample, kind).std())
