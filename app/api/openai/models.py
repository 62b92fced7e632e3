"""`GET /v1/models`. It never loads or downloads a model."""

import time
from typing import Any, Literal

from typing_extensions import TypedDict

from app.api.routing import CallerDep, PoolDep, json_router
from app.core.loading import Task
from app.core.status import ModelStatus, State
from app.hub.facts import ModelFacts
from app.pool.pool import Pool

router = json_router(tags=["OpenAI"])

_STARTED = int(time.time())


class ModelMeta(TypedDict):
    """Sizes under llama-server's names. `n_ctx` is `max_model_len`. What is not known is null."""

    n_ctx: int | None
    n_ctx_train: int | None
    n_vocab: int | None
    n_embd: int | None
    n_params: int | None
    size: int | None
    ftype: str | None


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
    meta: ModelMeta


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
    return {"object": "list", "data": _describe(pool, pool.names(caller.models))}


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
    return {**_describe(pool, [name])[0], "defaults": chosen}


def _describe(pool: Pool, names: list[str]) -> list[Model]:
    statuses = {status.id: status for status in pool.statuses()}
    return [_model(name, statuses[pool.resolve(name).id], pool.known_facts(name)) for name in names]


def _model(name: str, status: ModelStatus, facts: ModelFacts) -> Model:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "corral",
        "parent": None if name == status.id else status.id,
        "state": status.state,
        "task": status.task,
        "vision": status.vision,
        "max_model_len": status.context,
        "meta": {
            "n_ctx": status.context,
            "n_ctx_train": facts.header.trained_context or None,
            "n_vocab": facts.header.vocabulary_size or None,
            "n_embd": facts.header.embedding_size or None,
            "n_params": facts.parameters or status.parameters,
            "size": facts.size or None,
            "ftype": facts.header.quantization or status.quantization,
        },
    }
