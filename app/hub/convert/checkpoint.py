"""A Hugging Face model folder: its JSON metadata and its tensors."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

Json = Mapping[str, Any]
Floats = NDArray[np.float32]

_METADATA = re.compile(
    r"(config|generation_config|preprocessor_config|tokenizer|tokenizer_config|modules"
    r"|\d+_Pooling/config|chat_template)\.json|(chat_template|additional_chat_templates/.+)\.jinja"
)


def is_metadata(name: str) -> bool:
    """Whether this is a config, tokenizer or template file that a conversion reads."""
    return _METADATA.fullmatch(name) is not None


class CheckpointError(Exception):
    """A model cannot be converted. The reason is a clause, such as "it has no config.json"."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        # If true, a GGUF from elsewhere would not run either, so none is suggested.
        self.is_final = is_final


class UnverifiedError(CheckpointError):
    """A model has a feature that might convert without an error and then compute wrongly."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"it has {feature}, which Corral has not verified")


class NeedsUpstreamError(Exception):
    """Corral's converter lacks the named feature, so llama.cpp's converter must be tried."""


def require(config: Json, key: str, verified: Collection[object]) -> None:
    """Refuse a setting that has none of the verified values. An absent one counts as None."""
    if config.get(key) not in verified:
        raise UnverifiedError(f"{key} = {json.dumps(config.get(key))}")


@dataclass(frozen=True)
class Tensor:
    """A tensor whose values are read only when it is written."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Floats]
    # The type to store it in. None follows the file's quantisation.
    fixed_type: GGMLQuantizationType | None = None
    # A sensitive tensor stays in F16 when the file is in Q8_0.
    sensitive: bool = False


def _load(stored: LocalTensor) -> Floats:
    values = dequantize(stored.mmap_bytes(), GGMLQuantizationType[stored.dtype])
    return np.asarray(values, dtype=np.float32).reshape(stored.shape)


class Checkpoint:
    """Reads the JSON files and the safetensors of one model folder."""

    def __init__(self, folder: Path, weights: Sequence[str]) -> None:
        self.folder = folder
        self.weights = weights

    def read(self, name: str, default: Any = None) -> Any:
        """Parse a JSON file. Without a default, the file must exist."""
        path = self.folder / name
        if default is not None and not path.exists():
            return default
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            raise CheckpointError(f"it has no {name}") from None
        except ValueError as error:
            raise CheckpointError(f"its {name} is not valid JSON ({error})") from error

    def tensors(self) -> dict[str, Tensor]:
        """Read the tensors' names and shapes. No weights are read until `load` is called."""
        tensors = {}
        for file in self.weights:
            for name, stored in self._header(file).items():
                # Buffers that PyTorch saves, but that llama.cpp computes.
                if name.endswith((".position_ids", ".inv_freq")):
                    continue
                if stored.dtype not in ("F32", "F16", "BF16"):
                    raise UnverifiedError(f"{stored.dtype} weights")
                tensors[name] = Tensor(name, stored.shape, partial(_load, stored))
        return tensors

    def count_parameters(self) -> int:
        headers = map(self._header, self.weights)
        return sum(math.prod(tensor.shape) for header in headers for tensor in header.values())

    def _header(self, file: str) -> dict[str, LocalTensor]:
        path = self.folder / file
        damaged = CheckpointError(f"its {file} is truncated or is not a safetensors file")
        try:
            tensors = SafetensorsLocal(path).tensors
        except ValueError as error:
            raise damaged from error
        ends = (tensor.data_range.offset + tensor.data_range.size for tensor in tensors.values())
        if not tensors or max(ends) > path.stat().st_size:
            raise damaged
        return tensors
