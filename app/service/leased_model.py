"""A model that is held for one request, and the way to run that request's jobs on it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import structs

from app.core.caller import Caller
from app.core.events import Finished, JobEvent, Scheduled, Usage
from app.core.jobs import Job
from app.core.loading import ModelInfo
from app.pool.lease import Lease
from app.pool.names import Target
from app.pool.workers.events import Events
from app.pool.workers.spill_owners import CacheOwner
from app.service.quota import Tab

E = TypeVar("E", bound=JobEvent)
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class BatchResult(Generic[T]):
    """The reply to a request that is not streamed and has one result for each of its inputs."""

    model: str
    items: list[T]
    usage: Usage


@dataclass(frozen=True, slots=True)
class LeasedModel:
    """A lease on a loaded model, together with the caller whose usage its jobs count towards."""

    target: Target
    lease: Lease
    caller: Caller
    # When the request asked for the model, by `time.perf_counter`.
    arrived: float
    # Keeps this caller's prefixes apart from other keys'.
    owner: CacheOwner
    tab: Tab

    @property
    def info(self) -> ModelInfo:
        return self.lease.info

    @property
    def name(self) -> str:
        """The name that replies carry."""
        adapter = self.target.adapter
        return f"{self.target.id}:{adapter}" if adapter else self.target.id

    def cache_salt(self, requested: str) -> str:
        # The length prefix keeps a caller from choosing a salt that spells another key's.
        return f"{len(self.owner.salt)}:{self.owner.salt}{requested}"

    def run(
        self, jobs: Sequence[Job], *, is_last: bool = True
    ) -> AbstractAsyncContextManager[Events]:
        """A request that runs the model again afterwards says so, to be counted only once."""
        watch = self.tab.watch(jobs, self.info.context)
        # A record with usage marks a request that reached a worker, and so was not rejected.
        self.caller.record.usage = self.usage
        self.caller.record.timeline.enter("queue")
        tenant, background = self.caller.tenant, self.caller.background
        owned = (structs.replace(job, tenant=tenant, background=background) for job in jobs)
        return self.lease.run(
            *owned, is_last=is_last, timeline=self.caller.record.timeline, watch=watch
        )

    async def gather(self, jobs: Sequence[Job], *, is_last: bool = True) -> list[list[JobEvent]]:
        """Runs the jobs together, and returns each one's events once all have finished."""
        results: list[list[JobEvent]] = [[] for _ in jobs]
        async with self.run(jobs, is_last=is_last) as events:
            async for index, event in events:
                results[index].append(event)
                if isinstance(event, Scheduled):
                    self.caller.record.note_scheduled(event)
        self.caller.record.timeline.enter("prepare")
        used = (first(Finished, events).usage for events in results)
        self.caller.record.usage = total_usage([self.usage, *used])
        return results

    async def ask(self, job: Job, answer: type[E]) -> E:
        """Runs one job, and returns its first event of the type `answer`."""
        (events,) = await self.gather([job])
        return first(answer, events)

    @property
    def usage(self) -> Usage:
        """The total of every job that `gather` has run so far."""
        return self.caller.record.usage or Usage()

    def result(self, items: list[T]) -> BatchResult[T]:
        return BatchResult(self.name, items, self.usage)


def first(kind: type[E], events: Iterable[JobEvent]) -> E:
    return next(event for event in events if isinstance(event, kind))


def total_usage(usages: Iterable[Usage]) -> Usage:
    columns = zip(*map(structs.astuple, usages), strict=True)
    return Usage(**dict(zip(Usage.__struct_fields__, map(sum, columns), strict=False)))
