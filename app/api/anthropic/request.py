"""A request's body, and the core request that it becomes."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Discriminator, Field, Tag

from app.api.anthropic.content import TextBlocks, Turn, merge_turns
from app.api.bodies import Body, Count, Strings, Unsupported, example
from app.api.hosted_tools import HostedTool
from app.api.openai.generation import GenerationFields
from app.core.requests import ChatRequest, Message, NamedTool, OutputFormat, Tool, ToolChoice

# Claude Code opens its system prompt with this line and changes it in every request, which would
# leave no prefix to cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ClientTool(Body):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


def _tool_kind(tool: object) -> str:
    is_hosted = isinstance(tool, dict) and tool.get("type") not in (None, "custom")
    return "hosted" if is_hosted else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_kind),
]


class ToolMode(Body):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        return "required" if self.type == "any" else self.type


class ForcedTool(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        return NamedTool(self.name)


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class SchemaFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: SchemaFormat | None = None


class MessagesBody(GenerationFields):
    model_config = example(messages=[{"role": "user", "content": "Name a tree."}], max_tokens=32)
    unsupported = {
        **GenerationFields.unsupported,
        "n": Unsupported("Use /v1/chat/completions for several choices.", harmless=(1,)),
        "container": Unsupported("This server runs no code."),
        "mcp_servers": Unsupported("Connect from the client, and send 'tools'.", harmless=([],)),
    }

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: TextBlocks = []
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
        generation = self.generation()
        stopping = generation["stopping"]
        strings = (*stopping.strings, *filter(None, self.stop_sequences))
        generation["stopping"] = replace(stopping, strings=strings)
        thinks = self.thinking.type != "disabled"
        return ChatRequest(
            **generation,
            messages=tuple(self._messages()),
            tools=tuple(
                Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if isinstance(tool, ClientTool)
            ),
            tool_choice=self.tool_choice.choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            enable_thinking=thinks,
            thinking_budget=self.thinking.budget_tokens if thinks else None,
            include_reasoning=thinks and self.thinking.display != "omitted",
            reasoning_effort=self.output_config.effort if thinks else None,
        )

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
        for turn in merge_turns(self.messages):
            yield from turn.messages()
