"""Turns and their content blocks, and the core messages that they become."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, FailFast, Field

from app.api.bodies import Body
from app.core.requests import ImageUrl, Message, ToolCall

Part = str | ImageUrl


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def part(self) -> Part:
        return self.text


TextBlocks = Annotated[list[TextBlock], FailFast(), BeforeValidator(_as_blocks)]


class Base64Source(Body):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def part(self) -> Part:
        return ImageUrl(self.source.url)


class TextSource(Body):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: TextBlocks

    @property
    def data(self) -> str:
        return _lines(block.text for block in self.content)


class DocumentBlock(Body):
    type: Literal["document"]
    source: TextSource | ContentSource = Field(discriminator="type")
    title: str = ""
    context: str = ""

    def part(self) -> Part:
        return _lines([self.title, self.context, self.source.data])


class SearchResultBlock(Body):
    type: Literal["search_result"]
    title: str
    source: str
    content: TextBlocks

    def part(self) -> Part:
        return _lines([self.title, self.source, *(block.text for block in self.content)])


class ToolReferenceBlock(Body):
    """What a client's own tool search found. The model has been shown every tool already."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Part:
        return self.tool_name


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Readable, Field(discriminator="type")]],
        FailFast(),
        BeforeValidator(_as_blocks),
    ] = []
    is_error: bool = False

    def message(self) -> Message:
        # Templates have no place for the flag, and the model has to know.
        prefix = ("Error:",) if self.is_error else ()
        return Message("tool", (*prefix, *_parts(self.content)), tool_call_id=self.tool_use_id)


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ThinkingBlock(Body):
    # Redacted thinking is encrypted for Anthropic's own models, so it adds nothing here.
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class UserTurn(Body):
    role: Literal["user"]
    content: Annotated[
        list[Annotated[Readable | ToolResultBlock, Field(discriminator="type")]],
        FailFast(),
        BeforeValidator(_as_blocks),
    ]

    def messages(self) -> Iterator[Message]:
        results = [block for block in self.content if isinstance(block, ToolResultBlock)]
        rest = [block for block in self.content if not isinstance(block, ToolResultBlock)]
        # Templates want results straight after the calls that they answer.
        yield from (result.message() for result in results)
        if rest or not results:
            yield Message("user", _parts(rest))


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: Annotated[
        list[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]],
        FailFast(),
        BeforeValidator(_as_blocks),
    ]

    def messages(self) -> Iterator[Message]:
        blocks = self.content
        yield Message(
            "assistant",
            _parts(block for block in blocks if isinstance(block, TextBlock)),
            reasoning=_lines(b.thinking for b in blocks if isinstance(b, ThinkingBlock)) or None,
            tool_calls=tuple(block.call() for block in blocks if isinstance(block, ToolUseBlock)),
        )


class SystemTurn(Body):
    role: Literal["system"]
    content: TextBlocks

    def messages(self) -> Iterator[Message]:
        yield Message("system", _parts(self.content))


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def merge_turns(turns: Iterable[Turn]) -> list[Turn]:
    """Neighbouring turns with one role count as a single turn in this API."""
    merged = []
    for _, group in groupby(turns, key=lambda turn: turn.role):
        run = list(group)
        blocks = [block for turn in run for block in turn.content]
        merged.append(run[0].model_copy(update={"content": blocks}))
    return merged


def _parts(blocks: Iterable[Readable]) -> tuple[Part, ...]:
    return tuple(block.part() for block in blocks)


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(text for text in texts if text)
