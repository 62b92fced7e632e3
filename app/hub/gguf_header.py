"""Reads a GGUF's header, so that a model can be described without loading it.

`gguf.GGUFReader` makes an array of each token, which takes many seconds for a large vocabulary.
"""

import functools
import math
import os
import re
import runpy
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from app.core.errors import SourceError

# By GGUF's numbers for the types of a value.
_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SCALARS = {number: struct.Struct(f"<{code}") for number, code in _CODES.items()}
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_LONGEST_ARRAY = 256
_TOKENS = "tokenizer.ggml.tokens"
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp knows the token that opens a gap by one of these keys, or else by its spelling.
_INFILL_KEYS = ("tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id")
_INFILL_TOKEN = re.compile(r"fim.(prefix|begin)|code_prefix|<PRE>")
_ENCODERS = ("t5", "t5encoder")
_POOLING = {"1": "mean", "2": "cls", "3": "last", "4": "rank"}
_CHUNK_BYTES = 2**17
_DEFAULT_ALIGNMENT = 32
_DAMAGE = (LookupError, OverflowError, struct.error, RecursionError)


@dataclass(frozen=True, slots=True)
class GgufHeader:
    """What the start of a GGUF says. A long array, such as the vocabulary, is None."""

    metadata: Mapping[str, Any]
    # The number of weights in this file, which may be one part of several.
    parameters: int
    # The tokens that are written like <tag>.
    tags: frozenset[str]
    tensors: int = 0
    # The header's own bytes, and those of a file that holds all of its tensors.
    length: int = 0
    end: int = 0
    # Where each normalisation's weights start.
    norms: tuple[int, ...] = ()
    has_rank_head: bool = False
    vocabulary_size: int = 0

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def quantization(self) -> str:
        """As file names spell it. Empty if the header does not say."""
        kind = self.metadata.get("general.file_type")
        names = (each.name for each in _constants()["LlamaFileType"] if each == kind)
        return next(names, "").partition("_")[2]

    @property
    def trained_context(self) -> int:
        return self._count("context_length")

    @property
    def embedding_size(self) -> int:
        return self._count("embedding_length")

    @property
    def causal(self) -> bool:
        family = self.architecture
        return family not in _ENCODERS and self.metadata.get(f"{family}.attention.causal", True)

    @property
    def pooling(self) -> str | None:
        return _POOLING.get(str(self.metadata.get(f"{self.architecture}.pooling_type")))

    @property
    def chat_template(self) -> str:
        return str(self.metadata.get(_TEMPLATE, ""))

    @property
    def has_infill(self) -> bool:
        is_named = any(key in self.metadata for key in _INFILL_KEYS)
        return is_named or any(map(_INFILL_TOKEN.search, self.tags))

    def without_templates(self) -> dict[str, Any]:
        return {key: value for key, value in self.metadata.items() if _TEMPLATE not in key}

    def _count(self, key: str) -> int:
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0


class _File(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int, /) -> int: ...
    def tell(self) -> int: ...


class _Tensor(NamedTuple):
    name: str
    weights: int
    # From the start of the tensors' data, and in bytes.
    offset: int
    size: int


def read_header(path: str) -> GgufHeader:
    """Raises `SourceError` unless the file starts like a GGUF."""
    try:
        stat = Path(path).stat()
        return _read(path, stat.st_size, stat.st_ctime_ns)
    except OSError as error:
        cause = error.strerror
    except ValueError as error:
        cause = str(error)
    except _DAMAGE:
        cause = "its header is truncated or damaged"
    raise SourceError(f"{path} cannot be read as a GGUF file: {cause}.")


def pass_header(file: _File, size: int) -> None:
    """Read to the end of the header, or to its first fault. Only parsing shows where that is."""
    with suppress(ValueError, *_DAMAGE):
        _Reader(file, size).header()


@functools.lru_cache(maxsize=1024)
def _read(path: str, size: int, _touched: int) -> GgufHeader:
    with Path(path).open("rb") as file:
        return _Reader(file, size).header()


@functools.cache
def _constants() -> dict[str, Any]:
    """The names in `gguf.constants`. Importing it would bring numpy."""
    return runpy.run_path(str(distribution("gguf").locate_file("gguf/constants.py")))


class _Reader:
    """Reads values in the order of the file, and trusts no length that the file cannot hold."""

    def __init__(self, file: _File, size: int) -> None:
        self._file = file
        self._size = size
        # It is what may be read beyond the header, which counts if the file is being downloaded.
        self._chunk_bytes = min(max(size // 400, 2**11), _CHUNK_BYTES)
        self._tags: set[str] = set()
        self._vocabulary_size = 0

    def header(self) -> GgufHeader:
        if self._file.read(4) != b"GGUF" or self._scalar(_UINT32) not in (2, 3):
            raise ValueError("it has no known signature")
        tensors, pairs = self._length(), self._length()
        metadata = {}
        for _ in range(pairs):
            key = self._string()
            metadata[key] = self._value(self._scalar(_UINT32), key)
        table = [self._tensor() for _ in range(tensors)]
        length, alignment = self._file.tell(), metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is damaged")
        data = length + -length % alignment
        return GgufHeader(
            metadata,
            sum(each.weights for each in table),
            frozenset(self._tags),
            tensors,
            length,
            end=max((data + each.offset + each.size for each in table), default=length),
            norms=tuple(data + t.offset for t in table if t.name.endswith("norm.weight")),
            has_rank_head=any(t.name in ("cls.weight", "cls.output.weight") for t in table),
            vocabulary_size=self._vocabulary_size,
        )

    def _value(self, kind: int, key: str) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._scalar(kind)
        kind, count = self._scalar(_UINT32), self._length()
        if key == _TOKENS:
            self._vocabulary_size = count
        if kind == _STRING and (key == _TOKENS or count > _LONGEST_ARRAY):
            self._skip_strings(count, keeps_tags=key == _TOKENS)
        elif count <= _LONGEST_ARRAY:
            return [self._value(kind, key) for _ in range(count)]
        else:
            self._file.seek(count * _SCALARS[kind].size, os.SEEK_CUR)
        return None

    def _skip_strings(self, count: int, *, keeps_tags: bool) -> None:
        """Nearly all of a header is such strings, so this loop makes one call for each."""
        unpack = _SCALARS[_UINT64].unpack_from
        chunk, end, last = b"", 0, -1
        for _ in range(count):
            if end > last:
                self._file.seek(end - len(chunk), os.SEEK_CUR)
                chunk, end = self._file.read(self._chunk_bytes), 0
                last = len(chunk) // 2
            start = end + 8
            end = start + unpack(chunk, end)[0]
            if keeps_tags and chunk[end - 1 : end] == b">" and b"<" in chunk[start:end]:
                self._tags.add(chunk[start:end].decode(errors="replace"))
        self._file.seek(end - len(chunk), os.SEEK_CUR)

    def _tensor(self) -> _Tensor:
        name, dimensions = self._string(), self._scalar(_UINT32)
        if dimensions > 4:
            raise ValueError("a tensor has too many dimensions")
        weights = math.prod(self._scalar(_UINT64) for _ in range(dimensions))
        # llama.cpp may know newer types than this table. None takes under a bit a weight.
        block, block_bytes = _constants()["GGML_QUANT_SIZES"].get(self._scalar(_UINT32), (8, 1))
        return _Tensor(name, weights, self._scalar(_UINT64), weights // block * block_bytes)

    def _scalar(self, kind: int) -> Any:
        layout = _SCALARS[kind]
        return layout.unpack(self._file.read(layout.size))[0]

    def _length(self) -> int:
        length: int = self._scalar(_UINT64)
        if length > min(self._size, 2**26):
            raise ValueError("its header is damaged")
        return length

    def _string(self) -> str:
        return self._file.read(self._length()).decode(errors="replace")
