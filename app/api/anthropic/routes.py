"""/v1/messages and /v1/messages/count_tokens."""

from fastapi import Request, Response

from app.api.anthropic.request import MessagesBody
from app.api.anthropic.writer import MessageWriter
from app.api.delivery import respond, while_connected
from app.api.routing import CallerDep, ServiceDep, convert, json_response, json_router
from app.api.tools import warn_of_skipped
from app.core.requests import ChatRequest

_ERRORS = {"4XX": {"description": "The request was refused, in Anthropic's error envelope."}}

router = json_router(tags=["Anthropic"], responses=_ERRORS)


@router.post("/v1/messages")
async def create_message(
    body: MessagesBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Continues a conversation. A last turn by the assistant is a prefix of the reply."""
    events = service.chat(await to_chat(body, request), caller)
    writer = MessageWriter(caller.request_id, background=caller.background)
    return await respond(request, events, writer, stream=body.stream)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(
    body: MessagesBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Counts the prompt that this body would make, with its template, tools and images."""
    counting = service.count_tokens(await to_chat(body, request), caller)
    tokens = await while_connected(request.receive, counting)
    return json_response({"input_tokens": tokens, "context_management": None})


async def to_chat(body: MessagesBody, request: Request) -> ChatRequest:
    def prepare() -> ChatRequest:
        warn_of_skipped(body.all_tools(), request.state.caller.caveats)
        return body.to_request()

    return await convert(request, prepare)
