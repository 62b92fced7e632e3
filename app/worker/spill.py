"""Prefixes on disk, so that a conversation outlives its cells and its worker.

An entry is one file: a header, the token ids, then llama.cpp's state. Its name begins with a
key for everything that the state depends on. Anything unexpected is a miss.
"""

import hashlib
import logging
import os
import struct
import tempfile
import zlib
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from app.core.loading import SpillStore
from app.engine.kv.prefix_tree import common_length

_log = logging.getLogger(__name__)

_MAGIC = b"CORRALK1"
# Magic, token count, and a checksum of the name, the tokens and the state.
_HEADER = struct.Struct("<8sII")
_SUFFIX = ".kv"
# States wait in memory for the disk. Beyond this many, a prefix is dropped instead.
_MAX_PENDING = 4
# Every entry's tokens stay in memory and are searched at admission, however small its state is.
_MAX_FILES = 256


class DiskStore:
    """The engine's `PrefixStore`: one file for each prefix, in a folder of bounded size."""

    def __init__(self, store: SpillStore, model_key: str, *, rewinds: bool) -> None:
        self._directory = Path(store.directory)
        self._max_bytes = store.max_bytes
        # Memory that cannot rewind can use an entry only whole.
        self._rewinds = rewinds
        self._writer = ThreadPoolExecutor(1, "spill")
        self._pending: dict[Path, Future[None]] = {}
        # The tokens of each entry, by the key of its namespace.
        self._entries: dict[str, dict[Path, list[int]]] = {}
        self._model_key = model_key
        # Cleared at shutdown, when no stream would be kept waiting.
        self.may_drop = True
        self._read_index()

    def coverage(self, namespace: str, tokens: list[int]) -> int:
        return self._best(namespace, tokens)[1]

    def take(self, namespace: str, tokens: list[int]) -> tuple[list[int], memoryview] | None:
        path, _ = self._best(namespace, tokens)
        if path is None:
            return None
        if path in self._pending:
            self._pending[path].result()
        entries = self._entries[_digest(namespace)]
        try:
            state = _read_state(path, entries[path])
            path.touch()
        except (OSError, ValueError, struct.error):
            del entries[path]
            _remove(path)
            return None
        return entries[path], state

    def put(self, namespace: str, tokens: list[int], save: Callable[[], memoryview]) -> None:
        self._pending = {path: write for path, write in self._pending.items() if not write.done()}
        if len(self._pending) >= _MAX_PENDING:
            if self.may_drop:
                return
            next(iter(self._pending.values())).result()
        state = save()
        if not 0 < len(state) <= self._max_bytes:
            return
        self._forget_removed()
        ids = array("q", tokens).tobytes()
        name = f"{self._model_key}-{_digest(namespace)}-{hashlib.sha256(ids).hexdigest()[:32]}"
        path = self._directory / f"{name}{_SUFFIX}"
        self._entries.setdefault(_digest(namespace), {})[path] = tokens
        self._pending[path] = self._writer.submit(self._write, path, len(tokens), ids, state)

    def close(self) -> None:
        self._writer.shutdown()

    def _best(self, namespace: str, tokens: list[int]) -> tuple[Path | None, int]:
        best: tuple[Path | None, int] = (None, 0)
        for path, stored in self._entries.get(_digest(namespace), {}).items():
            common = common_length(stored, tokens)
            if common > best[1] and (self._rewinds or common == len(stored)):
                best = (path, common)
        return best

    def _read_index(self) -> None:
        for path in self._directory.glob(f"{self._model_key}-*{_SUFFIX}"):
            try:
                with path.open("rb") as file:
                    magic, count, _ = _HEADER.unpack(file.read(_HEADER.size))
                    if magic != _MAGIC or 8 * count > path.stat().st_size:
                        raise ValueError(path)
                    tokens = array("q", file.read(8 * count)).tolist()
            except (OSError, ValueError, struct.error):
                _remove(path)
            else:
                self._entries.setdefault(path.name.split("-")[1], {})[path] = tokens

    def _forget_removed(self) -> None:
        """Any worker may remove entries to stay under the cap."""
        present = {*self._directory.glob(f"*{_SUFFIX}"), *self._pending}
        kept = {
            key: {path: tokens for path, tokens in entries.items() if path in present}
            for key, entries in self._entries.items()
        }
        self._entries = {key: entries for key, entries in kept.items() if entries}

    def _write(self, path: Path, count: int, ids: bytes, state: memoryview) -> None:
        header = _HEADER.pack(_MAGIC, count, _checksum(path, ids, state))
        partial = None
        try:
            if not self._make_room(len(header) + len(ids) + len(state)):
                return
            # Created for its owner only, since it holds a user's prompt.
            descriptor, partial = tempfile.mkstemp(dir=self._directory, suffix=f"{_SUFFIX}.part")
            with os.fdopen(descriptor, "wb") as file:
                file.writelines((header, ids, state))
            Path(partial).replace(path)
        except OSError as error:
            _log.warning("A prefix could not be saved in %s: %s", self._directory, error.strerror)
            if partial:
                _remove(Path(partial))

    def _make_room(self, size: int) -> bool:
        """Remove the least recently used files, whichever model's they are."""
        files = []
        for path in self._directory.glob(f"*{_SUFFIX}*"):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        if size > self._max_bytes:
            return False
        excess = size + sum(each for _, each, _ in files) - self._max_bytes
        for removed, (_, each, path) in enumerate(sorted(files)):
            if excess <= 0 and len(files) - removed < _MAX_FILES:
                break
            _remove(path)
            excess -= each
        return True


def _read_state(path: Path, tokens: list[int]) -> memoryview:
    data = memoryview(path.read_bytes())
    _, _, checksum = _HEADER.unpack_from(data)
    state = data[_HEADER.size + 8 * len(tokens) :]
    if checksum != _checksum(path, array("q", tokens).tobytes(), state):
        raise ValueError(path)
    return state


def _checksum(path: Path, ids: bytes, state: memoryview) -> int:
    # The length fixes where the tokens end and the state begins.
    return zlib.crc32(state, zlib.crc32(f"{path.name} {len(ids)}".encode() + ids))


def _digest(namespace: str) -> str:
    return hashlib.sha256(namespace.encode()).hexdigest()[:32]


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
