"""Input items, and their conversion to `Message`s. Any output item is a valid input item."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from app.api.bodies import (
    Body,
    ByType,
    OtherPart,
    Parts,
    TextPart,
    TypeName,
    Unsupported,
    file_part,
    not_inline,
)
from app.api.openai.messages import RefusalPart
from app.api.openai.responses.tools import AnyTool, flat_name
from app.chat.attachments.files import is_data_url
from app.core.requests import ImageUrl, Message, Part, ToolCall


class ImagePart(Body):
    """An image, as a data URL or on a host in `server.image_hosts`."""

    type: Literal["input_image"]
    image_url: str | None = None

    def to_part(self, param: str) -> Part:
        url = self.image_url
        return not_inline("image", f"{param}.image_url") if url is None else ImageUrl(url)


class FilePart(Body):
    """An attached text file, PDF or image."""

    type: Literal["input_file"]
    file_data: str | None = Field(None, description="A data URL, or base64.")
    file_url: str = Field("", description="Only a data URL is read.")
    filename: str = ""

    def to_part(self, param: str) -> Part:
        data = self.file_url if is_data_url(self.file_url) else self.file_data
        return file_part(data, self.filename, param)


Content = Parts[Annotated[TextPart | RefusalPart | ImagePart | FilePart | OtherPart, ByType()]]


class MessageItem(Body):
    """One message of the conversation."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []

    def message(self, param: str) -> Message:
        return Message(self.role, _to_parts(self.content, f"{param}.content"))


class Thought(Body):
    """A piece of earlier reasoning."""

    text: str


class ReasoningItem(Body):
    """The model's earlier reasoning. `encrypted_content` cannot be read, and is skipped."""

    type: Literal["reasoning"]
    content: list[Thought] = Field([], fail_fast=True)
    summary: list[Thought] = Field([], fail_fast=True)
    encrypted_content: str | None = None

    def message(self, param: str) -> Message:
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
    """A function call that the model made earlier."""

    type: Literal["function_call"]
    arguments: str

    def message(self, param: str) -> Message:
        return self._message(self.arguments)


class CustomToolCall(_Call):
    """A call to a custom tool that the model made earlier."""

    type: Literal["custom_tool_call"]
    input: str

    def message(self, param: str) -> Message:
        return self._message(json.dumps({"input": self.input}, ensure_ascii=False))


class CallOutput(Body):
    """The result of a tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content = []

    def message(self, param: str) -> Message:
        return Message("tool", _to_parts(self.output, f"{param}.output"), tool_call_id=self.call_id)


class AdditionalTools(Body):
    """Tools that are offered besides those in `tools`."""

    type: Literal["additional_tools"]
    tools: list[AnyTool] = Field(fail_fast=True)


class ForeignItem(Body):
    """An item that only another server can read, such as a call to its own tools. It is skipped."""

    unsupported = {
        "role": Unsupported("Give a message the type 'message'.", harmless=("assistant",))
    }

    type: TypeName


class ItemReference(Body):
    """An output item of a stored response, by its id."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    """Messages and references may leave their type out."""
    if isinstance(item, dict) and item.get("type") is None:
        is_reference = "id" in item and "role" not in item
        return {**item, "type": "item_reference" if is_reference else "message"}
    return item


Item = (
    MessageItem
    | ReasoningItem
    | FunctionCall
    | CustomToolCall
    | CallOutput
    | AdditionalTools
    | ForeignItem
)
InputItem = Annotated[Item | ItemReference, ByType(), BeforeValidator(_with_type)]


def to_messages(items: Iterable[Item], stored: int) -> Iterator[Message]:
    """A model's turn arrives as separate items (reasoning, text, calls); templates want one.

    The first `stored` items come from an earlier response, and the rest from `input`.
    """
    messages = (
        item.message(f"input[{index}]" if index >= 0 else "previous_response_id").at(index)
        for index, item in enumerate(items, -stored)
        if not isinstance(item, AdditionalTools | ForeignItem)
    )
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "assistant":
            yield Message.joined(list(run))
        else:
            yield from run


def skipped_items(items: Iterable[Item]) -> Iterator[str]:
    for item in items:
        if isinstance(item, ForeignItem):
            yield item.type
        elif isinstance(item, ReasoningItem) and item.encrypted_content and not item.content:
            yield "encrypted_content"


def _to_parts(content: Content, param: str) -> tuple[Part, ...]:
    return tuple(part.to_part(f"{param}[{index}]") for index, part in enumerate(content))
