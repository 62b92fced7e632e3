"""Loads a model: waits for its turn, evicts other models if it must, and starts its worker.

`Loader._decide` is where a model is chosen for eviction to make room, and `Loader._may_swap` is
where the moment is. The loader changes no state itself. It asks entries to drain and to evict, and
tells an entry how its load goes.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

import msgspec

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import Memory
from app.core.errors import CorralError, ModelLoadError, OutOfMemoryError
from app.core.fairness import FairLock
from app.core.loading import Adapter, EngineOptions, LoadSpec, SpillStore
from app.pool.defaults import model_defaults
from app.pool.demand import Kind
from app.pool.entry import ModelInstance, PoolEntry
from app.pool.files import FileChangedError, FileStamps
from app.pool.placement.eviction import Resident, choose_victims
from app.pool.placement.fit import DoesNotFitError
from app.pool.placement.swapping import WaitingLoad, people_leave, swap_time
from app.pool.planning.placer import Placement, Placer
from app.pool.planning.tuned import TunedPlacer
from app.pool.residents import Residents
from app.pool.sources import Fetcher, Sources
from app.pool.workers.client import WorkerClient

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# A file that changes during this many loads in a row is still being written.
_FILE_ATTEMPTS = 3
# Background work asks this often whether people still wait for other models.
_STAND_BACK_SECONDS = 2.0


class _PeopleFirstError(Exception):
    """A load that only background work waits for must not evict before this time."""

    def __init__(self, until: float) -> None:
        self.until = until


class _TuningFailedError(Exception):
    """A load with tuned settings failed, and is to be tried without them."""


class Loader:
    """Makes the decisions that involve more than one entry, so that loads never race for memory."""

    def __init__(
        self,
        entries: Mapping[str, PoolEntry],
        placer: Placer,
        residents: Residents,
        spawn: Callable[[str], WorkerClient],
        settings: PoolSettings,
    ) -> None:
        self.settings = settings
        self.spill: SpillStore | None = None
        self._entries = entries
        self._placer = placer
        self._residents = residents
        self._spawn = spawn
        # One model loads at a time, since free memory means little while another is allocating.
        self._load_lock = FairLock()
        # Loads that must evict do so one at a time too. At both locks, keys take turns.
        self._eviction_lock = FairLock()
        # When the holder of that lock took it, and the timer that ends its wait for a swap.
        self._turn_began = 0.0
        self._swap_timer: asyncio.TimerHandle | None = None
        # Set when any entry changes, so that a load that waits for room decides again.
        self.changed = asyncio.Event()
        self._abandoned: WorkerClient | None = None
        # Each model's files as they were when they were found whole, so that a swap checks none.
        self._written: WeakKeyDictionary[Fetcher, FileStamps] = WeakKeyDictionary()

    async def load(self, entry: PoolEntry) -> None:
        """Fetch its files, make room and start its worker. The entry is told the outcome."""
        try:
            # Only once the last worker has gone is its crash on record, and its spill complete.
            await entry.wait_for_exit()
            entry.check_available()
        except CorralError as error:
            entry.demand.refuse_waiters(error)
            return
        # That crash may have marked the model as failed, though its backoff has passed.
        entry.note_download(None)
        entry.failures.tried_files = None
        await asyncio.sleep(entry.failures.delay)
        try:
            sources = await entry.fetcher.fetch(entry.note_download)
            entry.note_download(None)
            entry.failures.tried_files = FileStamps(sources, entry.settings)
            instance = await self._load_whole_files(entry, sources)
        except Exception as error:
            entry.load_failed(error)
        else:
            if instance:
                entry.load_succeeded(instance)

    async def _load_whole_files(self, entry: PoolEntry, sources: Sources) -> ModelInstance | None:
        """Returns None if every waiter left while the model was waiting for room.

        Nothing here suspends after a worker has loaded, so no other load runs before the entry has
        recorded it.
        """
        for _ in range(_FILE_ATTEMPTS - 1):
            try:
                return await self._load_or_shrink(entry, sources)
            except FileChangedError as error:
                logger.warning("%s: %s", entry.id, error)
        return await self._load_or_shrink(entry, sources)

    async def _load_or_shrink(self, entry: PoolEntry, sources: Sources) -> ModelInstance | None:
        try:
            return await self._load(entry, sources, shrink=False)
        except OutOfMemoryError as error:
            logger.warning("%s: %s Trying once more with less.", entry.id, error)
            try:
                return await self._load(entry, sources, shrink=True)
            except DoesNotFitError:
                # The retry chose its own smaller budget, so the first error is the useful one.
                raise error from None

    async def _load(self, entry: PoolEntry, sources: Sources, shrink: bool) -> ModelInstance | None:
        while True:
            try:
                return await self._load_in_turn(entry, sources, shrink)
            except _PeopleFirstError as error:
                await self._stand_back(entry, error.until)
            except _TuningFailedError:
                continue
            if not entry.demand.waiters:
                return None

    async def _stand_back(self, entry: PoolEntry, until: float) -> None:
        """Wait, with no lock held, for as long as only background work wants the model."""
        changed = entry.standing_back = asyncio.Event()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(until - time.monotonic()):
                    while entry.demand.waiters and not entry.demand.people_wait:
                        await changed.wait()
                        changed.clear()
        finally:
            entry.standing_back = None

    async def _load_in_turn(
        self, entry: PoolEntry, sources: Sources, shrink: bool
    ) -> ModelInstance | None:
        # A model that fits without evicting need not queue behind one that waits for a long reply.
        is_queued = self._eviction_lock.is_held
        if is_queued and (instance := await self._attempt(entry, sources, shrink, may_evict=False)):
            return instance
        async with self._eviction_lock.hold(entry.demand.waiting_tenants):
            self._turn_began = time.monotonic()
            try:
                while True:
                    self.changed.clear()
                    instance = await self._attempt(entry, sources, shrink, may_evict=True)
                    if instance or not entry.demand.waiters:
                        return instance
                    await self.changed.wait()
            finally:
                self._wake_after(None)
                self._drain([])

    async def _attempt(
        self, entry: PoolEntry, sources: Sources, shrink: bool, may_evict: bool
    ) -> ModelInstance | None:
        """Load the model, unless it must first wait for its turn to evict, or for a busy victim."""
        if self._load_lock.is_held:
            entry.waits_for = "turn"
        async with self._load_lock.hold(entry.demand.waiting_tenants):
            worker: WorkerClient | None = None
            began, swapped = 0.0, False
            try:
                while True:
                    files = FileStamps(sources, entry.settings)
                    await self._require_written(entry, sources, files)
                    placement, need, victims = await self._decide(entry, sources, shrink)
                    entry.waits_for = "room" if victims else None
                    if victims and not (may_evict and self._may_swap(entry, victims)):
                        return None
                    if not worker:
                        # It starts now, so that its imports overlap the victims' spill and exit.
                        worker, began = self._spawn(entry.id), time.monotonic()
                    if not victims and not self._residents.awaits_memory(need):
                        break
                    # Free memory will have changed, so the model is then planned again.
                    await self._make_room(entry, need, victims)
                    swapped = swapped or bool(victims)
                if may_evict:
                    self._drain([])
                instance = await self._start(entry, worker, sources, placement, files, began)
                worker = None
                if swapped:
                    entry.metrics.swaps += 1
                    entry.metrics.swap_seconds += instance.load_seconds
                return instance
            finally:
                if worker:
                    self._abandoned = worker
                    await worker.stop(spill=False)

    async def _require_written(self, entry: PoolEntry, sources: Sources, now: FileStamps) -> None:
        checked = self._written.get(fetcher := entry.fetcher)
        if not checked or checked.touched():
            await asyncio.to_thread(sources.require_written, entry.settings)
            self._written[fetcher] = now

    async def _decide(
        self, entry: PoolEntry, sources: Sources, shrink: bool
    ) -> tuple[Placement, Memory, list[Resident]]:
        """A placement, the memory that must be free for it, and the models to evict for that."""
        if self._abandoned:
            # A load that is cancelled while it stops its worker ends before that process does.
            await self._abandoned.ended()
        while True:
            for other in list(self._entries.values()):
                await other.wait_for_exit()
            placement, need = await self._residents.plan(
                entry, sources, shrink, self.settings.max_models
            )
            # A model that was unloaded meanwhile is no longer a resident, yet still has its memory.
            if not any(other.exiting for other in self._entries.values()):
                break
        residents = self._residents.describe(for_people=entry.demand.people_wait)
        victims = choose_victims(residents, self._residents.missing(need), self.settings.max_models)
        if victims is None:
            # They are not named, since this reaches keys that may not see them.
            raise ModelLoadError(
                f"Pinned models take all {self.settings.max_models} places. "
                "Raise pool.max_models, or unpin or unload one."
            )
        return placement, need, victims

    def _may_swap(self, entry: PoolEntry, victims: list[Resident]) -> bool:
        """Whether the victims can go now. They start to drain once their turn has ended."""
        demand, now = entry.demand, time.monotonic()
        if not demand.waiters:
            return False
        if (requested := demand.waiting_since) is not None:
            load = WaitingLoad(requested, self._turn_began, entry.load_seconds)
            if not demand.people_wait:
                self._let_people_go_first(load, victims, now)
            remaining = swap_time(load, victims, self.settings.swap_linger) - now
            if remaining > 0:
                self._drain([victim for victim in victims if victim.draining], demand.people_wait)
                self._wake_after(remaining)
                return False
        return self._drain(victims, demand.people_wait)

    def _let_people_go_first(self, load: WaitingLoad, victims: list[Resident], now: float) -> None:
        until = people_leave(load, victims, now)
        if any(other.demand.people_wait for other in self._entries.values()):
            until = max(until, now + _STAND_BACK_SECONDS)
        if until > now:
            raise _PeopleFirstError(until)

    def _wake_after(self, seconds: float | None) -> None:
        if self._swap_timer:
            self._swap_timer.cancel()
        if seconds is not None:
            self._swap_timer = asyncio.get_running_loop().call_later(seconds, self.changed.set)

    def _drain(self, victims: list[Resident], for_people: bool = False) -> bool:
        """Drain exactly these models, and say whether they are all idle."""
        ids = {victim.id for victim in victims}
        rival: Kind = "person" if for_people else "background"
        for entry in list(self._entries.values()):
            entry.make_room(rival if entry.id in ids else None)
        return not any(self._entries[victim.id].busy for victim in victims)

    async def _make_room(self, entry: PoolEntry, need: Memory, victims: list[Resident]) -> None:
        """Evict the victims, and wait until the drivers report their memory as free."""
        missing = self._residents.missing(need)
        lacks = [f"{size / 2**20:,.0f} MiB more on {device}" for device, size in missing.items()]
        why = f"{entry.id} needs {' and '.join(lacks) or 'its place under pool.max_models'}"
        leaving = [self._entries[victim.id] for victim in victims]
        for other in leaving:
            other.evict("room", why)
        for other in leaving:
            await other.wait_for_exit()
        await self._placer.refresh()
        while self._residents.awaits_memory(need):
            await asyncio.sleep(_POLL_SECONDS)
            await self._placer.refresh()

    async def _start(
        self,
        entry: PoolEntry,
        worker: WorkerClient,
        sources: Sources,
        placement: Placement,
        files: FileStamps,
        began: float,
    ) -> ModelInstance:
        """Have the worker load the model, and measure what that took."""
        for warning in placement.warnings:
            logger.warning("%s: %s", entry.id, warning)
        if placement.options.head != "side_file":
            files.note_unused_head()
        defaults = model_defaults(sources.files, placement.traits)
        spec = msgspec.structs.replace(
            load_spec(sources, entry.settings, placement),
            spill=self.spill,
            earlier_prompts=entry.prompt_log.records,
        )
        worker.prompt_log = entry.prompt_log
        entry.progress = lambda: worker.progress
        before = await self._placer.gpu_use()
        started = time.monotonic()
        try:
            info = msgspec.structs.replace(await worker.load(spec), defaults=defaults)
        except ModelLoadError as error:
            files.require_untouched()
            if placement.tuning and isinstance(self._placer, TunedPlacer):
                self._placer.failed[placement.tuning] = error.message
                raise _TuningFailedError from None
            raise
        seconds = time.monotonic() - started
        runtime = await self._placer.measure_runtime(entry.id, info.memory, before)
        # The worker names its spilled prefixes after the files that it finds once it has loaded.
        files.require_untouched()
        if worker.lost:
            raise ModelLoadError(await worker.ended())
        entry.metrics.loads += 1
        entry.metrics.load_time.observe(seconds)
        logger.info("Loaded %s on %s in %.1f s", entry.id, ", ".join(info.devices), seconds)
        return ModelInstance(worker, info, placement, runtime, files, time.monotonic() - began)


def load_spec(sources: Sources, model: ModelSettings, placement: Placement) -> LoadSpec:
    return LoadSpec(
        files=placement.traits.usable(sources.files),
        options=placement.options,
        engine=msgspec.convert(model, EngineOptions, from_attributes=True),
        adapters=(
            *(Adapter(path, path, fixed=True) for path in sources.files.adapters),
            *(
                Adapter(name, str(adapter.path), adapter.scale, adapter.fixed)
                for name, adapter in model.adapters.items()
            ),
        ),
        draft_model=sources.draft,
    )
