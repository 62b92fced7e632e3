"""What the page shows from the disk, which its status must not wait for."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fastapi import Request

from app.api.batches.objects import RequestCounts
from app.api.batches.runner import BatchRunner
from app.api.middleware.paths import POLLED
from app.api.routing import CallerDep, json_router
from app.control.catalog import Catalog
from app.core.errors import ForbiddenError
from app.state.usage import Ledger, today

router = json_router(prefix="/page", include_in_schema=False, dependencies=[POLLED])

_RECENT_BATCHES = 5
_USAGE_DAYS = 7


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchSummary:
    """The part of a batch that an admin may see too. It holds no text of its key's."""

    id: str
    # None if the server no longer knows the key.
    key: str | None
    models: list[str]
    status: str
    counts: RequestCounts
    created: int
    # Why it has failed or is paused.
    problem: str | None


@dataclass(frozen=True, slots=True)
class Accounts:
    """The open batches and then the latest others, and each key's tokens."""

    batches: list[BatchSummary]
    usage: list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Downloads:
    """What can be deleted: the ids of pulled models, and the bytes of interrupted downloads."""

    pulled: list[str]
    unfinished: dict[str, int]


@router.get("/accounts")
async def accounts(request: Request, caller: CallerDep) -> Accounts:
    if not (caller.key_digest or caller.is_admin):
        raise ForbiddenError("Batches and usage are shown only to an API key. Send one.")
    runner: BatchRunner = request.app.state.batches
    ledger: Ledger = request.app.state.ledger
    tenant = None if caller.oversees else caller.tenant
    batches = [each for each in await runner.store.open_batches() if tenant in (None, each.tenant)]
    batches += await runner.store.batches(tenant, None, len(batches) + _RECENT_BATCHES)
    summaries = {}
    for batch in batches:
        problem = batch.errors.data[0] if batch.errors else runner.paused(batch)
        summaries[batch.id] = BatchSummary(
            id=batch.id,
            key=request.app.state.keyring.names.get(batch.tenant),
            models=batch.models,
            status=batch.status,
            counts=batch.request_counts,
            created=batch.created_at,
            problem=problem.message if problem else None,
        )
    usage = await ledger.report(today() - timedelta(days=_USAGE_DAYS - 1), tenant, ["key"])
    return Accounts(list(summaries.values()), usage)


@router.get("/downloads")
async def downloads(request: Request, caller: CallerDep) -> Downloads:
    if not caller.is_admin:
        raise ForbiddenError("Downloads are shown only to the admin key.")
    catalog: Catalog = request.app.state.catalog
    unfinished = await request.app.state.pulls.unfinished()
    return Downloads(list(filter(catalog.pulled, catalog.models)), unfinished)
