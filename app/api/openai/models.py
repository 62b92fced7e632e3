"""`GET /v1/models`. It answers from what the pool already knows, and never loads a model."""

import time
from collections.abc import Iterator
from typing import Literal

from typing_extensions import TypedDict

from app.api.deps import PoolDep
from app.api.routing import json_router
from app.core.loading import Task
from app.core.status import State
from app.pool.pool import Pool

router = json_router(tags=["OpenAI"])

_STARTED = int(time.time())


class Model(TypedDict):
    """A model's name. `task`, `vision` and `max_model_len` may be null until its first load."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    # The model behind an alias or an adapter's name.
    parent: str | None
    state: State
    task: Task | None
    vision: bool | None
    max_model_len: int | None


class ModelList(TypedDict):
    """Every model, alias and adapter."""

    object: Literal["list"]
    data: list[Model]


@router.get("/v1/models")
@router.get("/v1/models/", include_in_schema=False)
async def list_models(pool: PoolDep) -> ModelList:
    """Lists every name that a request can use: models, loaded or not, aliases and adapters."""
    await pool.refresh(None)
    return {"object": "list", "data": list(_describe(pool, pool.names()))}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, pool: PoolDep) -> Model:
    """Describes one model. Its name may contain slashes."""
    await pool.refresh(name)
    return next(_describe(pool, [name]))


def _describe(pool: Pool, names: list[str]) -> Iterator[Model]:
    statuses = {status.id: status for status in pool.statuses()}
    for name in dict.fromkeys(names):
        target = pool.resolve(name)
        status = statuses[target.id]
        yield {
            "id": name,
            "object": "model",
            "created": _STARTED,
            "owned_by": "corral",
            "parent": None if name == status.id else status.id,
            "state": status.state,
            "task": status.task,
            "vision": status.vision,
            "max_model_len": status.context or target.settings.context,
        }
