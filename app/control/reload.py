"""Rereads the settings of a running server, and applies all of the change or none of it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from app.chat.formats.choice import check_formats
from app.chat.templates.sandbox import check_syntax
from app.config.files import read_text
from app.config.model import ModelSettings
from app.config.settings import Settings, without_restart
from app.control.catalog import Catalog, Changes
from app.core.errors import ConfigError, InvalidRequestError, ModelLoadError, SourceError
from app.hub.sources import parse
from app.hub.store import Hub
from app.metrics.reloads import ReloadMetrics
from app.pool.pool import Pool
from app.pool.sources import Fetcher

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Reloaded:
    """What a reload did."""

    models: Changes
    # A key has changed if its secret or its limits have.
    keys: Changes
    # The other settings that now have new values.
    settings: list[str]
    # The settings that differ in the file, but keep their old values until a restart.
    needs_restart: list[str]


@dataclass(frozen=True, slots=True)
class ReloadStatus:
    """How the running settings differ from the file, as of the last reload."""

    # Why the last reload changed nothing, if it was refused.
    error: str | None = None
    needs_restart: tuple[str, ...] = ()


class Reloader:
    """Runs one reload at a time, for SIGHUP and `POST /admin/reload` alike."""

    def __init__(
        self,
        read: Callable[[Settings], Settings],
        adopt: Callable[[Settings], Changes],
        catalog: Catalog,
        pool: Pool,
        hub: Hub,
        metrics: ReloadMetrics,
    ) -> None:
        """`read` is given the running settings, and returns the new ones.

        `adopt` hands them to everything but the pool, and says which keys have changed. It may
        raise, if it has changed nothing.
        """
        self.status = ReloadStatus()
        self._read = read
        self._adopt = adopt
        self._catalog = catalog
        self._pool = pool
        self._hub = hub
        self._metrics = metrics
        self._lock = asyncio.Lock()
        self._requested: set[asyncio.Task[None]] = set()

    async def reload(self) -> Reloaded:
        """Raises an `InvalidRequestError` that says what is wrong, if nothing was changed."""
        async with self._lock:
            try:
                settings, needs_restart = await self._read_settings()
                await self._require_replacements(settings)
                # Nothing suspends from here on, so no pull can end between the read and its use.
                pulled = self._hub.pulled.sources()
                keys = self._adopt(settings)
            except ConfigError as error:
                message = f"The reload changed nothing. {error.message}"
                code = error.code or "invalid_config"
                logger.error("%s", message)
                self._metrics.refused(code)
                self.status = replace(self.status, error=message)
                raise InvalidRequestError(message, code=code) from None
            changed = _changed_settings(self._catalog.settings, settings)
            models = self._catalog.configure(settings, pulled)
        self._metrics.applied(needs_restart)
        self.status = ReloadStatus(needs_restart=tuple(needs_restart))
        logger.info("Reloaded the configuration")
        if needs_restart:
            logger.warning("These take effect only after a restart: %s", ", ".join(needs_restart))
        return Reloaded(models, keys, changed, needs_restart)

    def reload_soon(self) -> None:
        """For a signal handler. The log and the metrics have the outcome."""
        task = asyncio.create_task(self._reload_quietly())
        self._requested.add(task)
        task.add_done_callback(self._requested.discard)

    async def _reload_quietly(self) -> None:
        with suppress(InvalidRequestError):
            await self.reload()

    async def _read_settings(self) -> tuple[Settings, list[str]]:
        """Revoking a key must not wait for the served folders, so they are scanned only at need."""
        with suppress(ConfigError):
            return await asyncio.to_thread(self._prepare)
        # The file may name a model that has appeared in one since the last scan.
        await self._catalog.refresh()
        return await asyncio.to_thread(self._prepare)

    async def _require_replacements(self, settings: Settings) -> None:
        """A model that works is given up only for files that are there, and can be loaded."""
        for name, model in settings.models.items():
            old = self._catalog.models.get(name, model)
            new = [each for each in model.sources() if each not in old.sources()]
            if not new:
                continue
            try:
                for source in new:
                    await asyncio.to_thread(self._hub.look_up, source)
                if sources := await Fetcher(self._hub, model).local_sources():
                    await asyncio.to_thread(sources.require_written, model)
                    await self._pool.inspect(sources.files)
            except ModelLoadError as error:
                raise ConfigError(f"models.{name}: {error.message}") from None

    def _prepare(self) -> tuple[Settings, list[str]]:
        running = self._catalog.settings
        settings, needs_restart = without_restart(running, self._read(running))
        check_formats(settings.models)
        for name, model in settings.models.items():
            if running.models.get(name) != model:
                _require_files(name, model)
        return settings, needs_restart


def _changed_settings(old: Settings, new: Settings) -> list[str]:
    return [
        f"{section}.{key}"
        for section in ("server", "limits", "pool")
        for key, value in getattr(new, section)
        if value != getattr(getattr(old, section), key)
    ]


def _require_files(name: str, model: ModelSettings) -> None:
    """A mistyped path or template must not cost a model that works."""
    try:
        for source in (*model.sources(), *(str(each.path) for each in model.adapters.values())):
            parse(source)
        file = model.chat_template_file
        if source := read_text(file) if file else model.chat_template or "":
            check_syntax(source)
    except (SourceError, ConfigError) as error:
        raise ConfigError(f"models.{name}: {error.message}") from None
