"""The body of `/v1/messages`, and its conversion to a `ChatRequest`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from app.api.anthropic.blocks import TextBlock
from app.api.anthropic.tools import AnyTool, ClientTool, ToolChangeBlock, after_changes
from app.api.anthropic.turns import (
    Effort,
    SystemTurn,
    Turn,
    first_mentions,
    skipped_blocks,
    to_messages,
)
from app.api.bodies import Body, Parts, Strings, TokenLimit, Unsupported, example, token_limit
from app.api.generation import GenerationFields
from app.api.tools import HostedTool
from app.core.requests import ChatRequest, Message, NamedTool, OutputFormat, Tool, ToolChoice

# Claude Code opens its system prompt with this line and changes it in every request, which would
# leave no prefix to cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ToolMode(Body):
    """Whether the model may call tools (`auto`), must call one (`any`), or may not (`none`)."""

    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        return "required" if self.type == "any" else self.type


class ForcedTool(Body):
    """Forces a call to the named tool."""

    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        return NamedTool(self.name)


class Thinking(Body):
    """Whether the model reasons first, for how long, and whether the reply shows it."""

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: TokenLimit | None = None
    # The last two ask for short remarks in place of the reasoning, and models here write none.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class SchemaFormat(Body):
    """A JSON schema that the reply must follow."""

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    """The reasoning effort, and the format of the reply."""

    effort: Effort | None = None
    format: SchemaFormat | None = None


class MessagesBody(GenerationFields):
    """A conversation to continue, in Anthropic's format."""

    model_config = example(messages=[{"role": "user", "content": "Name a tree."}], max_tokens=32)
    unsupported = {
        **GenerationFields.unsupported,
        "n": Unsupported("Use /v1/chat/completions for several choices.", harmless=(1,)),
        "container": Unsupported("This server runs no code."),
        "mcp_servers": Unsupported("Connect from the client, and send 'tools'.", harmless=([],)),
    }

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Parts[TextBlock] = []
    stop_sequences: Strings = []
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: ToolMode | ForcedTool = Field(ToolMode(), discriminator="type")
    # Off unless asked for, as at Anthropic: its clients read `content[0].text`.
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = Field(
        None, description="The older `output_config.format`."
    )

    def to_request(self) -> ChatRequest:
        thinks = self.thinking.type != "disabled"
        return ChatRequest(
            **self.generation(),
            messages=tuple(self._messages()),
            skipped_history=frozenset(skipped_blocks(self.messages)),
            tools=tuple(self._client_tools()),
            tool_choice=self.tool_choice.choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            enable_thinking=thinks,
            thinking_budget=token_limit(self.thinking.budget_tokens) if thinks else None,
            include_reasoning=thinks and self.thinking.display == "summarized",
            reasoning_effort=self._effort() if thinks else None,
        )

    def all_tools(self) -> list[AnyTool]:
        blocks = (block for turn in self.messages for block in turn.content)
        return after_changes(self.tools, (b for b in blocks if isinstance(b, ToolChangeBlock)))

    def _client_tools(self) -> Iterator[Tool]:
        tools, mentions = self.all_tools(), first_mentions(self.messages)
        # Anthropic's own search cannot run here, so nothing would ever reveal a deferred tool.
        can_defer = not any(
            isinstance(tool, HostedTool) and tool.type.startswith("tool_search") for tool in tools
        )
        shown_first = {
            tool.name
            for tool in self.tools
            if isinstance(tool, ClientTool) and not (tool.defer_loading and can_defer)
        }
        for tool in tools:
            if isinstance(tool, ClientTool):
                is_late = tool.name not in shown_first
                added_at = mentions.get(tool.name) if is_late else None
                is_forced = self.tool_choice.choice() == NamedTool(tool.name)
                yield replace(
                    tool.to_tool(), added_at=added_at, is_deferred=is_late and not is_forced
                )

    def _effort(self) -> Effort | None:
        """The effort of the last system turn that sets one, or else the request's."""
        turns = (turn for turn in reversed(self.messages) if isinstance(turn, SystemTurn))
        efforts = (turn.output_config.effort for turn in turns)
        return next(filter(None, efforts), self.output_config.effort)

    def _stop_strings(self) -> list[str]:
        return super()._stop_strings() + self.stop_sequences

    def _formats(self) -> list[OutputFormat]:
        own = {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }
        schemas = [OutputFormat("json_schema", f.schema_, name) for name, f in own.items() if f]
        return super()._formats() + schemas

    def _messages(self) -> Iterator[Message]:
        texts = (_BILLING_LINE.sub("", block.text) for block in self.system)
        if system := "\n\n".join(filter(None, texts)):
            yield Message("system", (system,))
        yield from to_messages(self.messages)
