"""The list of models that were pulled through a server, and that it serves after a restart too."""

import fcntl
import json
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from app.config.files import read_text
from app.core.errors import ConfigError, SourceError
from app.hub.cache import Cache, CacheEntry, write_json
from app.hub.holds import is_held
from app.hub.sources import DEFAULT_REVISION, HubSource, parse_hub


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    """A `HubSource` as it is stored. Its fields are a released format."""

    repository: str
    selector: str = ""
    revision: str = DEFAULT_REVISION


class PulledModels:
    """The cache's pulled.json. It lists each spelling by which a model was pulled, oldest first."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._path = cache.folder / "pulled.json"

    def sources(self) -> list[HubSource]:
        """Raises a `ConfigError` if the list cannot be read, so that nothing overwrites it."""
        # Unlike Path's, this check takes a cache that cannot be searched as absent.
        if not os.path.exists(self._path):  # noqa: PTH110
            return []
        try:
            records = msgspec.convert(json.loads(read_text(self._path)), list[_Record])
            sources = [HubSource(*msgspec.structs.astuple(record)) for record in records]
            for source in sources:
                if parse_hub(source.uri) != source:
                    raise ValueError(f"{str(source)!r} is not a Hub repository")
        except ValueError as error:
            raise ConfigError(
                f"{self._path} has a mistake: {error}. Mend it, or delete it and pull its "
                "models again."
            ) from None
        return sources

    def identity(self, source: HubSource) -> Hashable:
        """A value that is the same for every spelling of one cached model."""
        variant = next((entry.variant for entry in self._entries(source)), source.selector)
        return _folded(replace(source, selector=variant))

    def add(self, source: HubSource) -> None:
        with self._locked() as sources:
            if _folded(source) not in map(_folded, sources):
                write_json(self._path, [*sources, source])

    def forget_deleted(self) -> None:
        """Without this, the next start would serve, and so download, what `corral rm` deleted."""
        if self._path.exists():
            with self._locked() as sources:
                write_json(self._path, [each for each in sources if self._entries(each)])

    def delete(self, source: HubSource) -> list[str]:
        """Forget every spelling of a model, and delete its files unless something else needs them.

        Returns the sources of what was deleted, as `corral list` shows them. If it raises, it has
        changed nothing.
        """
        repo = self._cache.repo(source)
        with self._locked() as sources, repo.locked():
            others = [each for each in sources if self.identity(each) != self.identity(source)]
            needed = [entry for other in others for entry in self._entries(other)]
            unused = [e for e in self._entries(source) if e not in needed and not is_held(repo, e)]
            write_json(self._path, others)
            try:
                if unused:
                    repo.keep([entry for entry in repo.entries() if entry not in unused])
            except OSError:
                write_json(self._path, sources)
                raise
        return [entry.source for entry in unused]

    def _entries(self, source: HubSource) -> list[CacheEntry]:
        entries = self._cache.repo(source).entries()
        return [entry for entry in entries if entry.matches(source.selector, source.revision)]

    @contextmanager
    def _locked(self) -> Iterator[list[HubSource]]:
        """Servers may share a cache, so the list is read and replaced under a lock."""
        try:
            with self._path.with_suffix(".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield self.sources()
        except OSError as error:
            raise SourceError(
                f"The cache at {self._cache.folder} could not be written: {error.strerror}. "
                "Make room or give access there, or set hub.cache_dir."
            ) from error


def _folded(source: HubSource) -> HubSource:
    """Letter case counts only in a revision."""
    return HubSource(source.repository.casefold(), source.selector.casefold(), source.revision)
