"""Anthropic's content blocks, and their conversion. `param` is a block's place in the body."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from app.api.bodies import Body, ByType, OtherPart, Parts, not_inline
from app.core.requests import File, ImageUrl, Message, Part, ToolCall


class TextBlock(Body):
    """Plain text."""

    type: Literal["text"]
    text: str

    def parts(self, param: str) -> list[Part]:
        return [self.text]


class Base64Source(Body):
    """Data that is sent inline, as base64."""

    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    """A URL. Only images are fetched, and only from hosts in `server.image_hosts`."""

    type: Literal["url"]
    url: str


class FileSource(Body):
    """A reference to an uploaded file. Only batches read those."""

    type: Literal["file"]


class ImageBlock(Body):
    """An image, for a vision model."""

    type: Literal["image"]
    source: Base64Source | UrlSource | FileSource = Field(discriminator="type")

    def parts(self, param: str) -> list[Part]:
        if isinstance(self.source, FileSource):
            return [not_inline("image", f"{param}.source")]
        return [ImageUrl(self.source.url)]


class TextSource(Body):
    """A document's plain text."""

    type: Literal["text"]
    data: str


class ContentSource(Body):
    """A document made of text and image blocks."""

    type: Literal["content"]
    content: Parts[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]]


class DocumentBlock(Body):
    """A document: text, images or a PDF."""

    type: Literal["document"]
    source: TextSource | ContentSource | Base64Source | UrlSource | FileSource = Field(
        discriminator="type"
    )
    title: str = ""
    context: str = ""

    def parts(self, param: str) -> list[Part]:
        parts = [self.title, self.context, *self._body(f"{param}.source")]
        texts = [part for part in parts if isinstance(part, str)]
        return [lines(texts)] if len(texts) == len(parts) else [part for part in parts if part]

    def _body(self, param: str) -> tuple[Part, ...]:
        match self.source:
            case TextSource(data=text):
                return (text,)
            case ContentSource(content=blocks):
                return parts_of(blocks, param)
            case Base64Source(url=url):
                return (File(url, "", param),)
        return (not_inline("file", param),)


class SearchResultBlock(Body):
    """A search result, which the model sees as text."""

    type: Literal["search_result"]
    title: str
    source: str
    content: Parts[TextBlock]

    def parts(self, param: str) -> list[Part]:
        return [lines([self.title, self.source, *(block.text for block in self.content)])]


class ToolReferenceBlock(Body):
    """A tool that the client's own search found. A deferred one is shown from here on."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, param: str) -> list[Part]:
        return [self.tool_name]


class CompactionBlock(Body):
    """Anthropic's summary of earlier turns, which stands in for them."""

    type: Literal["compaction"]
    content: str = ""

    def parts(self, param: str) -> list[Part]:
        return [self.content] if self.content else []


class OtherBlock(OtherPart):
    """A block of a type that no model here can read."""

    def parts(self, param: str) -> list[Part]:
        return [self.to_part(param)]


Readable = (
    TextBlock
    | ImageBlock
    | DocumentBlock
    | SearchResultBlock
    | ToolReferenceBlock
    | CompactionBlock
    | OtherBlock
)


class ToolResultBlock(Body):
    """The result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Annotated[Readable, ByType()]] = []
    is_error: bool = False

    def message(self, param: str) -> Message:
        # Templates have no place for the flag, and the model has to know.
        prefix = ("Error:",) if self.is_error else ()
        content = (*prefix, *parts_of(self.content, param))
        return Message("tool", content, tool_call_id=self.tool_use_id)


class ToolUseBlock(Body):
    """A tool call that the model made earlier."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ThinkingBlock(Body):
    """The model's earlier reasoning. Its signature is not checked."""

    type: Literal["thinking"]
    thinking: str = ""


def parts_of(blocks: Iterable[Body], param: str) -> tuple[Part, ...]:
    """Converts the readable blocks of the content at `param`, and skips the others."""
    return tuple(
        part
        for index, block in enumerate(blocks)
        if isinstance(block, Readable)
        for part in block.parts(f"{param}.content[{index}]")
    )


def lines(texts: Iterable[str]) -> str:
    return "\n".join(text for text in texts if text)
