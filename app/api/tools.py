"""The tools and tool calls that several dialects spell alike."""

from collections.abc import Iterable
from typing import Any

import msgspec
from pydantic import BaseModel, Field

from app.api.bodies import Body, Parameters, TypeName
from app.core.caller import Caveat, Caveats
from app.core.requests import Tool, ToolCall


class HostedTool(BaseModel):
    """A tool that only its vendor can run. It is skipped, and named in `x-skipped-tools`."""

    type: TypeName


def warn_of_skipped(tools: Iterable[object], caveats: Caveats) -> None:
    """Agents send hosted tools, such as web search, unasked, and break if they are refused."""
    caveats.add(Caveat.SKIPPED_TOOLS, (tool.type for tool in tools if isinstance(tool, HostedTool)))


class FunctionName(Body):
    """A function, by name."""

    name: str = Field(min_length=1)


class FunctionDefinition(FunctionName):
    """A function that the model may call. With `strict`, an unenforceable schema is refused."""

    description: str = ""
    parameters: Parameters = {}
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class CalledFunction(Body):
    """A function that the model called earlier, with its arguments."""

    name: str
    arguments: str | dict[str, Any] = "{}"

    def to_call(self, call_id: str) -> ToolCall:
        arguments = self.arguments
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        return ToolCall(call_id, self.name, text)
