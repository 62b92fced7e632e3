"""/v1/responses: create, count, retrieve and delete."""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from fastapi import Request, Response

from app.api.delivery import respond, while_connected
from app.api.openai.responses.history import ConversationHistory
from app.api.openai.responses.items import Item
from app.api.openai.responses.request import ResponsesBody
from app.api.openai.responses.store import ResponseStore
from app.api.openai.responses.tools import ToolRegistry
from app.api.openai.responses.writer import ResponseWriter
from app.api.routing import CallerDep, ServiceDep, json_response, json_router
from app.api.tools import warn_of_skipped
from app.core.errors import ContextOverflowError, InvalidRequestError
from app.core.fairness import in_thread
from app.core.replies import ReplyEvents, Started
from app.core.requests import ChatRequest

_CODEX_HEADER = "originator"

router = json_router(tags=["OpenAI"])


@router.post("/v1/responses")
async def create_response(
    body: ResponsesBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Generates a response, and stores it for this API key unless `store` is false."""
    items, registry, chat = await in_thread(lambda: _prepare(body, request))
    save = partial(_history(request).save, items, goes_first=bool(caller.batch))
    writer = ResponseWriter(body, registry, caller, save)
    is_codex = body.stream and _CODEX_HEADER in request.headers
    events = _adapt_errors(service.chat(chat, caller), body.model or "", is_codex=is_codex)
    return await respond(request, events, writer, stream=body.stream)


def _history(request: Request) -> ConversationHistory:
    return ConversationHistory(request.app.state.responses, request.state.caller.tenant)


def _prepare(body: ResponsesBody, request: Request) -> tuple[list[Item], ToolRegistry, ChatRequest]:
    """Runs in a thread, since even a short body can name a long history."""
    items = _history(request).conversation(body.previous_response_id, body.input)
    tools = body.all_tools(items)
    registry = ToolRegistry(tools)
    warn_of_skipped(tools, request.state.caller.caveats)
    return items, registry, body.to_request(items, registry)


async def to_chat(body: ResponsesBody, request: Request) -> ChatRequest:
    """The request that this body would make, for the routes that only look at its prompt."""
    return await in_thread(lambda: _prepare(body, request)[-1])


@contextmanager
def messages_as_input() -> Iterator[None]:
    """Makes errors name `input`, this API's word for what the layers below call `messages`."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "messages":
            error.param = "input"
        raise


async def _adapt_errors(events: ReplyEvents, model: str, *, is_codex: bool) -> ReplyEvents:
    try:
        with messages_as_input():
            async with aclosing(events):
                async for event in events:
                    yield event
    except ContextOverflowError:
        # Codex recognises an overflow only in `response.failed`, so the stream has to start first.
        if is_codex:
            yield Started(model, 0)
        raise


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(
    body: ResponsesBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Counts the prompt that this body would make, with its template, tools and images."""
    chat = await to_chat(body, request)
    with messages_as_input():
        tokens = await while_connected(request.receive, service.count_tokens(chat, caller))
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str, request: Request, caller: CallerDep, stream: bool = False
) -> Response:
    """Gives a response that was stored for this API key."""
    if stream:
        raise InvalidRequestError(
            "A stored response cannot be streamed again. Leave out 'stream'.",
            param="stream",
            code="unsupported_parameter",
        )
    store: ResponseStore = request.app.state.responses
    return Response(store.get(caller.tenant, response_id).response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request, caller: CallerDep) -> Response:
    """Deletes a response that was stored for this API key."""
    store: ResponseStore = request.app.state.responses
    store.delete(caller.tenant, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
