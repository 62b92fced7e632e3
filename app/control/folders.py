"""The folders that were named on the command line, whose models come and go."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path

from app.config.model import ModelSettings
from app.core.errors import CorralError, SourceError
from app.core.loading import ModelFiles
from app.hub.selection import is_gguf
from app.hub.sources import folder_models
from app.hub.store import Hub
from app.pool.files import FileStamps
from app.pool.sources import Sources

logger = logging.getLogger(__name__)

# Some downloaders give a file its full length first, so it must also stay unchanged for this long.
_QUIET_SECONDS = 0.25
# Inspecting a file takes a process, so one that had lain this long before the start is trusted.
_SETTLED_SECONDS = 600.0

Inspect = Callable[[ModelFiles, ModelSettings], Awaitable[None]]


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
        self._started = time.monotonic()
        # The first scan checks these. A folder's only model is preloaded, which reports its fault.
        self._unchecked = {
            name
            for found in folders.values()
            for name, source in found.items()
            if len(found) > 1 and is_gguf(source)
        }
        # The id and source of each model that a folder once held, and holds no more.
        self.dropped: set[tuple[str, str]] = set()
        self._context = context
        # The files that are not whole, by source, as they were when that was found.
        self._refused: dict[str, FileStamps] = {}
        # What was last logged about each source that lacks a file.
        self._incomplete: dict[str, str] = {}

    async def scan(self, hub: Hub, inspect: Inspect) -> bool:
        """Update `models` and `dropped`, and say whether they changed."""
        found = await asyncio.to_thread(self._list)
        present = {source for _, source in found}
        self._refused = {source: at for source, at in self._refused.items() if source in present}
        self._incomplete = {s: why for s, why in self._incomplete.items() if s in present}
        # A model keeps its id, even if a new file of the same name would now change it.
        models = {name: each for name, each in self.models.items() if each.source in present}
        known = {each.source for each in models.values()}
        for name in self._unchecked & models.keys():
            if not await self._was_whole(models[name], hub, inspect):
                del models[name]
        self._unchecked.clear()
        for name, source in found:
            if source not in known and name not in models:
                settings = ModelSettings(source=source, context=self._context)
                if await self._is_whole(settings, hub, inspect):
                    models[name] = settings
        self.dropped = (self.dropped | _identities(self.models)) - _identities(models)
        self.models, before = models, self.models
        return models != before

    async def _was_whole(self, settings: ModelSettings, hub: Hub, inspect: Inspect) -> bool:
        """The same as `_is_whole`, for a model that was there at start-up."""
        with suppress(SourceError):
            files = await asyncio.to_thread(hub.fetch, settings.source)
            age = FileStamps(Sources(files, None), settings).age()
            if age > time.monotonic() - self._started + _SETTLED_SECONDS:
                return True
        return await self._is_whole(settings, hub, inspect)

    def _list(self) -> list[tuple[str, str]]:
        found: list[tuple[str, str]] = []
        for folder in self.paths:
            # A folder that has gone, or cannot be read, holds nothing that could be loaded.
            try:
                found += folder_models(folder).items()
            except SourceError:
                continue
        return found

    async def _is_whole(self, settings: ModelSettings, hub: Hub, inspect: Inspect) -> bool:
        source = settings.source
        if source in self._refused and not self._refused[source].touched():
            return False
        try:
            files = await asyncio.to_thread(hub.fetch, source)
        except SourceError as error:
            # A part of a split model has yet to arrive, or one of Ollama's blobs is missing.
            if self._incomplete.get(source) != error.message:
                logger.warning("%s is not served yet: %s", source, error)
            self._incomplete[source] = error.message
            return False
        stamps = FileStamps(Sources(files, None), settings)
        await asyncio.sleep(_QUIET_SECONDS - min(max(stamps.age(), 0), _QUIET_SECONDS))
        if stamps.touched():
            return False
        try:
            await inspect(files, settings)
        except CorralError as error:
            logger.warning("%s is not served yet: %s", source, error)
            self._refused[source] = stamps
            return False
        return not stamps.touched()


def _identities(models: Mapping[str, ModelSettings]) -> set[tuple[str, str]]:
    return {(name, model.source) for name, model in models.items()}
