"""A tool's parameters, as its grammar and its parser both read them."""

from contextlib import suppress

from app.chat.grammar.errors import Deadline, GrammarError, bounded_nesting
from app.chat.grammar.schema import APPLICATORS, NOTHING, TYPES, Schema
from app.chat.grammar.shapes import Shapes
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


class ParameterTypes:
    """Tells `7` the number from `7` the text, in formats that do not quote strings."""

    def __init__(self, tool: Tool) -> None:
        self._shapes: Shapes | None = None
        # A schema that cannot be read has left the model free to write anything.
        with suppress(GrammarError), bounded_nesting():
            self._shapes = Shapes(parameters_of(tool, Deadline()))

    def of(self, name: str) -> frozenset[str]:
        types: set[str] = set()
        if shapes := self._shapes:
            shapes.schema.deadline = Deadline()
            with suppress(GrammarError), bounded_nesting():
                for arguments in shapes.of((shapes.schema.root,)):
                    for value in shapes.of(arguments.written_value(name)):
                        types |= value.types
        return frozenset(types) or TYPES
