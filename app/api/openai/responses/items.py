"""Input items, and the core messages that they become. An output item is a valid input item."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, FailFast, Field

from app.api.bodies import Body
from app.api.openai.responses.tools import AnyTool, flat_name
from app.core.requests import ImageUrl, Message, ToolCall


class TextPart(Body):
    type: Literal["input_text", "output_text", "text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str


def _as_parts(content: object) -> object:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Content = Annotated[
    list[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]],
    FailFast(),
    BeforeValidator(_as_parts),
]


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []

    def message(self) -> Message:
        return Message(self.role, _core_content(self.content))


class Thought(Body):
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[Thought] = Field([], fail_fast=True)
    summary: list[Thought] = Field([], fail_fast=True)

    def message(self) -> Message:
        text = "\n".join(thought.text for thought in self.content or self.summary)
        return Message("assistant", reasoning=text or None)


class _Call(Body):
    call_id: str
    name: str
    namespace: str | None = None

    def _message(self, arguments: str) -> Message:
        call = ToolCall(self.call_id, flat_name(self.name, self.namespace), arguments)
        return Message("assistant", tool_calls=(call,))


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str

    def message(self) -> Message:
        return self._message(self.arguments)


class CustomToolCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    def message(self) -> Message:
        return self._message(json.dumps({"input": self.input}, ensure_ascii=False))


class CallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content = []

    def message(self) -> Message:
        return Message("tool", _core_content(self.output), tool_call_id=self.call_id)


class AdditionalTools(Body):
    type: Literal["additional_tools"]
    tools: list[AnyTool] = Field(fail_fast=True)


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    """Messages and references may leave their type out."""
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = "id" in item and "role" not in item
        return {**item, "type": "item_reference" if is_reference else "message"}
    return item


Item = MessageItem | ReasoningItem | FunctionCall | CustomToolCall | CallOutput | AdditionalTools
InputItem = Annotated[
    Item | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)
]


def to_messages(items: Iterable[Item]) -> Iterator[Message]:
    """A model's turn arrives as separate items (reasoning, text, calls); templates want one."""
    messages = (item.message() for item in items if not isinstance(item, AdditionalTools))
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "assistant":
            yield _one_turn(list(run))
        else:
            yield from run


def _one_turn(pieces: list[Message]) -> Message:
    return Message(
        "assistant",
        tuple(part for piece in pieces for part in piece.content),
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )


def _core_content(content: Content) -> tuple[str | ImageUrl, ...]:
    return tuple(
        ImageUrl(part.image_url) if isinstance(part, ImagePart) else part.text for part in content
    )
