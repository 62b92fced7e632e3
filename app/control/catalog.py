"""Decides which models the pool serves: the configured, the pulled, and those in served folders."""

import asyncio
import logging
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from app.config.model import ModelSettings
from app.config.settings import Settings
from app.control.folders import ServedFolders
from app.core.errors import ConfigError, ModelNotFoundError
from app.hub.sources import HubSource, parse_hub
from app.hub.store import Hub
from app.pool.names import Names
from app.pool.pool import Pool

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Changes:
    """The names of the models, or of the keys, that an update added, changed and removed."""

    added: list[str]
    changed: list[str]
    removed: list[str]

    @classmethod
    def between(cls, before: Mapping[str, object], after: Mapping[str, object]) -> Self:
        return cls(
            added=[name for name in after if name not in before],
            changed=[name for name, each in after.items() if before.get(name, each) != each],
            removed=[name for name in before if name not in after],
        )


class Catalog:
    """The only caller of `Pool.configure`. A configured name wins over any other."""

    def __init__(self, pool: Pool, hub: Hub, settings: Settings, folders: ServedFolders) -> None:
        self.settings = settings
        self.models = settings.models
        # Of the start, or of the last reload, pull, delete or change in a served folder.
        self.updated_at = time.time()
        self._pool = pool
        self._hub = hub
        self._folders = folders
        self._pulled: list[HubSource] = []
        # The pulled models that are being deleted, which a reload must not bring back meanwhile.
        self._withheld: list[Hashable] = []
        # A source by which each model was pulled, by the model's id.
        self._pulled_as: dict[str, HubSource] = {}
        self._scan: asyncio.Task[None] | None = None
        if folders.paths:
            pool.scan = self.refresh
        try:
            self._pulled = hub.pulled.sources()
        except ConfigError as error:
            logger.error("No pulled model is served. %s", error)
        if self._pulled:
            self._update()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Until this ends, no process deletes a cached model that is served."""
        self._update()
        try:
            yield
        finally:
            self._hub.holds.keep(())

    def configure(self, settings: Settings, pulled: list[HubSource]) -> Changes:
        self.settings, self._pulled = settings, pulled
        return self._update()

    def add_pulled(self, source: HubSource) -> None:
        self._pulled = list(dict.fromkeys([*self._pulled, source]))
        self._update()

    @contextmanager
    def removing(self, source: HubSource) -> Iterator[None]:
        """Stop serving a pulled model, under any spelling. It is served again if this raises."""
        identify = self._hub.pulled.identity
        self._withheld.append(identity := identify(source))
        spellings = [each for each in self._pulled if identify(each) == identity]
        self._update()
        try:
            yield
            self._pulled = [each for each in self._pulled if each not in spellings]
        finally:
            self._withheld.remove(identity)
            self._update()

    def is_being_removed(self, source: HubSource) -> bool:
        return self._hub.pulled.identity(source) in self._withheld

    def pulled(self, model: str) -> HubSource | None:
        """A source by which the model was pulled, unless that is a configured name."""
        return self._pulled_as.get(model)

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

    def _update(self) -> Changes:
        settings, before = self.settings, self.models
        dropped = self._folders.dropped
        models = {name: m for name, m in settings.models.items() if (name, m.source) not in dropped}
        taken = Names(models, None)
        spellings = self._name_pulled(models, taken)
        pulled = {name: ModelSettings(source=each.uri) for name, each in self._pulled_as.items()}
        others = self._folders.models | pulled
        self.models = models | {name: each for name, each in others.items() if name not in taken}
        self._hub.holds.keep(s for each in self.models.values() for s in hub_sources(each))
        changes = Changes.between(before, self.models)
        self.updated_at = time.time()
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
            spellings=spellings,
        )
        return changes

    def _name_pulled(self, configured: Mapping[str, ModelSettings], taken: Names) -> dict[str, str]:
        """Give each cached model one id, and return the ids by every spelling that leads to them.

        The id is that of a configured model that is named after its source, or the first spelling.
        """
        identify = self._hub.pulled.identity
        ids: dict[Hashable, str] = {}
        spellings, self._pulled_as = {}, {}
        for name, settings in configured.items():
            if (own := parse_hub(name)) and own == parse_hub(settings.source):
                spellings[str(own).lower()] = ids.setdefault(identify(own), name)
        for source in self._pulled:
            if str(source) not in taken and (identity := identify(source)) not in self._withheld:
                spellings[str(source).lower()] = model = ids.setdefault(identity, str(source))
                self._pulled_as.setdefault(model, source)
        return spellings


def hub_sources(model: ModelSettings) -> list[HubSource]:
    return list(filter(None, map(parse_hub, model.sources())))
