"""From a model's settings to a worker that has loaded it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from app.config.model import ModelSettings
from app.core.errors import ModelLoadError
from app.core.loading import Adapter, EngineOptions, LoadSpec, ModelFiles, SpillStore
from app.hub.store import Hub
from app.pool.planning.placer import Placement, Placer
from app.pool.slot import Serving, Slot
from app.pool.sources import Sources, fetch_sources
from app.pool.workers.client import WorkerClient

logger = logging.getLogger(__name__)


class Launcher:
    def __init__(
        self, hub: Hub, placer: Placer, spawn: Callable[[str], WorkerClient], models: int
    ) -> None:
        self.spawn = spawn
        self.spill: SpillStore | None = None
        self._hub = hub
        self._placer = placer
        # Threads of its own: downloads take hours, and requests need the loop's few.
        self._threads = ThreadPoolExecutor(max(models, 1), "fetch")
        # So that a reload asks the Hub nothing.
        self._fetched: dict[str, Sources] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def fetch(self, slot: Slot) -> Sources:
        sources = self._fetched.get(slot.id)
        if sources is None or not sources.exist():
            sources = self._fetched[slot.id] = await self._fetch_all(slot)
        slot.state, slot.progress = "loading", None
        return sources

    async def sources_at_hand(self, slot: Slot) -> Sources | None:
        """Its files, unless they have yet to be downloaded or converted."""
        if not await asyncio.to_thread(self._is_local, slot.settings):
            return None
        return await asyncio.to_thread(fetch_sources, slot.settings, self._hub.fetch)

    async def files_at_hand(self, slot: Slot) -> ModelFiles | None:
        """The same for its main source alone."""
        source = slot.settings.source
        if not await asyncio.to_thread(self._hub.is_local, source):
            return None
        return await asyncio.to_thread(self._hub.fetch, source)

    async def launch(
        self, slot: Slot, worker: WorkerClient, sources: Sources, placement: Placement
    ) -> Serving:
        for warning in placement.warnings:
            logger.warning("%s: %s", slot.id, warning)
        slot.progress = lambda: worker.progress
        before = await self._placer.gpu_use()
        started = time.monotonic()
        info = await worker.load(self._spec(slot, sources, placement))
        seconds = time.monotonic() - started
        runtime = await self._placer.measure_runtime(slot.id, info.memory, before)
        if worker.lost:
            raise ModelLoadError(await worker.ended())
        slot.metrics.loads += 1
        slot.metrics.load_time.observe(seconds)
        logger.info("Loaded %s on %s in %.1f s", slot.id, ", ".join(info.devices), seconds)
        return Serving(worker, info, placement, runtime)

    async def _fetch_all(self, slot: Slot) -> Sources:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        model, fraction = slot.settings, 0.0

        def report(done: int, total: int) -> None:
            nonlocal fraction
            fraction = done / total if total else 0.0

        if not await in_thread(lambda: self._is_local(model)):
            slot.state, slot.progress = "downloading", lambda: fraction
        cancelled = threading.Event()
        fetch = partial(self._hub.fetch, progress=report, cancelled=cancelled)
        try:
            return await in_thread(lambda: fetch_sources(model, fetch))
        finally:
            cancelled.set()

    def _is_local(self, model: ModelSettings) -> bool:
        named = filter(None, (model.source, model.projector, model.draft_source))
        return all(map(self._hub.is_local, named))

    def _spec(self, slot: Slot, sources: Sources, placement: Placement) -> LoadSpec:
        settings = slot.settings
        return LoadSpec(
            files=sources.files,
            options=placement.options,
            engine=EngineOptions(
                speculation=settings.speculation,
                prefill_budget=settings.prefill_budget,
                adapter_slice=settings.adapter_slice,
                max_idle_prefixes=settings.max_idle_prefixes,
            ),
            adapters=tuple(
                Adapter(name, str(adapter.path), adapter.scale, adapter.fixed)
                for name, adapter in settings.adapters.items()
            ),
            draft_model=sources.draft,
            spill=self.spill,
        )
