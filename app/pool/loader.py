"""Makes room for a model and loads it."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from app.core.devices import HOST, rpc_server_of
from app.core.errors import ModelLoadError, OutOfMemoryError
from app.pool.placement.eviction import Memory, Resident, choose_victims, shortfall, total
from app.pool.planning.placer import DoesNotFitError, Neighbour, Placement, Placer
from app.pool.slot import Slot
from app.pool.sources import Sources
from app.pool.workers.client import WorkerClient
from app.pool.workers.launcher import Launcher

logger = logging.getLogger(__name__)

# Drivers report a process's GPU memory as free a second or so after it has exited.
_RETURN_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Loader:
    def __init__(
        self, slots: Mapping[str, Slot], launcher: Launcher, placer: Placer, max_models: int | None
    ) -> None:
        self._slots = slots
        self._launcher = launcher
        self._placer = placer
        self._max_models = max_models
        # One load at a time, since free memory means little while another is allocating.
        self._placing = asyncio.Lock()
        # Loads that must evict take turns, first come first served.
        self._line = asyncio.Lock()
        self._changed = asyncio.Event()
        self._returning: list[tuple[float, Memory]] = []

    def reconsider(self) -> None:
        self._changed.set()

    def expect_back(self, memory: Memory) -> None:
        now = time.monotonic()
        # The host and an RPC server have theirs back as soon as the process has gone.
        on_gpus = {
            device: size
            for device, size in memory.items()
            if device != HOST and rpc_server_of(device) is None
        }
        self._returning = [entry for entry in self._returning if entry[0] > now]
        self._returning.append((now + _RETURN_SECONDS, on_gpus))
        self._changed.set()

    async def load(self, slot: Slot) -> None:
        sources = await self._launcher.fetch(slot)
        try:
            await self._load(slot, sources, shrink=False)
        except OutOfMemoryError as error:
            logger.warning("%s: %s Trying once more with less.", slot.id, error)
            try:
                await self._load(slot, sources, shrink=True)
            except DoesNotFitError:
                # Only the room that the retry allows itself is too small, which explains nothing.
                raise error from None

    async def _load(self, slot: Slot, sources: Sources, *, shrink: bool) -> None:
        # A model that fits as things are need not queue behind one that waits for a long reply.
        if self._line.locked() and await self._attempt(slot, sources, shrink, may_evict=False):
            return
        async with self._line:
            try:
                self._changed.clear()
                while not await self._attempt(slot, sources, shrink, may_evict=True):
                    if not slot.wanted:
                        return
                    await self._changed.wait()
                    self._changed.clear()
            finally:
                self._claim([])

    async def _attempt(self, slot: Slot, sources: Sources, shrink: bool, may_evict: bool) -> bool:
        """Load the model, unless that takes waiting for a turn or for a busy model."""
        async with self._placing:
            worker: WorkerClient | None = None
            try:
                while True:
                    placement, need, victims = await self._decide(slot, sources, shrink)
                    if victims and not (may_evict and slot.wanted and self._claim(victims)):
                        return False
                    # Started now, so that its imports overlap the victims' spill and exit.
                    worker = worker or self._launcher.spawn(slot.id)
                    if not await self._clear_room(need, victims):
                        break
                if may_evict:
                    self._claim([])
                slot.serve(await self._launcher.launch(slot, worker, sources, placement))
                worker = None
                return True
            finally:
                if worker:
                    await worker.stop(spill=False)

    async def _decide(
        self, slot: Slot, sources: Sources, shrink: bool
    ) -> tuple[Placement, Memory, list[Resident]]:
        """A placement, the room that it counts on getting back, and who must leave for it."""
        while True:
            for other in self._slots.values():
                await other.left()
            placement, need = await self._plan(slot, sources, shrink)
            # A model that left meanwhile is no longer a resident, yet still has its memory.
            if not any(other.leaving for other in self._slots.values()):
                break
        residents = self._residents()
        missing = self._missing(need, self._still_returning())
        victims = choose_victims(residents, missing, self._max_models)
        if victims is None:
            pinned = ", ".join(resident.id for resident in residents if resident.pinned)
            raise ModelLoadError(
                f"Pinned models ({pinned}) take all {self._max_models} places. "
                "Raise pool.max_models, or unpin or unload one."
            )
        return placement, need, victims

    async def _plan(self, slot: Slot, sources: Sources, shrink: bool) -> tuple[Placement, Memory]:
        """Plan beside every resident; if that goes badly, as if all but the pinned had left."""
        residents = self._residents()
        places = self._max_models and max(self._max_models - len(residents) - 1, 0)

        async def plan(staying: Iterable[Resident], freed: Memory) -> Placement:
            held = total(resident.memory for resident in staying)
            return await self._placer.plan(
                sources.files, slot.settings, held=held, freed=freed, draft=sources.draft,
                shrink=shrink, others=self._neighbours(slot), places=places,
            )  # fmt: skip

        freeable = total([self._still_returning(), *(r.memory for r in residents if not r.pinned)])
        if not freeable:
            return await plan(residents, {}), {}
        with suppress(DoesNotFitError):
            placement = await plan(residents, {})
            if not placement.wants_room:
                return placement, {}
        placement = await plan((resident for resident in residents if resident.pinned), freeable)
        return placement, placement.footprint()

    def _neighbours(self, slot: Slot) -> dict[str, Neighbour]:
        """The other models that are not loaded, with those likeliest to be wanted first."""

        def rank(other: Slot) -> tuple[bool, bool, float, bool]:
            settings = other.settings
            return not settings.pinned, not other.wanted, -other.last_used, not settings.preload

        absent = (
            other for other in self._slots.values() if not other.serving and other is not slot
        )
        return {
            other.id: Neighbour(other.settings, partial(self._launcher.sources_at_hand, other))
            for other in sorted(absent, key=rank)
        }

    def _claim(self, victims: list[Resident]) -> bool:
        """Drain exactly these models, and say whether all are idle."""
        claimed = {victim.id for victim in victims}
        for slot in self._slots.values():
            slot.claim(slot.id in claimed)
        return not any(victim.busy for victim in victims)

    async def _clear_room(self, need: Memory, victims: list[Resident]) -> bool:
        """Evict, and wait for the memory. Says whether the plan is now out of date."""
        if not victims and not self._awaits_memory(need):
            return False
        for victim in victims:
            self._slots[victim.id].evict("room")
        for victim in victims:
            await self._slots[victim.id].left()
        await self._placer.refresh()
        while self._awaits_memory(need):
            await asyncio.sleep(_POLL_SECONDS)
            await self._placer.refresh()
        return True

    def _still_returning(self) -> Memory:
        now = time.monotonic()
        return total(memory for deadline, memory in self._returning if deadline > now)

    def _awaits_memory(self, need: Memory) -> bool:
        returning = self._still_returning()
        # Only on those devices: any other's free memory may differ between the two readings.
        need = {device: size for device, size in need.items() if device in returning}
        return self._missing(need, {}) != self._missing(need, returning)

    def _missing(self, need: Memory, freed: Memory) -> Memory:
        held = total(resident.memory for resident in self._residents())
        return shortfall(need, self._placer.room(held, freed)) if need else {}

    def _residents(self) -> list[Resident]:
        return [
            Resident(
                slot.id,
                slot.serving.memory,
                slot.last_used,
                pinned=slot.settings.pinned,
                busy=slot.busy,
                draining=slot.draining,
            )
            for slot in self._slots.values()
            if slot.serving
        ]
