"""The folders that were named on the command line, whose models come and go."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from app.config.model import ModelSettings
from app.core.errors import SourceError
from app.hub.cache import Cache
from app.hub.integrity import Writers, require_whole, weight_files
from app.hub.local import locate
from app.hub.selection import is_gguf
from app.hub.sources import LocalSource, folder_models

logger = logging.getLogger(__name__)

# A file's writer may be on another machine, so the file must also stay unchanged for this long.
_QUIET_SECONDS = 0.25
# A large vocabulary takes tens of milliseconds to read past. Once a scan has read this much, it
# lists the other files unread and leaves them to the next. A load checks its files in any case.
_HEADER_BYTES_PER_SCAN = 2**25

# The size and the modification time of each of a model's files.
_Stamps = dict[str, tuple[int, float]]


class ServedFolders:
    """Knows which models the folders hold. It looks only when asked, so an idle server sleeps."""

    def __init__(self, folders: Mapping[Path, Mapping[str, str]], context: int | None) -> None:
        """`folders` has each folder's models at start-up, as sources by id."""
        self.paths = list(folders)
        self.models = {
            name: ModelSettings(source=source, context=context)
            for found in folders.values()
            for name, source in found.items()
        }
        # The id and source of each model that a folder once held, and holds no more.
        self.dropped: set[tuple[str, str]] = set()
        # Why each file that is there is not served, by the id that it would have.
        self.refused: dict[str, str] = {}
        # The sources that need no check. A folder's only model is preloaded, which reports its
        # fault, and Ollama's models were checked against their manifests.
        self._checked = {
            source
            for found in folders.values()
            for source in found.values()
            if len(found) == 1 or not is_gguf(source)
        }
        self._context = context

    async def scan(self, cache: Cache) -> bool:
        """Update `models`, `dropped` and `refused`, and say whether the models changed."""
        models, refused = await asyncio.to_thread(self._look, cache)
        for name, why in refused.items() - self.refused.items():
            logger.warning("%s is not served yet: %s", name, why)
        self.dropped = (self.dropped | _identities(self.models)) - _identities(models)
        self.models, self.refused, before = models, refused, self.models
        return models != before

    def _look(self, cache: Cache) -> tuple[dict[str, ModelSettings], dict[str, str]]:
        found: list[tuple[str, str]] = []
        for folder in self.paths:
            # A folder that has gone, or cannot be read, holds nothing that could be loaded.
            with suppress(SourceError):
                found += folder_models(folder).items()
        present = {source for _, source in found}
        self._checked &= present
        # A model keeps its id, even if a new file of the same name would now change it.
        models = {name: each for name, each in self.models.items() if each.source in present}
        known = {each.source for each in models.values()}
        for name, source in found:
            if source not in known and name not in models:
                models[name] = ModelSettings(source=source, context=self._context)
        unchecked = {
            n: each.source for n, each in models.items() if each.source not in self._checked
        }
        refused = self._check(unchecked, cache)
        return {name: each for name, each in models.items() if name not in refused}, refused

    def _check(self, sources: Mapping[str, str], cache: Cache) -> dict[str, str]:
        """Why each of these models cannot be served, if it cannot."""
        refused: dict[str, str] = {}
        stamps: dict[str, _Stamps] = {}
        for name, source in sources.items():
            try:
                stamps[name] = _stamps(_files_of(source, cache))
            except SourceError as error:
                refused[name] = error.message
        newest = max((at for each in stamps.values() for _, at in each.values()), default=0)
        time.sleep(_QUIET_SECONDS - min(max(time.time() - newest, 0), _QUIET_SECONDS))
        writers, budget = Writers(), _HEADER_BYTES_PER_SCAN
        # The newest files are the likeliest to be unfinished.
        for name in sorted(stamps, key=lambda name: -max(at for _, at in stamps[name].values())):
            paths = list(stamps[name])
            try:
                for path in paths:
                    writers.require_closed(path)
                if _stamps(paths) != stamps[name]:
                    raise SourceError(f"{sources[name]} is still being written.")
                if budget > 0 or name in self.refused:
                    budget -= _require_model(paths)
                    self._checked.add(sources[name])
            except SourceError as error:
                refused[name] = error.message
        return refused


def _files_of(source: str, cache: Cache) -> list[str]:
    files = locate(LocalSource(Path(source)), cache)
    assert files
    return weight_files(files)


def _stamps(paths: list[str]) -> _Stamps:
    try:
        return {path: ((s := Path(path).stat()).st_size, s.st_mtime) for path in paths}
    except OSError as error:
        raise SourceError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _require_model(paths: list[str]) -> int:
    """Returns how many bytes of headers that took."""
    headers = [require_whole(path) for path in paths]
    is_adapter = headers[0].metadata.get("general.type") == "adapter"
    if is_adapter or not any(header.tensors for header in headers):
        raise SourceError(f"{paths[0]} holds only an adapter or a vocabulary, and no model.")
    return sum(header.length for header in headers)


def _identities(models: Mapping[str, ModelSettings]) -> set[tuple[str, str]]:
    return {(name, model.source) for name, model in models.items()}
