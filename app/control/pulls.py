"""Pulls models from the Hub into a running server, and deletes them again.

Every rule about who may do that, and to which models, is here, so that all dialects share them.
"""

import asyncio
import ipaddress
import logging
import threading
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from app.control.catalog import Catalog, hub_sources
from app.core.errors import ConfigError, ForbiddenError, InvalidRequestError, SourceError
from app.core.loading import ModelFiles
from app.hub.local import locate
from app.hub.messages import DownloadProgress, Progress, Waiting
from app.hub.sources import HubSource, parse_hub
from app.hub.store import Hub
from app.pool.pool import Pool

logger = logging.getLogger(__name__)

# Each takes a process. Further pulls wait for a place.
_PARALLEL_PULLS = 4
_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class PullProgress:
    """How far a pull has come. The last one has the status "success"."""

    # The id under which the model is served.
    model: str
    status: Literal["starting", "waiting", "downloading", "converting", "success"]
    # The download's bytes. Both are 0 until its size is known.
    completed: int = 0
    total: int = 0
    # With the status "waiting", the pause that the Hub has asked for.
    wait_seconds: float = 0

    def after(self, event: Progress) -> "PullProgress":
        match event:
            case DownloadProgress(done, total):
                return PullProgress(self.model, "downloading", done, total)
            case Waiting(seconds):
                return PullProgress(self.model, "waiting", wait_seconds=seconds)
        return PullProgress(self.model, "converting", self.total, self.total)


class Pulls:
    """Adds Hub models to the cache and the pool, and takes them out of both."""

    def __init__(self, catalog: Catalog, pool: Pool, hub: Hub) -> None:
        self._catalog = catalog
        self._pool = pool
        self._hub = hub
        self._places = asyncio.Semaphore(_PARALLEL_PULLS)
        # The pulls that are running, by repository in lower case.
        self._pulling: Counter[str] = Counter()

    def pull(self, text: str) -> AsyncGenerator[PullProgress, None]:
        """Download or update a model, and serve it. Closing the generator cancels the pull.

        A request that may not be made raises here, and a failed download raises as it is iterated.
        """
        self._require_enabled()
        source = _hub_source(text)
        model = str(source)
        if self._catalog.is_configured(model):
            own = hub_sources(self._pool.resolve(model).settings)
            if source not in own:
                raise _refusal(f"The name {model!r} belongs to a configured model. Rename that.")
        return self._pull(source)

    async def delete(self, name: str) -> list[str]:
        """Stop serving a pulled model, let its requests finish, and delete its files.

        Files that another model or server uses are kept. Returns the sources of the others.
        """
        self._require_enabled()
        try:
            # What would fail later is tried first, so that a refusal unloads nothing.
            await asyncio.to_thread(self._hub.pulled.sources)
        except ConfigError as error:
            raise _not_deleted(name, error) from None
        # Nothing suspends from here until the model is withheld, so no pull can begin between.
        model = self._pool.resolve(name).id
        if not (source := self._catalog.pulled(model)):
            raise _refusal(
                f"The model {model!r} was not pulled, so it is never deleted. "
                "Remove it from the configuration or its folder, or with Ollama's own server."
            )
        try:
            if self._pulling[source.repository.lower()]:
                raise SourceError(f"{source.repository} is being pulled. Try again afterwards.")
            with self._hub.cache.repo(source).between_fetches():
                pass
            # A caller that leaves must not stop it halfway.
            return await asyncio.shield(self._delete(model, source))
        except (SourceError, ConfigError, OSError) as error:
            raise _not_deleted(model, error) from None

    async def _delete(self, model: str, source: HubSource) -> list[str]:
        with self._catalog.removing(source):
            await self._pool.wait_for_removal(model)
            return await asyncio.to_thread(self._hub.pulled.delete, source)

    async def unfinished(self) -> dict[str, int]:
        """The bytes that interrupted downloads have left, by repository."""

        def look() -> dict[str, int]:
            return {
                repo.origin: size
                for repo in self._hub.cache.repos()
                if (size := repo.unfinished_bytes()) and parse_hub(repo.origin) and repo.is_idle()
            }

        return await asyncio.to_thread(look)

    async def delete_unfinished(self, text: str) -> list[str]:
        """Delete what a repository's interrupted downloads have left, and keep its whole models."""
        self._require_enabled()
        repo = self._hub.cache.repo(source := _hub_source(text))
        if not await asyncio.to_thread(repo.unfinished_bytes):
            raise _refusal(f"{source.repository} has no unfinished download.")
        try:
            await asyncio.to_thread(repo.discard_unfinished)
        except (SourceError, OSError) as error:
            raise _not_deleted(text, error) from None
        return [source.repository]

    def why_disabled(self) -> str | None:
        server = self._catalog.settings.server
        if server.admin_key or _is_loopback(server.host):
            return None
        return (
            f"Models cannot be pulled or deleted, because the server listens on {server.host} "
            "and has no admin key. Set server.admin_key."
        )

    def _require_enabled(self) -> None:
        if reason := self.why_disabled():
            raise ForbiddenError(reason)

    async def _pull(self, source: HubSource) -> AsyncGenerator[PullProgress, None]:
        repository = source.repository.lower()
        if self._catalog.is_being_removed(source):
            raise _refusal(f"{source} is being deleted. Try again afterwards.")
        self._pulling[repository] += 1
        try:
            # The list is read first, so that a mistake in it costs no download.
            await asyncio.to_thread(self._hub.pulled.sources)
            yield (last := PullProgress(str(source), "starting"))
            async with self._places, aclosing(self._download(source)) as download:
                async for last in download:
                    yield last
            # A pull that is cancelled from here on is complete, so it must be served too.
            model = await asyncio.shield(self._serve(source))
        except (SourceError, ConfigError) as error:
            logger.warning("%s was not pulled: %s", source, error)
            raise InvalidRequestError(error.message, param="model", code="pull_failed") from None
        finally:
            self._pulling -= Counter([repository])
        yield PullProgress(model, "success", last.total, last.total)

    async def _download(self, source: HubSource) -> AsyncGenerator[PullProgress, None]:
        latest = sent = PullProgress(str(source), "starting")

        def report(event: Progress) -> None:
            nonlocal latest
            latest = latest.after(event)

        before = await self._cached_files(source)
        # A download can take hours, and requests need the event loop's few threads.
        thread, cancelled = ThreadPoolExecutor(1, "pull"), threading.Event()
        fetch = asyncio.wrap_future(
            thread.submit(
                self._hub.fetch, source.uri, report=report, cancelled=cancelled, refresh=True
            )
        )
        try:
            # The download may end while a slow reader still holds up an earlier report.
            while not fetch.done() or latest != sent:
                await asyncio.wait([fetch], timeout=_PROGRESS_SECONDS)
                if latest != sent:
                    yield (sent := latest)
            fetch.result()
        finally:
            cancelled.set()
            fetch.cancel()
            thread.shutdown(wait=False)
        # Models are compared by their files, since a source has many spellings.
        for (model, used), files in (await self._cached_files(source)).items():
            if before.get((model, used)) not in (None, files) and model in self._catalog.models:
                self._pool.renew(model, f"a newer {used} was pulled")

    async def _cached_files(
        self, pulled: HubSource
    ) -> dict[tuple[str, HubSource], ModelFiles | None]:
        """Those of the served models that use the same repository."""
        uses = [
            (model, source)
            for model, settings in self._catalog.models.items()
            for source in hub_sources(settings)
            if source.repository.lower() == pulled.repository.lower()
        ]
        return await asyncio.to_thread(
            lambda: {use: locate(use[1], self._hub.cache) for use in uses}
        )

    async def _serve(self, source: HubSource) -> str:
        """Returns the model's id, which is an earlier spelling if it has been pulled before."""
        if not self._catalog.is_configured(str(source)):
            await asyncio.to_thread(self._hub.pulled.add, source)
            self._catalog.add_pulled(source)
        return self._pool.resolve(str(source)).id


def _hub_source(text: str) -> HubSource:
    if source := parse_hub(text):
        return source
    raise _refusal(
        "Only a Hub repository can be pulled, never a path. Give owner/repo[:QUANT or FILE]"
        "[@REVISION], such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _not_deleted(model: str, error: Exception) -> InvalidRequestError:
    message = f"{model} was not deleted. {error}"
    return InvalidRequestError(message, param="model", code="delete_failed")


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="model")
