"""Ollama's messages and tools, and their conversion to `Message`s and `Tool`s."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from app.api.bodies import Body, Strings
from app.api.tools import CalledFunction, FunctionDefinition
from app.chat.attachments.files import is_data_url
from app.core.requests import ImageUrl, Message, Part, Role, Tool, ToolCall


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class OllamaTool(Body):
    """A function that the model may call and the client runs."""

    function: FunctionDefinition

    def to_tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, _as_json_schema(function.parameters))


class OllamaToolCall(Body):
    """A tool call that the model made earlier."""

    id: str = ""
    function: CalledFunction


class OllamaMessage(Body):
    """One message of the conversation."""

    role: Annotated[Role, BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: Strings = Field([], description="Each in base64.")
    tool_calls: list[OllamaToolCall] = Field([], fail_fast=True)
    tool_name: str = ""
    tool_call_id: str = ""


def to_content(text: str, images: Iterable[str]) -> tuple[Part, ...]:
    """Ollama shows the model a message's images before its text."""
    urls = (image if is_data_url(image) else f"data:image/*;base64,{image}" for image in images)
    return (*map(ImageUrl, urls), *([text] if text else []))


def to_messages(messages: Iterable[OllamaMessage]) -> Iterator[Message]:
    """Most clients send no ids, which templates need to pair a result with its call."""
    unanswered = _Unanswered(())
    for index, message in enumerate(messages):
        calls = tuple(
            call.function.to_call(call.id or f"call_{index}_{position}")
            for position, call in enumerate(message.tool_calls)
        )
        if calls:
            unanswered = _Unanswered(calls)
        answered = unanswered.take(message) if message.role == "tool" else None
        yield Message(
            message.role,
            to_content(message.content, message.images),
            name=answered.name if answered else message.tool_name or None,
            reasoning=message.thinking or None,
            tool_calls=calls,
            tool_call_id=answered.id if answered else message.tool_call_id or None,
        ).at(index)


class _Unanswered:
    """The calls of one message that have no result yet."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self._calls = dict(enumerate(calls))
        self._by_id: defaultdict[str, deque[int]] = defaultdict(deque)
        # A result that names no tool fits any call.
        self._by_name = defaultdict(deque, {"": deque(self._calls)})
        for place, call in enumerate(calls):
            self._by_id[call.id].append(place)
            self._by_name[call.name].append(place)

    def take(self, result: OllamaMessage) -> ToolCall | None:
        """Removes the call that a result answers: the one with its id, else the first that fits."""
        for places in self._by_id[result.tool_call_id], self._by_name[result.tool_name]:
            while places:
                if call := self._calls.pop(places.popleft(), None):
                    return call
        return None


def _as_json_schema(schema: Any) -> Any:
    """Go clients send unset keywords as null or "", and Python's writes a union as "a, b"."""
    if not isinstance(schema, dict):
        return schema
    kept = {k: v for k, v in schema.items() if v is not None or k in ("const", "default")}
    if (kind := kept.get("type")) == "":
        del kept["type"]
    elif isinstance(kind, str) and "," in kind:
        kept["type"] = [each.strip() for each in kind.split(",")]
    if isinstance(properties := kept.get("properties"), dict):
        kept["properties"] = {name: _as_json_schema(each) for name, each in properties.items()}
    return kept
