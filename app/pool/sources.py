"""Finds, and if need be downloads, every file that one configured model needs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub import integrity, selection
from app.hub.messages import DownloadProgress, Progress, Waiting
from app.hub.store import Hub


@dataclass(frozen=True, slots=True)
class Sources:
    """The local paths of a model, its projector, its MTP head and its draft model."""

    files: ModelFiles
    draft: str | None

    def exist(self) -> bool:
        paths = (self.files.model, self.files.projector, self.files.head, self.draft)
        return all(Path(path).exists() for path in (*paths, *self.files.configs) if path)

    def require_written(self, model: ModelSettings) -> None:
        """Raises a `SourceError` if a file has its full length, but not yet its content."""
        adapters = (str(adapter.path) for adapter in model.adapters.values())
        # A bad MTP head costs only speed, so it never keeps its model from loading.
        paths = filter(None, (self.files.model, self.files.projector, self.draft, *adapters))
        integrity.require_written(part for path in paths for part in selection.numbered_parts(path))

    def model_bytes(self) -> int:
        """The size of the model's file, or of its first part."""
        return Path(self.files.model).stat().st_size


def name_same_weights(a: ModelSettings, b: ModelSettings) -> bool:
    return (a.source, a.projector, a.adapters) == (b.source, b.projector, b.adapters)


def fetch_sources(model: ModelSettings, fetch: Callable[[str], ModelFiles]) -> Sources:
    """Calls `fetch` for each source that the settings name."""

    def companion(source: str | None) -> str | None:
        return fetch(source).model if source else None

    files = fetch(model.source)
    if selection.is_drafter(files.model):
        raise SourceError(
            f"{files.model} only drafts for another model, and cannot be served. Name that model."
        )
    if selection.is_importance_matrix(files.model):
        raise SourceError(f"{files.model} is an importance matrix, not a model. Name the model.")
    # An empty projector turns off the one that the source came with.
    if model.projector is not None:
        files = replace(files, projector=companion(model.projector))
    draft = companion(model.draft_source)
    if draft and selection.is_head(draft):
        return Sources(replace(files, head=draft), None)
    if draft and selection.is_drafter(draft):
        raise SourceError(
            f"`draft_source` is {draft}, but Corral cannot run EAGLE-3, DFlash or DSpark drafters. "
            "Remove it, or name an MTP head or a smaller model."
        )
    return Sources(files, draft)


class Fetcher:
    """Gets one model's files from the hub without blocking the event loop."""

    def __init__(self, hub: Hub, model: ModelSettings) -> None:
        self._hub = hub
        self._model = model
        # It is kept so that loading the model again asks the Hub nothing.
        self._fetched: Sources | None = None
        self.waits_for_hub = False

    async def fetch(self, on_download: Callable[[Callable[[], float]], None]) -> Sources:
        """If files are missing, `on_download` is given a function that reports the progress."""
        # An Ollama manifest may name other files by now, though the old ones remain.
        if self._fetched and self._fetched.exist() and not self._fetched.files.manifest:
            return self._fetched
        fraction, cancelled = 0.0, threading.Event()

        def report(event: Progress) -> None:
            nonlocal fraction
            self.waits_for_hub = isinstance(event, Waiting)
            if isinstance(event, DownloadProgress):
                fraction = event.done / event.total if event.total else 0.0

        fetch = partial(self._hub.fetch, report=report, cancelled=cancelled)
        # A download can take hours, and requests need the event loop's few threads.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "fetch")
        try:
            if not await loop.run_in_executor(thread, self._is_local):
                on_download(lambda: fraction)
            self._fetched = await loop.run_in_executor(thread, fetch_sources, self._model, fetch)
            return self._fetched
        finally:
            cancelled.set()
            self.waits_for_hub = False
            thread.shutdown(wait=False)

    async def local_sources(self) -> Sources | None:
        """All of its files, or None if any has yet to be downloaded or converted."""
        if not await asyncio.to_thread(self._is_local):
            return None
        return await asyncio.to_thread(fetch_sources, self._model, self._hub.fetch)

    async def local_files(self) -> ModelFiles | None:
        """The same for its main source alone."""
        if not await asyncio.to_thread(self._hub.is_local, self._model.source):
            return None
        return await asyncio.to_thread(self._hub.fetch, self._model.source)

    def _is_local(self) -> bool:
        return all(map(self._hub.is_local, self._model.sources()))
