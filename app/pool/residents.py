"""Who holds the pool's memory, what is on its way back, and where one more model would fit."""

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from app.config.model import ModelSettings
from app.core.devices import HOST, Memory, is_remote, shortfall, total
from app.core.errors import ModelLoadError
from app.pool.entry import PoolEntry
from app.pool.placement.eviction import Resident
from app.pool.placement.fit import DoesNotFitError
from app.pool.planning.placer import Placement, Placer, UnloadedModel
from app.pool.sources import Sources

# Drivers report a process's GPU memory as free only a second or so after it has exited.
_RETURN_SECONDS = 5.0


class Residents:
    """Answers the loader's questions about memory. It only reads the entries."""

    def __init__(self, entries: Mapping[str, PoolEntry], placer: Placer) -> None:
        self._entries = entries
        self._placer = placer
        # The GPU memory of workers that have exited, each with the time until which it is awaited.
        self._returning: list[tuple[float, Memory]] = []

    def worker_exited(self, memory: Memory) -> None:
        """Count on this memory coming back, so that no model is evicted while the driver lags."""
        now = time.monotonic()
        # The host and an RPC server have their memory back as soon as the process has gone.
        on_gpus = {gpu: size for gpu, size in memory.items() if gpu != HOST and not is_remote(gpu)}
        self._returning = [each for each in self._returning if each[0] > now]
        self._returning.append((now + _RETURN_SECONDS, on_gpus))

    def describe(self, *, for_people: bool = False) -> list[Resident]:
        """With `for_people`, background work does not count as a use of a model."""
        residents = []
        for entry in self._entries.values():
            if not (instance := entry.instance):
                continue
            demand, people = entry.demand, entry.demand.by_people
            uses = [people] if for_people else [people, demand.by_background]
            has_people = demand.people_hold or demand.people_wait
            resident = Resident(
                entry.id,
                instance.memory,
                demand.last_wanted,
                pinned=entry.settings.pinned,
                busy=demand.people_hold if for_people else entry.busy,
                draining=entry.state == "draining",
                load_seconds=instance.load_seconds,
                last_admitted=max(use.admitted for use in uses),
                last_served=max(use.served for use in uses),
                last_with_people=math.inf if has_people else people.served,
            )
            residents.append(resident)
        return residents

    async def plan(
        self, entry: PoolEntry, sources: Sources, shrink: bool, max_models: int | None
    ) -> tuple[Placement, Memory]:
        """A context follows the free memory, but a paused reply must get its own back if it can."""
        placement, need = await self._plan(entry, entry.settings, sources, shrink, max_models)
        wanted = entry.demand.paused_context
        if placement.options.context < wanted and entry.settings.context is None and not shrink:
            settings = entry.settings.model_copy(update={"context": wanted})
            # It may not fit, and settings that have changed since the pause may rule it out.
            with suppress(ModelLoadError):
                placement, need = await self._plan(entry, settings, sources, shrink, max_models)
                reason = {"context": f"{wanted:,} tokens, which a paused reply began with."}
                placement = dataclasses.replace(placement, reasons={**placement.reasons, **reason})
        return placement, need

    def missing(self, need: Memory) -> Memory:
        """The part of `need` that only an eviction can free."""
        return self._shortfall(need, self._still_returning())

    def awaits_memory(self, need: Memory) -> bool:
        """Whether some of `need` is memory that a driver has yet to report as free."""
        returning = self._still_returning()
        # Other devices are left out, since their free memory may differ between the two readings.
        need = {device: size for device, size in need.items() if device in returning}
        return self._shortfall(need, {}) != self._shortfall(need, returning)

    async def _plan(
        self,
        entry: PoolEntry,
        settings: ModelSettings,
        sources: Sources,
        shrink: bool,
        max_models: int | None,
    ) -> tuple[Placement, Memory]:
        """A placement, and the memory that it needs if it counts on any being freed.

        The model is first planned beside every resident. If it would not fit there, or would be
        degraded, it is planned as if only the pinned models stayed.
        """
        residents = self.describe()
        places = max_models and max(max_models - len(residents) - 1, 0)

        async def plan(staying: Iterable[Resident], freed: Memory) -> Placement:
            held = total(resident.memory for resident in staying)
            return await self._placer.plan(
                sources.files, settings, held=held, freed=freed, draft=sources.draft,
                shrink=shrink, others=self._unloaded_models(entry), places=places,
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

    def _still_returning(self) -> Memory:
        now = time.monotonic()
        return total(memory for deadline, memory in self._returning if deadline > now)

    def _shortfall(self, need: Memory, freed: Memory) -> Memory:
        held = total(resident.memory for resident in self.describe())
        return shortfall(need, self._placer.room(held, freed)) if need else {}

    def _unloaded_models(self, entry: PoolEntry) -> dict[str, UnloadedModel]:
        """The other models that are not loaded, with those likeliest to be needed first."""

        def rank(other: PoolEntry) -> tuple[bool, bool, float, bool]:
            settings = other.settings
            return (
                not settings.pinned,
                not other.demand.waiters,
                -other.demand.last_used,
                not settings.preload,
            )

        return {
            other.id: UnloadedModel(other.settings, other.fetcher.local_sources)
            for other in sorted(self._entries.values(), key=rank)
            if not other.instance and other is not entry
        }
