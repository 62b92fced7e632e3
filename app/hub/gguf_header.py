"""Reads a GGUF's header, so that a model can be described without loading it.

`gguf.GGUFReader` makes an array of each token, which takes many seconds for a large vocabulary.
"""

import functools
import math
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from app.core.errors import SourceError

# By GGUF's numbers for the types of a value.
_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SCALARS = {number: struct.Struct(f"<{code}") for number, code in _CODES.items()}
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_LONGEST_ARRAY = 256
_TOKENS = "tokenizer.ggml.tokens"


@dataclass(frozen=True, slots=True)
class GgufHeader:
    """What the start of a GGUF says. A long array, such as the vocabulary, is None."""

    metadata: Mapping[str, Any]
    # The number of weights in this file, which may be one part of several.
    parameters: int
    # The tokens that are written like <tag>.
    tags: frozenset[str]


def read_header(path: str) -> GgufHeader:
    """Raises `SourceError` unless the file starts like a GGUF."""
    try:
        stat = Path(path).stat()
        return _read(path, stat.st_size, stat.st_mtime_ns)
    except (OSError, ValueError, KeyError, struct.error, RecursionError) as error:
        raise SourceError(f"{path} cannot be read as a GGUF file: {error}.") from None


@functools.lru_cache(maxsize=256)
def _read(path: str, size: int, _modified: int) -> GgufHeader:
    with Path(path).open("rb") as file:
        return _Reader(file, size).header()


class _Reader:
    """Reads values in the order of the file, and trusts no length that the file cannot hold."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._tags: set[str] = set()

    def header(self) -> GgufHeader:
        if self._file.read(4) != b"GGUF" or self._scalar(_UINT32) not in (2, 3):
            raise ValueError("it has no known signature")
        tensors, pairs = self._length(), self._length()
        metadata = {}
        for _ in range(pairs):
            key = self._string()
            metadata[key] = self._value(self._scalar(_UINT32), key)
        parameters = sum(self._tensor_size() for _ in range(tensors))
        return GgufHeader(metadata, parameters, frozenset(self._tags))

    def _value(self, kind: int, key: str) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._scalar(kind)
        kind, count = self._scalar(_UINT32), self._length()
        if key == _TOKENS:
            tokens = (self._string() for _ in range(count))
            self._tags.update(token for token in tokens if token[-1:] == ">" and "<" in token)
        elif count <= _LONGEST_ARRAY:
            return [self._value(kind, key) for _ in range(count)]
        elif kind == _STRING:
            for _ in range(count):
                self._file.read(self._length())
        else:
            self._file.seek(count * _SCALARS[kind].size, os.SEEK_CUR)
        return None

    def _tensor_size(self) -> int:
        self._string()
        dimensions = self._scalar(_UINT32)
        if dimensions > 4:
            raise ValueError("a tensor has too many dimensions")
        size: int = math.prod(self._scalar(_UINT64) for _ in range(dimensions))
        # Its type and its offset.
        self._file.read(4 + 8)
        return size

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
