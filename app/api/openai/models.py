"""`GET /v1/models`. It never loads or downloads a model."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from typing_extensions import TypedDict

from app.api.deps import CallerDep, PoolDep
from app.api.routing import json_router
from app.core.loading import Task
from app.core.status import State
from app.pool.pool import Pool

router = json_router(tags=["OpenAI"])

_STARTED = int(time.time())


class Model(TypedDict):
    """A model's name. What is not yet known of it is null."""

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


class ModelDetails(Model):
    """A model, with the values that it uses for fields that a request leaves out."""

    defaults: dict[str, Any]


class ModelList(TypedDict):
    """Every model, alias and adapter."""

    object: Literal["list"]
    data: list[Model]


@router.get("/v1/models")
@router.get("/v1/models/", include_in_schema=False)
async def list_models(pool: PoolDep, caller: CallerDep) -> ModelList:
    """Lists every name that a request can use: models, loaded or not, aliases and adapters."""
    await pool.refresh(None)
    return {"object": "list", "data": list(_describe(pool, pool.names(caller.models)))}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, pool: PoolDep, caller: CallerDep) -> ModelDetails:
    """Describes one model. Its name may contain slashes."""
    await pool.choose(name, "generate", caller.models)
    await pool.facts(name)
    own = await pool.defaults(name)
    configured = pool.resolve(name).settings.defaults
    stop = configured.stop_over(own.stop)
    stopping = {"max_tokens": configured.max_tokens or own.max_tokens, "stop": stop or None}
    defaults = own.sampling | configured.chosen_sampling() | stopping
    chosen = {field: value for field, value in defaults.items() if value is not None}
    return {**next(_describe(pool, [name])), "defaults": chosen}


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
