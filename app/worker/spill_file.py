"""The format of a spilled prefix: a header, the token ids, then llama.cpp's states.

A prefix with checkpoints has a second magic, and a table of them after its token ids.
"""

import os
import struct
import zlib
from array import array
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from app.engine.kv.store import SavedPrefix

_PLAIN, _WITH_CHECKPOINTS = b"CORRALK1", b"CORRALK2"
# Magic, token count, and a checksum of the file's name and of all that follows the header.
_HEADER = struct.Struct("<8sII")
_COUNT = struct.Struct("<Q")
# A checkpoint's length in tokens, and its size in bytes.
_ROW = struct.Struct("<QQ")
_ID_BYTES = 8

Chunk = bytes | memoryview


class Contents(NamedTuple):
    """What the start of a file says that it holds."""

    tokens: list[int]
    # Each checkpoint's size, by its length.
    checkpoints: dict[int, int]
    checksum: int


def encode(name: str, prefix: SavedPrefix) -> list[Chunk]:
    """The bytes of the file with this name, in pieces, so that no state is copied."""
    body, count = _body(prefix), len(prefix.tokens)
    magic = _WITH_CHECKPOINTS if prefix.checkpoints else _PLAIN
    return [_HEADER.pack(magic, count, _checksum(name, count, body)), *body]


def _body(prefix: SavedPrefix) -> list[Chunk]:
    body: list[Chunk] = [array("q", prefix.tokens).tobytes()]
    if checkpoints := prefix.checkpoints:
        rows = (_ROW.pack(length, len(state)) for length, state in checkpoints.items())
        body += [_COUNT.pack(len(checkpoints)), *rows, *checkpoints.values()]
    return [*body, prefix.state]


def read_contents(path: Path) -> Contents:
    """Raises `OSError` or `ValueError` if the file is missing or damaged, as `read` does."""
    with path.open("rb") as file:
        return _read_contents(file, path.stat().st_size)


def read(path: Path) -> SavedPrefix:
    """The states are copied, and the copies are checked. A mapping would change with its file."""
    with path.open("rb") as file:
        end = os.fstat(file.fileno()).st_size
        tokens, sizes, checksum = _read_contents(file, end)
        if (state_size := end - file.tell() - sum(sizes.values())) < 0:
            raise ValueError(path)
        checkpoints = {length: _copy(file, size) for length, size in sizes.items()}
        prefix = SavedPrefix(tokens, _copy(file, state_size), checkpoints)
    if checksum != _checksum(path.name, len(tokens), _body(prefix)):
        raise ValueError(path)
    return prefix


def _copy(file: BufferedReader, size: int) -> memoryview:
    # numpy asks for huge pages, which are filled much sooner than those of `bytes`.
    buffer = np.empty(size, np.uint8).data
    return buffer[: file.readinto(buffer)]


def _read_contents(file: BinaryIO, file_size: int) -> Contents:
    def take(size: int) -> bytes:
        if file.tell() + size > file_size:
            raise ValueError(file.name)
        return file.read(size)

    magic, count, checksum = _HEADER.unpack(take(_HEADER.size))
    if magic not in (_PLAIN, _WITH_CHECKPOINTS):
        raise ValueError(file.name)
    tokens = array("q", take(_ID_BYTES * count)).tolist()
    (rows,) = _COUNT.unpack(take(_COUNT.size)) if magic == _WITH_CHECKPOINTS else (0,)
    return Contents(tokens, dict(_ROW.iter_unpack(take(_ROW.size * rows))), checksum)


def _checksum(name: str, count: int, body: Iterable[Chunk]) -> int:
    # The length fixes where the tokens end.
    checksum = zlib.crc32(f"{name} {_ID_BYTES * count}".encode())
    for chunk in body:
        checksum = zlib.crc32(chunk, checksum)
    return checksum
