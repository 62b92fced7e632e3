"""/v1/messages and /v1/messages/count_tokens."""

from fastapi import Request, Response

from app.api.anthropic.reply import MessageStream, whole_message
from app.api.anthropic.request import MessagesBody
from app.api.deps import CallerDep, ServiceDep, SettingsDep
from app.api.hosted_tools import warn_of_skipped
from app.api.routing import json_response, json_router
from app.api.sse import ReplyStream, while_connected
from app.core.caller import Caller
from app.core.requests import ChatRequest
from app.service.collect import collect
from app.service.threads import in_thread

_ERRORS = {"4XX": {"description": "The request was refused, in Anthropic's error envelope."}}

router = json_router(tags=["Anthropic"], responses=_ERRORS)


@router.post("/v1/messages")
async def create_message(
    body: MessagesBody,
    request: Request,
    service: ServiceDep,
    settings: SettingsDep,
    caller: CallerDep,
) -> Response:
    """Continues a conversation. A last turn by the assistant is a prefix of the reply."""
    events = service.chat(await in_thread(lambda: _prepare(body, caller)), caller)
    if body.stream:
        return ReplyStream(events, MessageStream(body.profile), settings.server.heartbeat)
    reply = await while_connected(request.receive, collect(events))
    return json_response(whole_message(reply, body.profile))


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(
    body: MessagesBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Counts the prompt that this body would make, with its template, tools and images."""
    counting = service.count_tokens(await in_thread(lambda: _prepare(body, caller)), caller)
    return json_response({"input_tokens": await while_connected(request.receive, counting)})


def _prepare(body: MessagesBody, caller: Caller) -> ChatRequest:
    warn_of_skipped(body.all_tools(), caller.caveats)
    return body.to_request()
