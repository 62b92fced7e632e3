"""llama-server's `/props`, and llama-cpp-python's `/extras`."""

from typing import Annotated

from fastapi import Query, Request

from app import __version__
from app.api.bodies import Body, example
from app.api.delivery import Json, while_connected
from app.api.llamacpp.completion import DEFAULT_SAMPLING
from app.api.llamacpp.writer import describe_settings
from app.api.routing import CallerDep, PoolDep, ServiceDep, json_router
from app.api.tokenize import DetokenizeBody
from app.core.errors import InvalidRequestError
from app.core.jobs import Tokenize
from app.core.prompt import Prompt, Text
from app.core.sampling import Sampling

router = json_router(tags=["llama.cpp"])


class TextBody(Body):
    """A text to tokenise, with the special tokens that the model adds."""

    model_config = example(input="Hello, world.")

    model: str | None = None
    input: str


@router.get("/props")
async def props(
    request: Request,
    pool: PoolDep,
    service: ServiceDep,
    caller: CallerDep,
    model: Annotated[str, Query(description="Leave it out for the default model.")] = "",
    autoload: Annotated[bool, Query(description="False refuses to load the model.")] = True,
) -> Json:
    """Gives a model's context, template and the defaults of `/completion`."""
    target = await service.choose(model, caller)
    if not autoload and pool.status(target.id).state != "ready":
        raise InvalidRequestError(f"The model '{target.id}' is not loaded.", param="autoload")
    info = await while_connected(request.receive, service.describe(model, caller))
    configured, own = target.settings.defaults, info.defaults
    params = describe_settings(
        Sampling(**{**DEFAULT_SAMPLING, **own.sampling, **configured.chosen_sampling()}),
        configured.max_tokens or own.max_tokens,
        configured.stop_over(own.stop),
    )
    # A slot is room for one request with a full context.
    slots = max(info.cache_tokens // info.context, 1)
    return {
        "default_generation_settings": {"params": params, "n_ctx": info.context},
        "total_slots": min(slots, target.settings.max_sequences or slots),
        "model_alias": target.id,
        # Clients show this as the model's name, and the server's paths are not theirs to see.
        "model_path": target.id,
        "model_ftype": info.quantization,
        "modalities": {"vision": info.vision, "video": False, "audio": False},
        "chat_template": info.chat_template or "",
        "bos_token": info.vocabulary.bos or "",
        "eos_token": info.vocabulary.eos or "",
        "build_info": f"corral-{__version__}",
        "endpoint_slots": False,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "is_sleeping": False,
    }


@router.post("/extras/tokenize")
async def extras_tokenize(
    body: TextBody, request: Request, service: ServiceDep, caller: CallerDep
) -> dict[str, list[int]]:
    """Gives a text's token ids."""
    work = service.tokenize(body.model, Tokenize(Prompt([Text(body.input)], param="input")), caller)
    tokenized, _ = await while_connected(request.receive, work)
    return {"tokens": tokenized.ids}


@router.post("/extras/tokenize/count")
async def extras_count(
    body: TextBody, request: Request, service: ServiceDep, caller: CallerDep
) -> dict[str, int]:
    """Counts a text's tokens."""
    return {"count": len((await extras_tokenize(body, request, service, caller))["tokens"])}


@router.post("/extras/detokenize")
async def extras_detokenize(
    body: DetokenizeBody, request: Request, service: ServiceDep, caller: CallerDep
) -> dict[str, str]:
    """Gives the text of token ids, without control tokens."""
    work = service.detokenize(body.model, body.tokens, caller, with_control=False)
    return {"text": await while_connected(request.receive, work)}
