"""OpenAI's chat messages and their parts, and their conversion to `Message`s."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from pydantic import AliasChoices, Field

from app.api.bodies import Body, ByType, OtherPart, TextPart, file_part
from app.api.tools import CalledFunction
from app.core.requests import ImageUrl, Message, Part, Role, ToolCall


class RefusalPart(Body):
    """An earlier refusal, which the model sees as text."""

    type: Literal["refusal"]
    refusal: str

    def to_part(self, param: str) -> Part:
        return self.refusal


class ImageAddress(Body):
    """Where an image is."""

    url: str = Field(description="A data URL, or one on a host in `server.image_hosts`.")


class ImagePart(Body):
    """An image, for a vision model."""

    type: Literal["image_url"]
    image_url: ImageAddress | str

    def to_part(self, param: str) -> Part:
        image = self.image_url
        return ImageUrl(image if isinstance(image, str) else image.url)


class InlineFile(Body):
    """A file's content and name."""

    file_data: str | None = Field(default=None, description="A data URL, or base64.")
    filename: str = ""


class FilePart(Body):
    """An attached text file, PDF or image."""

    type: Literal["file"]
    file: InlineFile = InlineFile()

    def to_part(self, param: str) -> Part:
        return file_part(self.file.file_data, self.file.filename, param)


class Thought(Body):
    """A piece of earlier reasoning."""

    text: str = ""


class ThinkingPart(Body):
    """Reasoning, as clients replay it from Anthropic, Mistral or the Responses API."""

    type: Literal["thinking", "reasoning"]
    thinking: str | Annotated[list[Thought], Field(fail_fast=True)] = Field(
        "", validation_alias=AliasChoices("thinking", "reasoning", "text", "summary")
    )

    def to_part(self, param: str) -> str:
        thinking = self.thinking
        return thinking if isinstance(thinking, str) else "\n".join(t.text for t in thinking)


class ToolReferencePart(Body):
    """A tool that the client's own search found. A deferred one is shown from here on."""

    type: Literal["tool_reference"]
    name: str

    def to_part(self, param: str) -> Part:
        return self.name


ContentPart = Annotated[
    TextPart | ImagePart | FilePart | RefusalPart | ThinkingPart | ToolReferencePart | OtherPart,
    ByType(),
]


class PastToolCall(Body):
    """A tool call that the model made earlier."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_call(self) -> ToolCall:
        return self.function.to_call(self.id)


class CalledCustomTool(Body):
    """A custom tool that the model called earlier, with its free-text input."""

    name: str
    input: str


class PastCustomCall(Body):
    """A call to a custom tool that the model made earlier."""

    id: str = ""
    type: Literal["custom"]
    custom: CalledCustomTool

    def to_call(self) -> ToolCall:
        arguments = msgspec.json.encode({"input": self.custom.input}).decode()
        return ToolCall(self.id, self.custom.name, arguments)


class ChatMessage(Body):
    """One message of the conversation."""

    role: Role | Literal["function"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = []
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[PastToolCall | PastCustomCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = Field(None, description="The older `tool_calls`.")
    audio: dict[str, Any] | None = Field(None, description="A spoken reply, which is skipped.")

    def to_message(self, param: str, function_id: str) -> Message:
        """`function_id` stands for the id that the older calls and results lack."""
        calls = [call.to_call() for call in self.tool_calls]
        if self.function_call and not calls:
            calls.append(self.function_call.to_call(function_id))
        return Message(
            role="tool" if self.role == "function" else self.role,
            content=self._content(param),
            name=self.name,
            reasoning=self.reasoning_content or self._thoughts(param) or None,
            tool_calls=tuple(calls),
            tool_call_id=self.tool_call_id or (function_id if self.role == "function" else None),
        )

    def mentioned_tools(self) -> list[str]:
        called = [each.function.name for each in self.tool_calls if isinstance(each, PastToolCall)]
        return [
            *called,
            *(each.name for each in self._parts if isinstance(each, ToolReferencePart)),
        ]

    def skipped(self) -> list[str]:
        """The kinds of parts that are left out, because only another server can read them."""
        parts = [part.type for part in self._parts if self._is_foreign(part)]
        return [*parts, "audio"] if self.audio else parts

    @property
    def _parts(self) -> list[ContentPart]:
        return [] if isinstance(self.content, str) else self.content

    def _content(self, param: str) -> tuple[Part, ...]:
        if not self._parts:
            text = self.content or self.refusal
            return (text,) if isinstance(text, str) and text else ()
        return tuple(
            part.to_part(f"{param}.content[{index}]")
            for index, part in enumerate(self._parts)
            if not self._is_foreign(part) and not self._is_thought(part)
        )

    def _thoughts(self, param: str) -> str:
        thoughts = (part for part in self._parts if isinstance(part, ThinkingPart))
        return "\n".join(part.to_part(param) for part in thoughts if self._is_thought(part))

    def _is_foreign(self, part: ContentPart) -> bool:
        return self.role == "assistant" and isinstance(part, OtherPart)

    def _is_thought(self, part: ContentPart) -> bool:
        return self.role == "assistant" and isinstance(part, ThinkingPart)


def to_messages(messages: Iterable[ChatMessage]) -> Iterator[Message]:
    function_id = "call_function"
    for index, message in enumerate(messages):
        if message.function_call:
            function_id = f"call_function_{index}"
        converted = message.to_message(f"messages[{index}]", function_id)
        if converted.tool_calls:
            function_id = converted.tool_calls[0].id
        yield converted.at(index)
