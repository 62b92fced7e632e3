"""Pulls models from the Hub into a running server, and deletes them again.

Every rule about who may do that, and to which models, is here, so that all dialects share them.
"""

import asyncio
import ipaddress
import logging
import threading
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Literal

from app.config.model import ModelSettings
from app.control.catalog import Catalog
from app.core.errors import ForbiddenError, InvalidRequestError, SourceError
from app.hub.local import locate
from app.hub.sources import HubSource, parse, parse_hub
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
    status: Literal["starting", "downloading", "converting", "success"]
    # The download's bytes. Both are 0 until its size is known.
    completed: int = 0
    total: int = 0


class Pulls:
    """Adds Hub models to the cache and the pool, and takes them out of both."""

    def __init__(self, catalog: Catalog, pool: Pool, hub: Hub) -> None:
        self._catalog = catalog
        self._pool = pool
        self._hub = hub
        self._places = asyncio.Semaphore(_PARALLEL_PULLS)
        # The ids that are being pulled, and those that are being deleted.
        self._pulling: Counter[str] = Counter()
        self._deleting: set[str] = set()

    def pull(self, text: str) -> AsyncGenerator[PullProgress, None]:
        """Download or update a model, and serve it. Closing the generator cancels the pull.

        A request that may not be made raises here, and a failed download raises as it is iterated.
        """
        self._require_enabled()
        source = _hub_source(text)
        model = str(source)
        if self._catalog.is_configured(model):
            own = _hub_sources(self._pool.resolve(model).settings)
            if source not in own:
                raise _refusal(f"The name {model!r} belongs to a configured model. Rename that.")
        return self._pull(source)

    async def delete(self, name: str) -> list[str]:
        """Stop serving a pulled model, let its requests finish, and delete its files.

        Files that another model uses are kept. Returns the sources of those that were deleted.
        """
        self._require_enabled()
        # A model can be named in any way that it could be pulled by.
        typed = None if name in self._pool.names() else parse_hub(name)
        model = self._pool.resolve(str(typed) if typed else name).id
        if not (source := self._catalog.pulled(model)):
            raise _refusal(
                f"The model {model!r} was not pulled, so it is never deleted. "
                "Remove it from the configuration or its folder, or with Ollama's own server."
            )
        self._require_idle(model, self._pulling[model] > 0)
        self._deleting.add(model)
        try:
            await asyncio.to_thread(self._hub.pulled.forget, source)
            self._catalog.remove_pulled(source)
            await self._pool.wait_for_removal(model)
            in_use = [s for each in self._catalog.models.values() for s in _hub_sources(each)]
            return await asyncio.to_thread(self._hub.pulled.delete_files, source, in_use)
        finally:
            self._deleting.remove(model)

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

    def _require_idle(self, model: str, is_busy: bool = False) -> None:
        if is_busy or model in self._deleting:
            raise _refusal(f"{model} is being pulled or deleted. Try again afterwards.")

    async def _pull(self, source: HubSource) -> AsyncGenerator[PullProgress, None]:
        model = str(source)
        self._require_idle(model)
        self._pulling[model] += 1
        try:
            yield (last := PullProgress(model, "starting"))
            async with self._places, aclosing(self._download(source)) as download:
                async for last in download:
                    yield last
            # A pull that is cancelled from here on is complete, so it must be served too.
            await asyncio.shield(self._serve(source))
        finally:
            self._pulling -= Counter([model])
        yield PullProgress(model, "success", last.total, last.total)

    async def _download(self, source: HubSource) -> AsyncGenerator[PullProgress, None]:
        latest: PullProgress | None = None
        sent = latest

        def report(progress: PullProgress) -> None:
            nonlocal latest
            latest = progress

        before = locate(source, self._hub.cache)
        # A download can take hours, and requests need the event loop's few threads.
        thread, cancelled = ThreadPoolExecutor(1, "pull"), threading.Event()
        loop = asyncio.get_running_loop()
        fetch = loop.run_in_executor(thread, self._fetch, source, report, cancelled)
        try:
            while not fetch.done():
                await asyncio.wait([fetch], timeout=_PROGRESS_SECONDS)
                if latest and latest != sent:
                    yield (sent := latest)
            fetch.result()
        finally:
            cancelled.set()
            fetch.cancel()
            thread.shutdown(wait=False)
        if before and before != locate(source, self._hub.cache):
            for model, settings in self._catalog.models.items():
                if source in _hub_sources(settings):
                    self._pool.renew(model, f"a newer {source} was pulled")

    def _fetch(
        self, source: HubSource, report: Callable[[PullProgress], None], cancelled: threading.Event
    ) -> None:
        model, size = str(source), 0

        def downloading(done: int, total: int) -> None:
            nonlocal size
            size = total
            report(PullProgress(model, "downloading", done, total))

        try:
            self._hub.fetch(
                source.uri,
                progress=downloading,
                converting=lambda: report(PullProgress(model, "converting", size, size)),
                cancelled=cancelled,
                refresh=True,
            )
        except SourceError as error:
            logger.warning("%s was not pulled: %s", model, error)
            raise InvalidRequestError(error.message, param="model", code="pull_failed") from None

    async def _serve(self, source: HubSource) -> None:
        if not self._catalog.is_configured(str(source)):
            await asyncio.to_thread(self._hub.pulled.add, source)
            self._catalog.add_pulled(source)


def _hub_source(text: str) -> HubSource:
    if source := parse_hub(text):
        return source
    raise _refusal(
        "Only a Hub repository can be pulled, never a path. Give owner/repo[:QUANT or FILE]"
        "[@REVISION], such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def _hub_sources(model: ModelSettings) -> list[HubSource]:
    found = []
    for text in filter(None, (model.source, model.projector, model.draft_source)):
        with suppress(SourceError):
            if isinstance(source := parse(text), HubSource):
                found.append(source)
    return found


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="model")
