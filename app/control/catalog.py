"""Decides which models the pool serves: the configured, the pulled, and those in served folders."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from app.config.model import ModelSettings
from app.config.settings import Settings
from app.control.folders import ServedFolders
from app.core.errors import ModelNotFoundError
from app.hub.sources import HubSource
from app.hub.store import Hub
from app.pool.names import Names
from app.pool.pool import Pool

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelChanges:
    """The ids of the models that an update added, changed and removed."""

    added: list[str]
    changed: list[str]
    removed: list[str]


class Catalog:
    """The only caller of `Pool.configure`. A configured name wins over any other."""

    def __init__(self, pool: Pool, hub: Hub, settings: Settings, folders: ServedFolders) -> None:
        self.settings = settings
        self.models = settings.models
        self._pool = pool
        self._hub = hub
        self._folders = folders
        self._pulled: dict[str, HubSource] = {}
        self._scan: asyncio.Task[None] | None = None
        if folders.paths:
            pool.refresh = self.refresh
        if pulled := hub.pulled.sources():
            self.set_pulled(pulled)
            self._update()

    def configure(self, settings: Settings) -> ModelChanges:
        self.settings = settings
        return self._update()

    def set_pulled(self, sources: Iterable[HubSource]) -> None:
        """The pool is told at the next `configure`, so that a reload is one change."""
        self._pulled = {str(source): source for source in sources}

    def add_pulled(self, source: HubSource) -> None:
        self._pulled[str(source)] = source
        self._update()

    def remove_pulled(self, source: HubSource) -> None:
        self._pulled.pop(str(source), None)
        self._update()

    def pulled(self, model: str) -> HubSource | None:
        """The source of a model that is served only because it was pulled."""
        return None if self.is_configured(model) else self._pulled.get(model)

    def is_configured(self, name: str) -> bool:
        return name in Names(self.settings.models, None)

    async def refresh(self, name: str | None = None) -> None:
        """Scan the served folders, unless `name` is a model whose file is where it was."""
        if not self._folders.paths or (name and self._is_in_place(name)):
            return
        # Callers share a scan, so that a flood of unknown names costs one at a time.
        if not self._scan or self._scan.done():
            self._scan = asyncio.create_task(self._scan_folders())
        await asyncio.shield(self._scan)
        if name and (why := self._folders.refused.get(name)) and name not in self._pool.names():
            raise ModelNotFoundError(f"The model {name!r} is not served yet. {why}", param="model")

    def _is_in_place(self, name: str) -> bool:
        try:
            in_folder = self._folders.models.get(self._pool.resolve(name).id)
        except ModelNotFoundError:
            return False
        return in_folder is None or Path(in_folder.source).exists()

    async def _scan_folders(self) -> None:
        if await self._folders.scan(self._hub.cache):
            self._update()

    def _update(self) -> ModelChanges:
        settings, before = self.settings, self.models
        dropped = self._folders.dropped
        models = {name: m for name, m in settings.models.items() if (name, m.source) not in dropped}
        taken = Names(models, None)
        pulled = {name: ModelSettings(source=source.uri) for name, source in self._pulled.items()}
        others = self._folders.models | pulled
        self.models = models | {name: each for name, each in others.items() if name not in taken}
        changes = ModelChanges(
            added=[name for name in self.models if name not in before],
            changed=[name for name, each in self.models.items() if before.get(name, each) != each],
            removed=[name for name in before if name not in self.models],
        )
        for verb, names in (
            ("Added", changes.added), ("Changed", changes.changed), ("Removed", changes.removed),
        ):  # fmt: skip
            if names:
                logger.info("%s %s", verb, ", ".join(names))
        limits = settings.limits
        self._pool.configure(
            settings.pool,
            self.models,
            queue_depth=limits.queue_depth,
            reader_buffer=limits.reader_buffer,
        )
        return changes
