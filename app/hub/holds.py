"""Keeps a cached model from being deleted while any server that shares the cache serves it.

A hold is a shared lock on an empty file that is named after a source, so it ends with its server.
"""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from app.hub.cache import Cache, CacheEntry, RepoCache, fingerprint
from app.hub.sources import HubSource


class Holds:
    """One server's holds."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._descriptors: dict[Path, int] = {}

    def keep(self, sources: Iterable[HubSource]) -> None:
        """Hold exactly these sources, whether or not they have been fetched yet."""
        wanted = {_path(self._cache.repo(s), s.selector.casefold(), s.revision) for s in sources}
        for path in self._descriptors.keys() - wanted:
            os.close(self._descriptors.pop(path))
        for path in wanted - self._descriptors.keys():
            # A cache that is mounted read-only must still serve.
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptors[path] = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
                fcntl.flock(self._descriptors[path], fcntl.LOCK_SH)


def is_held(repo: RepoCache, entry: CacheEntry) -> bool:
    for selector in entry.selectors:
        for revision in (entry.revision, entry.commit):
            try:
                with _path(repo, selector, revision).open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except FileNotFoundError:
                continue
            except BlockingIOError:
                return True
    return False


def _path(repo: RepoCache, selector: str, revision: str) -> Path:
    return repo.folder.parent / ".holds" / fingerprint(repo.folder.name, selector, revision)
