"""Content blocks, and the core parts that they become. `param` is a block's place in the body."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from app.api.bodies import Body, ByType
from app.api.parts import OtherPart, Parts, not_inline
from app.core.requests import File, ImageUrl, Message, Part, ToolCall


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def parts(self, param: str) -> list[Part]:
        return [self.text]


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


class FileSource(Body):
    type: Literal["file"]


class ImageBlock(Body):
    type: Literal["image"]
    source: Base64Source | UrlSource | FileSource = Field(discriminator="type")

    def parts(self, param: str) -> list[Part]:
        if isinstance(self.source, FileSource):
            return [not_inline("image", f"{param}.source")]
        return [ImageUrl(self.source.url)]


class TextSource(Body):
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: Parts[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]]


class DocumentBlock(Body):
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
    type: Literal["search_result"]
    title: str
    source: str
    content: Parts[TextBlock]

    def parts(self, param: str) -> list[Part]:
        return [lines([self.title, self.source, *(block.text for block in self.content)])]


class ToolReferenceBlock(Body):
    """What a client's own tool search found. The model has been shown every tool already."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, param: str) -> list[Part]:
        return [self.tool_name]


class CompactionBlock(Body):
    """Anthropic's summary of earlier turns, which the client may no longer send."""

    type: Literal["compaction"]
    content: str = ""

    def parts(self, param: str) -> list[Part]:
        return [self.content] if self.content else []


class OtherBlock(OtherPart):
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
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str = ""


def parts_of(blocks: Iterable[Body], param: str) -> tuple[Part, ...]:
    """The parts of the readable ones among the blocks at `param`."""
    return tuple(
        part
        for index, block in enumerate(blocks)
        if isinstance(block, Readable)
        for part in block.parts(f"{param}.content[{index}]")
    )


def lines(texts: Iterable[str]) -> str:
    return "\n".join(text for text in texts if text)
