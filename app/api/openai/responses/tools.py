"""The Responses API's tools, and their mapping to and from the plain functions that models know."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from app.api.bodies import Body, ByType, Parameters, Unsupported
from app.api.tools import FunctionDefinition, HostedTool
from app.core.errors import InvalidRequestError
from app.core.requests import NamedTool, Tool, ToolChoice


class FunctionTool(FunctionDefinition):
    """A function that the model may call. With `strict`, an unenforceable schema is refused."""

    unsupported = {"function": Unsupported("On this route, its fields go on the tool itself.")}

    type: Literal["function"]
    parameters: Parameters = {"type": "object", "properties": {}}


class TextFormat(Body):
    """A custom tool's input may be any text."""

    type: Literal["text"] = "text"


class GrammarFormat(Body):
    """A grammar for a custom tool's input. The model sees it, and it is enforced if it can be."""

    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Body):
    """A tool that takes free text. The model sees a function with one string, `input`."""

    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str = ""
    format: TextFormat | GrammarFormat = Field(TextFormat(), discriminator="type")

    def to_tool(self) -> Tool:
        text, lark = {"type": "string"}, None
        if isinstance(self.format, GrammarFormat):
            if self.format.syntax == "regex":
                text["pattern"] = f"^(?:{self.format.definition})$"
            else:
                lark = self.format.definition
                text["description"] = f"Text in this Lark grammar:\n{lark}"
        schema = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        # Strict, so that a regex which cannot be enforced is refused instead of dropped.
        return Tool(self.name, self.description, schema, strict=True, input_grammar=lark)


class Namespace(Body):
    """A group of tools. The model sees each as `NAMESPACE__NAME`."""

    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        fail_fast=True
    )


AnyTool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, ByType()]


class ToolName(Body):
    """One of the request's tools, by name."""

    type: str
    # Hosted tools have none.
    name: str = ""
    namespace: str | None = None


class ForcedTool(ToolName):
    """Forces a call to the named tool."""

    type: Literal["function", "custom"]
    name: str


class AllowedTools(Body):
    """Restricts the model to some of the request's tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolName] = Field(fail_fast=True)

    @field_validator("tools")
    @classmethod
    def _skip_hosted(cls, tools: list[ToolName]) -> list[ToolName]:
        return [tool for tool in tools if tool.name]


def _choice_kind(choice: object) -> object:
    if isinstance(choice, str):
        return "mode"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "allowed_tools" if kind == "allowed_tools" else "tool"


AnyToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("mode")]
    | Annotated[ForcedTool, Tag("tool")]
    | Annotated[AllowedTools, Tag("allowed_tools")],
    Discriminator(_choice_kind),
]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True, slots=True)
class DeclaredTool:
    """A tool's name and kind as the client declared them, before it was flattened."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ToolRegistry:
    """A request's tools, flattened for the model. It maps each call back to the client's tool."""

    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self._functions: dict[str, Tool] = {}
        self._declared: dict[str, DeclaredTool] = {}
        for tool, namespace in _flatten(tools):
            name = flat_name(tool.name, namespace)
            if name in self._functions:
                raise InvalidRequestError(
                    f"Two tools are both called {name!r}. Rename one.", param="tools"
                )
            self._functions[name] = replace(tool.to_tool(), name=name)
            self._declared[name] = DeclaredTool(tool.name, namespace, isinstance(tool, CustomTool))

    def declared(self, name: str) -> DeclaredTool:
        return self._declared.get(name) or DeclaredTool(name)

    def offer(self, choice: AnyToolChoice) -> tuple[tuple[Tool, ...], ToolChoice]:
        """The tools that the model is shown, and what it must do with them."""
        if isinstance(choice, AllowedTools):
            allowed = {self._find(tool.name, tool.namespace) for tool in choice.tools}
            return tuple(f for f in self._functions.values() if f.name in allowed), choice.mode
        functions = tuple(self._functions.values())
        if isinstance(choice, ForcedTool):
            return functions, NamedTool(self._find(choice.name, choice.namespace))
        return functions, choice

    def _find(self, name: str, namespace: str | None) -> str:
        if (flat := flat_name(name, namespace)) in self._functions:
            return flat
        raise InvalidRequestError(
            f"tool_choice names {flat!r}, which is not in tools. "
            "For a tool inside a namespace, give its 'namespace' too.",
            param="tool_choice",
        )


def _flatten(tools: Iterable[AnyTool]) -> Iterator[tuple[FunctionTool | CustomTool, str | None]]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for member in tool.tools:
                # A namespace's description stands in for those that its members lack.
                described = {"description": member.description or tool.description}
                yield member.model_copy(update=described), tool.name
        elif not isinstance(tool, HostedTool):
            yield tool, None
