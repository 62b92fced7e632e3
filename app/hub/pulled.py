"""The list of models that were pulled through a server, and that it serves after a restart too."""

import fcntl
import logging
from collections.abc import Callable, Collection

import msgspec

from app.core.errors import SourceError
from app.hub.cache import Cache, CacheEntry, partial_path, publish
from app.hub.sources import HubSource

logger = logging.getLogger(__name__)


class PulledModels:
    """The cache's pulled.json: a list of `HubSource`s, whose fields are thus a released format."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._path = cache.folder / "pulled.json"

    def sources(self) -> list[HubSource]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[HubSource])
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, msgspec.DecodeError) as error:
            logger.warning("%s cannot be read (%s). Pull its models again.", self._path, error)
            return []

    def add(self, source: HubSource) -> None:
        self._edit(lambda sources: list(dict.fromkeys([*sources, source])))

    def forget(self, source: HubSource) -> None:
        self._edit(lambda sources: [each for each in sources if each != source])

    def forget_deleted(self) -> None:
        """Without this, the next start would serve, and so download, what `corral rm` deleted."""
        if self._path.exists():
            self._edit(lambda sources: [each for each in sources if self._entries(each)])

    def delete_files(self, source: HubSource, in_use: Collection[HubSource]) -> list[str]:
        """Delete the cached copy, unless `in_use` or another pulled model names it too.

        Returns the sources of what was deleted, as `corral list` shows them.
        """
        repo = self._cache.repo(source)
        try:
            with repo.locked(wait=False):
                others = (*in_use, *self.sources())
                needed = [entry for other in others for entry in self._entries(other)]
                unused = [entry for entry in self._entries(source) if entry not in needed]
                if unused:
                    repo.keep([entry for entry in repo.entries() if entry not in unused])
        except OSError as error:
            raise SourceError(f"{source} could not be removed: {error}.") from error
        return [entry.source for entry in unused]

    def _entries(self, source: HubSource) -> list[CacheEntry]:
        entries = self._cache.repo(source).entries()
        return [entry for entry in entries if entry.matches(source.selector, source.revision)]

    def _edit(self, change: Callable[[list[HubSource]], list[HubSource]]) -> None:
        """Servers may share a cache, so the list is read and replaced under a lock."""
        partial = partial_path(self._path)
        try:
            with self._path.with_suffix(".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    partial.write_bytes(msgspec.json.encode(change(self.sources())))
                    publish(partial, self._path)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            raise SourceError(
                f"{self._path} could not be written: {error.strerror}. "
                "Make room or give access there, or set hub.cache_dir."
            ) from error
