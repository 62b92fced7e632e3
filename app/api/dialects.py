"""Tells which API a body was written for, on the routes that take more than one."""

from collections.abc import Iterator
from typing import Any, Literal, cast, get_args

from fastapi import Request

from app.core.errors import InvalidRequestError

Dialect = Literal["chat", "responses", "anthropic"]

_RESPONSES_FIELDS = {"input", "instructions", "previous_response_id"}
# Each of these belongs to one API, in a body, a message, a part of a message or a tool.
_CHAT_FIELDS = {"function", "functions", "tool_calls", "tool_call_id", "image_url"}
_ANTHROPIC_FIELDS = {
    "system", "stop_sequences", "output_config", "input_schema", "tool_use_id", "source",
}  # fmt: skip
_ANTHROPIC_BLOCKS = ("tool_use", "redacted_thinking")


def dialect_of(request: Request, body: dict[str, Any]) -> Dialect:
    """The one that `?dialect=` names, or else the one whose fields the body has."""
    if (named := request.query_params.get("dialect")) is not None:
        if named not in get_args(Dialect):
            choices = ", ".join(get_args(Dialect))
            raise InvalidRequestError(f"'dialect' must be one of: {choices}.", param="dialect")
        return cast(Dialect, named)
    given = {name for name, value in body.items() if value is not None}
    if not given & {"messages", "prompt", "content"} and given & _RESPONSES_FIELDS:
        return "responses"
    objects = list(_objects(body))
    names = {name for each in objects for name, value in each.items() if value is not None}
    if "messages" not in given or names & _CHAT_FIELDS:
        if {"system", "messages"} <= given:
            raise InvalidRequestError(
                "'system' is Anthropic's field, but the rest of the body is OpenAI's. "
                "Send it as a message, or name the API with '?dialect='.",
                param="system",
            )
        return "chat"
    has_blocks = any(each.get("type") in _ANTHROPIC_BLOCKS for each in objects)
    thinking = body.get("thinking")
    # OpenAI's clients send `thinking` to some vendors too, but without these options.
    thinks = isinstance(thinking, dict) and (
        thinking.get("type") == "adaptive" or "budget_tokens" in thinking
    )
    is_named = "anthropic-version" in request.headers
    return "anthropic" if is_named or has_blocks or thinks or names & _ANTHROPIC_FIELDS else "chat"


def _objects(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The body, its tools, its messages and their parts."""
    yield body
    yield from _members(body, "tools")
    for message in _members(body, "messages"):
        yield message
        yield from _members(message, "content")


def _members(parent: dict[str, Any], name: str) -> list[dict[str, Any]]:
    items = parent.get(name)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
