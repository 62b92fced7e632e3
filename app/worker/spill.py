"""Prefixes on disk, so that a conversation outlives its cells and its worker.

An entry is one file. Its name begins with a key for everything that the state depends on, and ends
with its owner, if it has one. Its modification time is when the conversation was last used.
Anything unexpected is a miss.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from app.core.jobs import split_namespace
from app.core.loading import SpillStore
from app.engine.kv.prefix_tree import common_length
from app.engine.kv.store import SavedPrefix
from app.pool.hardware.host import host_memory
from app.worker import spill_file

_log = logging.getLogger(__name__)

_SUFFIX = ".kv"
# States on their way to or from the disk take at most this share of free memory.
_MEMORY_SHARE = 0.75
# Every entry's tokens stay in memory and are searched at admission, however small its state is.
_MAX_FILES = 256
# The store leaves this share of its disk free, or this many bytes if that is less.
_RESERVE_SHARE = 0.1
_MAX_RESERVE = 2**32
# An entry replaces an earlier one of its conversation if it lacks only a tail as short as this.
_MAX_LOST_TAIL = 128


@dataclass(slots=True, eq=False)
class _Entry:
    """A file of this model's, which may still be waiting for the writer's thread."""

    path: Path
    namespace_key: str
    tokens: list[int]
    checkpoints: Collection[int]
    unwritten: SavedPrefix | None = None


class DiskStore:
    """The engine's `PrefixStore`: one file for each prefix, in a folder of bounded size.

    Checksums, reads, writes and removals run on its own threads, and not on the engine's.
    """

    def __init__(self, store: SpillStore, model_key: str, *, rewinds: bool) -> None:
        self._store = store
        self._directory = Path(store.directory)
        # Memory that cannot rewind can use an entry only whole, or up to one of its checkpoints.
        self._rewinds = rewinds
        self._writer = ThreadPoolExecutor(1, "spill")
        self._reader = ThreadPoolExecutor(1, "restore")
        # The bytes that each unfinished write holds in memory.
        self._pending: dict[Future[None], int] = {}
        self._reading: tuple[_Entry, Future[SavedPrefix | None]] | None = None
        self._taken: _Entry | None = None
        # The threads remove entries, so this is copied before it is searched.
        self._entries: set[_Entry] = set()
        self._model_key = model_key
        # Cleared at shutdown, when no stream would be kept waiting.
        self.may_drop = True
        self._read_index()

    def coverage(self, namespace: str, tokens: list[int]) -> int:
        return self._best(namespace, tokens)[1]

    def common_prefix(self, namespace: str, tokens: list[int]) -> int:
        return max((common_length(e.tokens, tokens) for e in self._within(namespace)), default=0)

    def prefetch(self, namespace: str, tokens: list[int]) -> bool:
        entry, _ = self._best(namespace, tokens)
        return entry is None or self._start_reading(entry).done()

    def cancel_prefetch(self) -> None:
        self._reading = None

    def take(self, namespace: str, tokens: list[int]) -> SavedPrefix | None:
        prefix = None
        while entry := self._best(namespace, tokens)[0]:
            prefix = self._start_reading(entry).result()
            # A file that was replaced or damaged has left the index, and the next best may serve.
            if prefix or entry in self._entries:
                break
        self._reading, self._taken = None, entry
        return prefix

    def drop_last_taken(self) -> None:
        if self._taken:
            self._entries.discard(self._taken)
            self._writer.submit(_remove, self._taken.path)

    def put(
        self, namespace: str, size: int, last_use: int, save: Callable[[], SavedPrefix]
    ) -> None:
        owner, salt = split_namespace(namespace)
        if self._is_revoked(owner):
            return
        if size > self._store.max_bytes:
            _log.warning("A prefix of %d MiB was not saved. Raise pool.spill_size.", size >> 20)
            return
        if not self._wait_for_memory(size):
            return
        prefix = save()
        if not prefix.state:
            return
        key, tokens = _digest(salt.encode()), _digest(array("q", prefix.tokens).tobytes())
        name = "-".join(filter(None, [self._model_key, key, tokens, owner])) + _SUFFIX
        entry = _Entry(self._directory / name, key, prefix.tokens, [*prefix.checkpoints], prefix)
        replaced = [old for old in self._within(namespace) if self._replaces(entry, old)]
        self._entries.add(entry)
        self._pending[self._writer.submit(self._write, entry, owner, last_use, replaced)] = size

    def close(self) -> None:
        self._reader.shutdown()
        self._writer.shutdown()

    def _within(self, namespace: str) -> list[_Entry]:
        key = _digest(split_namespace(namespace)[1].encode())
        return [entry for entry in self._entries.copy() if entry.namespace_key == key]

    def _is_revoked(self, owner: str) -> bool:
        return bool(owner) and self._store.revocation(owner).exists()

    def _best(self, namespace: str, tokens: list[int]) -> tuple[_Entry | None, int]:
        reaches = ((entry, self._reach(entry, tokens)) for entry in self._within(namespace))
        # Among equals the shortest wins, since it is the quickest to read.
        best = max(reaches, key=lambda each: (each[1], -len(each[0].tokens)), default=None)
        return best if best and best[1] else (None, 0)

    def _reach(self, entry: _Entry, tokens: list[int]) -> int:
        common = common_length(entry.tokens, tokens)
        if self._rewinds or common == len(entry.tokens):
            return common
        return max((length for length in entry.checkpoints if length <= common), default=0)

    def _replaces(self, new: _Entry, old: _Entry) -> bool:
        lost = len(old.tokens) - self._reach(new, old.tokens)
        return lost <= min(_MAX_LOST_TAIL, len(old.tokens) // 8)

    def _wait_for_memory(self, size: int) -> bool:
        """Whether a state of this size may join those that wait for the disk."""
        while True:
            self._pending = {
                write: held for write, held in self._pending.items() if not write.done()
            }
            held = sum(self._pending.values())
            if held + size <= _MEMORY_SHARE * (held + host_memory().free):
                return True
            if self.may_drop or not self._pending:
                _log.warning("A prefix of %d MiB was not saved: host memory is short.", size >> 20)
                return False
            next(iter(self._pending)).result()

    def _read_index(self) -> None:
        for path in self._directory.glob(f"{self._model_key}-*{_SUFFIX}"):
            try:
                tokens, checkpoints, _ = spill_file.read_contents(path)
            except (OSError, ValueError):
                _remove(path)
            else:
                self._entries.add(_Entry(path, path.name.split("-")[1], tokens, checkpoints))

    def _start_reading(self, entry: _Entry) -> Future[SavedPrefix | None]:
        if not self._reading or self._reading[0] is not entry:
            self._reading = entry, self._reader.submit(self._read, entry)
        return self._reading[1]

    def _read(self, entry: _Entry) -> SavedPrefix | None:
        if prefix := entry.unwritten:
            return prefix
        try:
            if (size := entry.path.stat().st_size) > _MEMORY_SHARE * host_memory().free:
                _log.warning("A prefix of %d MiB was not read: host memory is short.", size >> 20)
                return None
            prefix = spill_file.read(entry.path)
            _set_last_use(entry.path, time.time_ns())
        except (OSError, ValueError):
            self._entries.discard(entry)
            _remove(entry.path)
            return None
        return prefix

    def _write(self, entry: _Entry, owner: str, last_use: int, replaced: list[_Entry]) -> None:
        assert entry.unwritten
        chunks = spill_file.encode(entry.path.name, entry.unwritten)
        partial = None
        try:
            if self._make_room(sum(map(len, chunks)), last_use, {old.path for old in replaced}):
                self._entries.difference_update(replaced)
                # Created for its owner only, since it holds a user's prompt.
                descriptor, partial = tempfile.mkstemp(f"{_SUFFIX}.part", dir=self._directory)
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines(chunks)
                _set_last_use(Path(partial).replace(entry.path), last_use)
                # The front may have removed the owner's files while this one was written.
                if self._is_revoked(owner):
                    _remove(entry.path)
        except OSError as error:
            _log.warning("A prefix could not be saved in %s: %s", self._directory, error.strerror)
            if partial:
                _remove(Path(partial))
        entry.unwritten = None
        # Any worker may have removed entries to stay under the cap.
        for each in self._entries.copy():
            if not each.unwritten and not each.path.exists():
                self._entries.discard(each)

    def _make_room(self, size: int, last_use: int, replaced: set[Path]) -> bool:
        """Remove the replaced files, and then those of any model that were used less recently."""
        files = []
        for path in self._directory.glob(f"*{_SUFFIX}*"):
            with suppress(OSError):
                status = path.stat()
                files.append((-1 if path in replaced else status.st_mtime_ns, status.st_size, path))
        used, disk = sum(each for _, each, _ in files), shutil.disk_usage(self._directory)
        reserve = min(_RESERVE_SHARE * disk.total, _MAX_RESERVE)
        room = min(self._store.max_bytes, used + disk.free - reserve)
        if size > room:
            _log.warning("A prefix of %d MiB does not fit in %s.", size >> 20, self._directory)
            return False
        victims: list[Path] = []
        for modified, each, path in sorted(files):
            if modified >= 0 and used + size <= room and len(files) - len(victims) < _MAX_FILES:
                break
            if modified > last_use:
                return False
            victims.append(path)
            used -= each
        for path in victims:
            _remove(path)
        return True


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _set_last_use(path: Path, nanoseconds: int) -> None:
    os.utime(path, ns=(nanoseconds, nanoseconds))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
