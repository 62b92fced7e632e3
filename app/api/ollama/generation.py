"""`POST /api/chat` and `POST /api/generate`."""

from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from fastapi import Request, Response

from app.api.delivery import respond, while_connected
from app.api.ollama.names import find_model, pool_name
from app.api.ollama.prompts import Context, is_tokens
from app.api.ollama.request import OllamaChatBody, OllamaGenerateBody, ReplyFields
from app.api.ollama.router import ollama_router
from app.api.ollama.writer import NDJSON, STREAM_DOCS, ChatWriter, GenerateWriter, OllamaWriter
from app.api.routing import CallerDep, PoolDep, ServiceDep, convert, json_response
from app.core.caller import Caller
from app.core.errors import ContextOverflowError
from app.core.replies import ReplyEvents
from app.core.requests import ChatRequest, CompletionRequest
from app.pool.names import Target
from app.pool.pool import Pool
from app.service.limits import check_count
from app.service.service import Service

router = ollama_router()


@router.post("/chat", responses=STREAM_DOCS)
async def ollama_chat(
    body: OllamaChatBody, request: Request, pool: PoolDep, caller: CallerDep
) -> Response:
    """Continues a conversation. With no messages, it loads the model or unloads it."""
    writer = ChatWriter(body.model, caller.record)
    target = await find_model(pool, body.model, caller.models)
    return await _answer(body, request, target, writer, body.to_request)


@router.post("/generate", responses=STREAM_DOCS)
async def ollama_generate(
    body: OllamaGenerateBody,
    request: Request,
    pool: PoolDep,
    service: ServiceDep,
    caller: CallerDep,
) -> Response:
    """Answers one prompt. With none, it loads the model or unloads it."""
    writer = GenerateWriter(body.model, caller.record)
    target = await find_model(pool, body.model, caller.models)
    if is_tokens(body.context) and body.converses and not body.is_empty:
        work = service.detokenize(pool_name(target), body.context, caller, with_control=False)
        body.prompt = f"{await while_connected(request.receive, work)}\n\n{body.prompt}"
    numbers = [] if is_tokens(body.context) else body.context
    earlier = await convert(request, lambda: Context.unpack(numbers))
    check_count("messages", 2 * len(earlier.turns), request.app.state.settings.limits)
    earlier.system = body.system or earlier.system
    if body.template and not earlier.system:
        earlier.system = (await pool.defaults(target.id)).system
    if body.converses:
        writer.asked = earlier, body.prompt
    return await _answer(body, request, target, writer, partial(body.to_request, earlier=earlier))


async def _answer(
    body: ReplyFields,
    request: Request,
    target: Target,
    writer: OllamaWriter,
    to_request: Callable[[str], ChatRequest | CompletionRequest],
) -> Response:
    pool: Pool = request.app.state.pool
    service: Service = request.app.state.service
    caller: Caller = request.state.caller
    body.warn_of_skipped(caller)
    idle_seconds = body.idle_seconds(caller)

    if body.is_empty:
        unloads = body.keep_alive == 0
        if not unloads:
            await while_connected(request.receive, service.describe(pool_name(target), caller))
        pool.keep_alive(target.id, idle_seconds)
        return json_response(writer.only_done("unload" if unloads else "load"))

    asked = await convert(request, lambda: to_request(pool_name(target)))
    if isinstance(asked, ChatRequest):
        events = service.chat(asked, caller)
    else:
        events = service.complete(asked, caller)
    events = _with_options(events, pool, target, idle_seconds, body.options.num_ctx)
    response = await respond(request, events, writer, stream=body.stream)
    if body.stream:
        response.headers["content-type"] = NDJSON
    return response


async def _with_options(
    events: ReplyEvents, pool: Pool, target: Target, idle_seconds: float | None, num_ctx: int
) -> ReplyEvents:
    """Applies the two options that depend on the loaded model."""
    async with aclosing(events):
        try:
            started = await anext(events)
        except ContextOverflowError as error:
            if num_ctx <= (pool.status(target.id).context or 0):
                raise
            advice = "'num_ctx' cannot enlarge it. Raise `context` in the model's configuration."
            raise ContextOverflowError(f"{error.message} {advice}", param=error.param) from None
        # The request holds the model by now, so a timeout of zero waits for its end.
        pool.keep_alive(target.id, idle_seconds)
        yield started
        async for event in events:
            yield event
