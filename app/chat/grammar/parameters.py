"""A tool's parameters, as its grammar and its parser both read them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from app.chat.grammar.errors import Deadline, GrammarError, bounded_nesting
from app.chat.grammar.schema import APPLICATORS, NOTHING, TYPES, Schema
from app.chat.grammar.shapes import Nodes, Shape, Shapes
from app.core.requests import Tool


def parameters_of(tool: Tool, deadline: Deadline) -> Schema:
    contents = tool.parameters or {"properties": {}}
    schema = Schema(contents, tool.name, deadline, strict=tool.strict)
    root = schema.root
    root.types &= {"object"}
    if not root.types:
        raise GrammarError("its 'type' must be 'object'")
    # Elsewhere an empty `properties` is a map, but here it is a function without parameters.
    wants_more = root.required or root.least or APPLICATORS & contents.keys()
    if contents.get("properties") in ({}, []) and not wants_more:
        root.other_properties = root.other_properties or NOTHING
    return schema


class Expected:
    """What may stand at one place in a call. It tells `7` the number from `7` the text.

    Where the schema could not be followed, the model was free to write anything.
    """

    def __init__(self, shapes: Shapes | None = None, options: Iterable[Nodes] = ()) -> None:
        self._shapes = shapes
        self._found: list[Shape] = []
        if shapes:
            # The thread has done other work since the last place was looked up.
            shapes.schema.deadline = Deadline()
            with suppress(GrammarError), bounded_nesting():
                self._found = [shape for nodes in options for shape in shapes.of(nodes)]
        self.types = frozenset[str]().union(*(shape.types for shape in self._found)) or TYPES

    @classmethod
    def of(cls, tool: Tool) -> "Expected":
        with suppress(GrammarError), bounded_nesting():
            schema = parameters_of(tool, Deadline())
            return cls(Shapes(schema), [(schema.root,)])
        return cls()

    def member(self, name: str) -> "Expected":
        return Expected(self._shapes, (each.written_value(name) for each in self._having("object")))

    def item(self, index: int) -> "Expected":
        return Expected(self._shapes, (each.item(index) for each in self._having("array")))

    @property
    def keys(self) -> set[str]:
        """The properties that the schema names here."""
        return {name for shape in self._having("object") for name in shape.keys}

    def lists(self, text: str) -> bool:
        return any(text in (shape.values or ()) for shape in self._found)

    def admits(self, value: Any) -> bool:
        """A close check, though not of lengths, nor that all members fit one branch of a union."""
        if isinstance(value, dict):
            is_whole = any(each.required.keys() <= value.keys() for each in self._having("object"))
            fits = is_whole and all(self.member(name).admits(v) for name, v in value.items())
        elif isinstance(value, list):
            fits = "array" in self.types and all(
                self.item(n).admits(v) for n, v in enumerate(value)
            )
        else:
            fits = any(shape.admits(value) for shape in self._found)
        return fits or not self._found

    def _having(self, kind: str) -> list[Shape]:
        return [shape for shape in self._found if kind in shape.types]
