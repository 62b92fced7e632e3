"""One request's time with one model."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import structs

from app.core.caller import Caller
from app.core.events import Finished, JobEvent, Usage
from app.core.jobs import Job
from app.core.loading import ModelInfo
from app.pool.lease import Lease
from app.pool.names import Target
from app.pool.workers.events import Events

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
    target: Target
    lease: Lease
    caller: Caller
    # On the clock of `time.perf_counter`.
    arrived: float
    # Keeps this caller's prefixes apart from other keys'.
    key_salt: str

    @property
    def info(self) -> ModelInfo:
        return self.lease.info

    @property
    def name(self) -> str:
        """The name that replies carry."""
        adapter = self.target.adapter
        return f"{self.target.id}:{adapter}" if adapter else self.target.id

    def cache_salt(self, requested: str) -> str:
        # The length keeps a chosen salt from spelling out another key's.
        return f"{len(self.key_salt)}:{self.key_salt}{requested}"

    def run(self, jobs: Sequence[Job]) -> AbstractAsyncContextManager[Events]:
        # A record has usage from the moment that its request reaches a worker.
        self.caller.record.usage = self.usage
        return self.lease.run(*jobs)

    async def gather(self, jobs: Sequence[Job]) -> list[list[JobEvent]]:
        """Runs the jobs together, and returns each one's events once all have finished."""
        results: list[list[JobEvent]] = [[] for _ in jobs]
        async with self.run(jobs) as events:
            async for index, event in events:
                results[index].append(event)
        used = (first(Finished, events).usage for events in results)
        self.caller.record.usage = total_usage([self.usage, *used])
        return results

    async def ask(self, job: Job, answer: type[E]) -> E:
        (events,) = await self.gather([job])
        return first(answer, events)

    @property
    def usage(self) -> Usage:
        """Of every job gathered so far."""
        return self.caller.record.usage or Usage()

    def result(self, items: list[T]) -> BatchResult[T]:
        return BatchResult(self.name, items, self.usage)


def first(kind: type[E], events: Iterable[JobEvent]) -> E:
    return next(event for event in events if isinstance(event, kind))


def total_usage(usages: Iterable[Usage]) -> Usage:
    columns = zip(*map(structs.astuple, usages), strict=True)
    return Usage(**dict(zip(Usage.__struct_fields__, map(sum, columns), strict=False)))
