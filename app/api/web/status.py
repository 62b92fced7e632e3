"""What the page and `corral ps` poll. It needs a key, and changes whenever the page does."""

from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Self

from fastapi import Request

from app.api.batches.objects import RequestCounts
from app.api.batches.runner import BatchRunner
from app.api.middleware.keys import ANONYMOUS
from app.api.middleware.paths import POLLED
from app.api.request_list import RequestList, RequestSummary
from app.api.routing import CallerDep, PoolDep, json_router
from app.control.catalog import Catalog
from app.core.errors import ForbiddenError, ModelNotFoundError
from app.core.loading import Task
from app.core.status import ModelStatus, Obstacle, State
from app.state.usage import Ledger, today

router = json_router(prefix="/page", include_in_schema=False, dependencies=[POLLED])

_LISTED_REQUESTS = 20
_RECENT_BATCHES = 5
_USAGE_DAYS = 7


@dataclass(frozen=True, slots=True)
class ModelState:
    """The part of a `ModelStatus` that tells of no paths, and of no other key's use."""

    id: str
    state: State
    progress: float | None
    waits_for: Obstacle | None
    task: Task | None
    architecture: str | None
    parameters: int | None
    quantization: str | None
    context: int | None

    @classmethod
    def of(cls, status: ModelStatus) -> Self:
        return cls(*(getattr(status, field.name) for field in fields(cls)))


@dataclass(frozen=True, slots=True, kw_only=True)
class PageStatus:
    """What the page polls."""

    # The name of the caller's key, if it sent one that the server knows.
    key: str | None
    may_administer: bool
    why_no_pulls: str | None
    # When the server started, or its models or settings were last updated.
    updated_at: float
    models: list[ModelState]
    # None if the caller may list none.
    requests: list[RequestSummary] | None
    # The request whose id was given as `follow`, while it runs.
    followed: RequestSummary | None
    # While that is being prefilled, its model's last speed in tokens per second. 0 is unknown.
    prefill_speed: float


@dataclass(frozen=True, slots=True)
class ChatModel:
    """A name that a chat can be sent to."""

    id: str
    state: State
    # False if its task is unknown, because its files are not here or cannot be read.
    is_certain: bool
    vision: bool | None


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


@router.get("/status")
async def status(
    request: Request, pool: PoolDep, caller: CallerDep, follow: str = "", complete: bool = False
) -> PageStatus:
    """The page's polls wait for nothing, so that it can take silence for an outage.

    A `complete` status looks at the served folders first, and leaves out no request.
    """
    if complete:
        await pool.refresh(None)
    limit = None if complete else _LISTED_REQUESTS
    state = request.app.state
    requests: RequestList = state.requests
    key = None if caller.name == ANONYMOUS else caller.name
    # Callers without a key share one name, so its requests are not this caller's own.
    may_list = key or caller.is_admin
    statuses = pool.statuses(caller.models)
    followed = requests.find_running(caller, follow) if follow else None
    prefilling = followed.model if followed and followed.phase == "prefill" else None
    return PageStatus(
        key=key,
        may_administer=caller.is_admin,
        why_no_pulls=state.pulls.why_disabled(),
        updated_at=state.catalog.updated_at,
        models=[ModelState.of(model) for model in statuses],
        requests=requests.newest_first(caller, limit) if may_list else None,
        followed=followed,
        prefill_speed=sum(m.prefill_tokens_per_second for m in statuses if m.id == prefilling),
    )


@router.get("/chat-models")
async def chat_models(pool: PoolDep, caller: CallerDep) -> list[ChatModel]:
    """The first call reads the headers of the models that have never loaded."""
    await pool.refresh(None)
    models = []
    for name in dict.fromkeys(pool.names(caller.models)):
        # A reload may remove a model meanwhile.
        with suppress(ModelNotFoundError):
            if (task := await pool.task(name)) in ("generate", None):
                model = pool.status(name)
                models.append(ChatModel(name, model.state, task is not None, model.vision))
    return models


@router.get("/accounts")
async def accounts(request: Request, caller: CallerDep) -> Accounts:
    """It reads the disk, as `downloads` does, so `status` must not hold it."""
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
