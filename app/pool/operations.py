"""What an operator, or the server's start and end, does to one model and then waits for."""

import asyncio
from contextlib import suppress

from app.core.errors import CorralError, UnavailableError
from app.pool.demand import Claim
from app.pool.entry import PoolEntry
from app.pool.lease import hold

_SHUTTING_DOWN = "The server is shutting down."


async def load(entry: PoolEntry) -> None:
    await hold(entry, claim := Claim("operator"))
    entry.release(claim)


async def preload(entry: PoolEntry) -> None:
    """Load the model, and ignore a failure, which the log and the state already show."""
    with suppress(CorralError):
        await load(entry)


async def unload(entry: PoolEntry) -> None:
    """Abandon any load, let the requests that hold the model finish, and then evict it."""
    while entry.loading and entry.demand.paused_context:
        await asyncio.wait([entry.loading])
    if entry.loading:
        await _abandon_load(entry, f"The model {entry.id!r} was unloaded while it loaded.")
    if entry.instance:
        entry.drain("admin", "an operator asked for it")
        await entry.unloaded.wait()
    await entry.wait_for_exit()
    entry.reset_failures()
    entry.failures.cause = None


async def close(entry: PoolEntry, *, spill: bool) -> None:
    """Stop for good, without waiting for running requests."""
    entry.close(_SHUTTING_DOWN)
    await _abandon_load(entry, _SHUTTING_DOWN)
    entry.unload(spill=spill)
    await entry.wait_for_exit()


async def _abandon_load(entry: PoolEntry, refusal: str) -> None:
    entry.demand.refuse_waiters(UnavailableError(refusal))
    if entry.loading:
        entry.loading.cancel()
        await asyncio.wait([entry.loading])
