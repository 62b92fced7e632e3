"""A request's tools, and the blocks that change them during a conversation."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Discriminator, Field, Tag

from app.api.bodies import Body, Parameters, TypeName
from app.api.tools import HostedTool
from app.core.requests import Tool


class ClientTool(Body):
    """A tool that the model may call and the client runs."""

    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Parameters
    strict: bool = False
    defer_loading: bool = Field(False, description="Shown to the model once a block names it.")

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


def _tool_kind(tool: Any) -> str:
    is_hosted = isinstance(tool, dict) and tool.get("type") not in (None, "custom")
    return "hosted" if is_hosted else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_kind),
]


class ChangedTool(Body):
    """A tool's definition, or a reference to one by name."""

    type: TypeName = "tool_reference"
    name: str = Field("", validation_alias=AliasChoices("name", "tool_name"))
    definition: AnyTool | None = None


class ToolChangeBlock(Body):
    """Adds or removes a tool in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


def after_changes(tools: Iterable[AnyTool], changes: Iterable[ToolChangeBlock]) -> list[AnyTool]:
    """The tools that remain after all changes."""
    declared = list(tools)
    defined: dict[str, ClientTool] = {}
    removed: set[str] = set()
    for change in changes:
        tool = change.tool
        if isinstance(tool.definition, ClientTool):
            defined[tool.definition.name] = tool.definition
            removed.discard(tool.definition.name)
        elif tool.type != "tool_reference":
            declared.append(tool.definition or HostedTool(type=tool.type))
        elif change.type == "tool_removal":
            removed.add(tool.name)
        else:
            removed.discard(tool.name)
    # A tool that is defined again keeps its place.
    current = [defined.pop(t.name, t) if isinstance(t, ClientTool) else t for t in declared]
    current += defined.values()
    return [tool for tool in current if isinstance(tool, HostedTool) or tool.name not in removed]
