"""Writes a GGUF one tensor at a time, so that memory never holds more than one."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from app.hub.cache import require_space
from app.hub.convert.checkpoint import Tensor, UnverifiedError

FILE_TYPES = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "F32": gguf.LlamaFileType.ALL_F32,
}


class Network(Protocol):
    """The part of a checkpoint that goes into one GGUF.

    Its constructor refuses what it cannot convert, and `describe` writes its metadata.
    """

    architecture: str

    def describe(self, writer: gguf.GGUFWriter) -> None: ...

    def tensors(self) -> list[Tensor]: ...


def gguf_name(names: gguf.TensorNameMap, name: str) -> str:
    mapped = names.get_name(name, try_suffixes=(".weight", ".bias"))
    if mapped is None:
        raise UnverifiedError(f"a tensor called {name}")
    return mapped


def write_gguf(network: Network, path: Path, name: str, quantization: str) -> None:
    writer = gguf.GGUFWriter(path, network.architecture)
    writer.add_name(name)
    writer.add_file_type(FILE_TYPES[quantization])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    network.describe(writer)
    typed = [(tensor, _storage_type(tensor, Type[quantization])) for tensor in network.tensors()]
    for tensor, kind in typed:
        size = _bytes(tensor.shape, kind)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    require_space(path.parent, sum(_bytes(tensor.shape, kind) for tensor, kind in typed))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, kind in typed:
            writer.write_tensor_data(gguf.quantize(tensor.load(), kind))
    finally:
        writer.close()


def _storage_type(tensor: Tensor, wanted: Type) -> Type:
    if tensor.fixed_type is not None:
        return tensor.fixed_type
    if len(tensor.shape) != 2:
        return Type.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    is_quantized = block > 1
    return Type.F16 if is_quantized and (tensor.sensitive or tensor.shape[-1] % block) else wanted


def _bytes(shape: Sequence[int], kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
