"""The routes that describe the server and its models. None of them loads a model."""

from datetime import UTC, datetime, timedelta

from fastapi import Response

from app.api.middleware.paths import CONTROL
from app.api.ollama.card import ModelCard
from app.api.ollama.names import as_listed, find_model
from app.api.ollama.options import NamedModel
from app.api.ollama.router import ollama_router
from app.api.routing import CallerDep, PoolDep, json_response
from app.core.devices import HOST

router = ollama_router()

# Clients turn features on by this, so it is the release of Ollama that the dialect follows.
_VERSION = "0.24.0"
# Ollama's command line prints "Forever" for a date this far away.
_FOREVER_SECONDS = 100 * 365 * 86400


@router.head("/version", include_in_schema=False)
@router.get("/version")
async def ollama_version() -> dict[str, str]:
    """Gives the version of Ollama whose API this follows."""
    return {"version": _VERSION}


@router.head("/tags", include_in_schema=False)
@router.get("/tags")
async def ollama_tags(pool: PoolDep, caller: CallerDep) -> Response:
    """Lists every name that a request can use: models, loaded or not, aliases and adapters."""
    await pool.refresh(None)
    targets = {as_listed(pool, name): pool.resolve(name) for name in pool.names(caller.models)}
    models = [
        ModelCard(each.settings, pool.status(each.id), pool.known_facts(each.id)).summary(name)
        for name, each in targets.items()
    ]
    return json_response({"models": models})


@router.get("/ps")
async def ollama_ps(pool: PoolDep, caller: CallerDep) -> Response:
    """Lists the loaded models, with their memory and the time at which each will be unloaded."""
    models = []
    for status in pool.statuses(caller.models):
        if status.state != "ready" or status.id not in pool.names():
            continue
        remaining = timedelta(seconds=min(pool.seconds_until_idle(status.id), _FOREVER_SECONDS))
        name = as_listed(pool, status.id)
        summary = (await ModelCard.read(pool, pool.resolve(status.id))).summary(name)
        del summary["modified_at"], summary["capabilities"]
        loaded = {
            "size": sum(use.bytes for use in status.memory),
            "size_vram": sum(use.bytes for use in status.memory if use.device != HOST),
            "expires_at": datetime.now(UTC) + remaining,
            "context_length": status.context,
        }
        models.append(summary | loaded)
    return json_response({"models": models})


@router.post("/show", dependencies=[CONTROL])
async def ollama_show(body: NamedModel, pool: PoolDep, caller: CallerDep) -> Response:
    """Gives a model's capabilities, context length, template and metadata."""
    card = await ModelCard.read(pool, await find_model(pool, body.model, caller.models))
    return json_response(card.in_full(body.model))
