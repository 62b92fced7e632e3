"""/v1/responses: create, count, retrieve and delete."""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Annotated, cast

from fastapi import Depends, Request, Response

from app.api.delivery import respond, while_connected
from app.api.openai.responses.history import ConversationHistory
from app.api.openai.responses.items import Item
from app.api.openai.responses.request import ResponsesBody
from app.api.openai.responses.store import ResponseStore
from app.api.openai.responses.tools import ToolRegistry
from app.api.openai.responses.writer import ResponseWriter
from app.api.routing import CallerDep, ServiceDep, json_response, json_router
from app.api.tools import warn_of_skipped
from app.core.caller import Caller, Caveats
from app.core.errors import ContextOverflowError, InvalidRequestError
from app.core.fairness import in_thread
from app.core.replies import ReplyEvents, Started
from app.core.requests import ChatRequest

_CODEX_HEADER = "originator"

router = json_router(tags=["OpenAI"])


async def _store(request: Request) -> ResponseStore:
    return cast(ResponseStore, request.app.state.responses)


StoreDep = Annotated[ResponseStore, Depends(_store)]


@router.post("/v1/responses")
async def create_response(
    body: ResponsesBody, request: Request, service: ServiceDep, caller: CallerDep, store: StoreDep
) -> Response:
    """Generates a response, and stores it for this API key unless `store` is false."""
    history = ConversationHistory(store, caller.tenant)
    items, registry, chat = await in_thread(lambda: _prepare(body, history, caller.caveats))
    save = partial(history.save, items, goes_first=bool(caller.batch))
    writer = ResponseWriter(body, registry, caller, save)
    is_codex = body.stream and _CODEX_HEADER in request.headers
    events = _adapt_errors(service.chat(chat, caller), body.model or "", is_codex=is_codex)
    return await respond(request, events, writer, stream=body.stream)


def _prepare(
    body: ResponsesBody, history: ConversationHistory, caveats: Caveats
) -> tuple[list[Item], ToolRegistry, ChatRequest]:
    """Runs in a thread, since even a short body can name a long history."""
    items = history.conversation(body.previous_response_id, body.input)
    tools = body.all_tools(items)
    registry = ToolRegistry(tools)
    warn_of_skipped(tools, caveats)
    return items, registry, body.to_request(items, registry)


def to_chat(body: ResponsesBody, store: ResponseStore, caller: Caller) -> ChatRequest:
    """The request that this body would make, for the routes that only look at its prompt."""
    return _prepare(body, ConversationHistory(store, caller.tenant), caller.caveats)[-1]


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
    body: ResponsesBody, request: Request, service: ServiceDep, caller: CallerDep, store: StoreDep
) -> Response:
    """Counts the prompt that this body would make, with its template, tools and images."""
    chat = await in_thread(lambda: to_chat(body, store, caller))
    with messages_as_input():
        tokens = await while_connected(request.receive, service.count_tokens(chat, caller))
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str, caller: CallerDep, store: StoreDep, stream: bool = False
) -> Response:
    """Gives a response that was stored for this API key."""
    if stream:
        raise InvalidRequestError(
            "A stored response cannot be streamed again. Leave out 'stream'.",
            param="stream",
            code="unsupported_parameter",
        )
    return Response(store.get(caller.tenant, response_id).response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, caller: CallerDep, store: StoreDep) -> Response:
    """Deletes a response that was stored for this API key."""
    store.delete(caller.tenant, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
