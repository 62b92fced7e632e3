"""Anthropic's turns, and their conversion to `Message`s."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from app.api.anthropic.blocks import (
    CompactionBlock,
    OtherBlock,
    Readable,
    TextBlock,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    lines,
    parts_of,
)
from app.api.anthropic.tools import ClientTool, ToolChangeBlock
from app.api.bodies import Body, ByType, Parts
from app.core.requests import Message

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class UserTurn(Body):
    """A message from the user, which may also hold tool results."""

    role: Literal["user"]
    content: Parts[Annotated[Readable | ToolResultBlock | ToolChangeBlock, ByType()]]

    def messages(self, param: str, is_past: bool) -> Iterator[Message]:
        yield from (b.message(param) for b in self.content if isinstance(b, ToolResultBlock))
        parts = parts_of(self.content, param)
        # Once turns are joined, a message's place no longer says if its parts are new.
        marked = (p if isinstance(p, str) else replace(p, is_history=is_past) for p in parts)
        if parts or not self.content:
            yield Message("user", tuple(marked))


_AssistantBlock = (
    TextBlock | ThinkingBlock | ToolUseBlock | CompactionBlock | ToolChangeBlock | OtherBlock
)


class AssistantTurn(Body):
    """An earlier reply, or the start of this one if it comes last."""

    role: Literal["assistant"]
    content: Parts[Annotated[_AssistantBlock, ByType()]]

    def messages(self, param: str, is_past: bool) -> Iterator[Message]:
        blocks = self.content
        yield Message(
            "assistant",
            parts_of((block for block in blocks if not isinstance(block, OtherBlock)), param),
            reasoning=lines(b.thinking for b in blocks if isinstance(b, ThinkingBlock)) or None,
            tool_calls=tuple(block.call() for block in blocks if isinstance(block, ToolUseBlock)),
        )


class TurnConfig(Body):
    """Settings that hold from this turn on."""

    effort: Effort | None = None


class SystemTurn(Body):
    """Instructions in the middle of a conversation."""

    role: Literal["system"]
    content: Parts[Annotated[TextBlock | ToolChangeBlock, Field(discriminator="type")]] = []
    output_config: TurnConfig = TurnConfig()
    clear_at: Literal["next_user_message", "never"] = "never"

    def messages(self, param: str, is_past: bool) -> Iterator[Message]:
        parts = parts_of(self.content, param)
        if any(parts) and not (is_past and self.clear_at == "next_user_message"):
            yield Message("system", parts)


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def to_messages(turns: Sequence[Turn]) -> Iterator[Message]:
    """Converts turns, joining neighbours of one role, which this API counts as a single turn."""
    newest = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages = (
        message.at(index)
        for index, turn in enumerate(turns)
        for message in turn.messages(f"messages[{index}]", is_past=index < newest)
    )
    for _, group in groupby(messages, key=lambda m: "user" if m.role == "tool" else m.role):
        run = list(group)
        # Templates want results straight after the calls that they answer.
        yield from (message for message in run if message.role == "tool")
        if rest := [message for message in run if message.role != "tool"]:
            yield Message.joined(rest)


def first_mentions(turns: Sequence[Turn]) -> dict[str, int]:
    """For each tool that a block adds, finds or calls, the index of the first such turn."""
    mentions: dict[str, int] = {}
    for index, turn in enumerate(turns):
        for block in turn.content:
            for name in _mentioned_tools(block):
                mentions.setdefault(name, index)
    return mentions


def _mentioned_tools(block: object) -> Iterator[str]:
    match block:
        case ToolChangeBlock(type="tool_addition", tool=tool):
            yield tool.definition.name if isinstance(tool.definition, ClientTool) else tool.name
        case ToolReferenceBlock(tool_name=name) | ToolUseBlock(name=name):
            yield name
        case ToolResultBlock(content=content):
            yield from (each.tool_name for each in content if isinstance(each, ToolReferenceBlock))


def skipped_blocks(turns: Sequence[Turn]) -> Iterator[str]:
    """The types of the blocks that only Anthropic can read, such as its own tools' results."""
    blocks = (block for turn in turns if isinstance(turn, AssistantTurn) for block in turn.content)
    return (block.type for block in blocks if isinstance(block, OtherBlock))
