"""Gives types to arguments that a format writes as bare text, by following the tool's schema."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from app.chat.grammar.errors import Deadline, GrammarError, bounded_nesting
from app.chat.grammar.schema import TYPES, parameters_of
from app.chat.grammar.shapes import Nodes, Shape, Shapes
from app.core.call_syntax import PYTHON_WORDS, dump
from app.core.requests import Tool


class ExpectedValue:
    """What the schema allows at one place in a call. It tells the number 7 from the string "7".

    Where the schema could not be followed, the model was free to write anything.
    """

    def __init__(self, shapes: Shapes | None = None, options: Iterable[Nodes] = ()) -> None:
        self._shapes = shapes
        self._found: list[Shape] = []
        # It is an optional property, where `null` is no value but leaves the property out.
        self.may_be_unset = False
        if shapes:
            # The deadline starts again, because the thread has done other work in between.
            shapes.schema.deadline = Deadline()
            with suppress(GrammarError), bounded_nesting():
                self._found = [shape for nodes in options for shape in shapes.of(nodes)]
        self.types = frozenset[str]().union(*(shape.types for shape in self._found)) or TYPES

    @classmethod
    def of(cls, tool: Tool) -> "ExpectedValue":
        with suppress(GrammarError), bounded_nesting():
            schema = parameters_of(tool, Deadline())
            return cls(Shapes(schema), [(schema.root,)])
        return cls()

    def member(self, name: str) -> "ExpectedValue":
        objects = self._having("object")
        inner = ExpectedValue(self._shapes, (each.written_value(name) for each in objects))
        if self._shapes:
            with suppress(GrammarError), bounded_nesting():
                inner.may_be_unset = any(self._shapes.may_be_unset(each, name) for each in objects)
        return inner

    def item(self, index: int) -> "ExpectedValue":
        return ExpectedValue(self._shapes, (each.item(index) for each in self._having("array")))

    @property
    def is_text(self) -> bool:
        """Whether bare text is a string whatever it says, and so can be passed on as it comes."""
        takes_null = self.may_be_unset and not any(shape.is_any_string for shape in self._found)
        return self.types == {"string"} and not takes_null

    @property
    def keys(self) -> set[str]:
        """The properties that the schema names here."""
        return {name for shape in self._having("object") for name in shape.keys}

    def admits(self, value: Any) -> bool:
        """Whether a value is valid here, as far as the grammar follows the schema."""
        if not self._shapes or not self._found:
            return True
        self._shapes.schema.deadline = Deadline()
        return _fits(self._shapes, self._found, value)

    def takes_string(self, text: str) -> bool:
        """Like `admits`, but a pattern that is too slow to match rules nothing out."""
        with suppress(GrammarError):
            return self.admits(text)
        return True

    def to_json(self, text: str) -> str:
        """Bare text as JSON. Where a string is allowed, `7` is a number only if that is valid."""
        written = PYTHON_WORDS.get(text.strip(), text.strip())
        with suppress(ValueError, ArithmeticError, RecursionError, GrammarError):
            value = json.loads(written, parse_constant=int)
            is_unset = value is None and self.may_be_unset and not self.admits(text)
            if "string" not in self.types or is_unset:
                return written
            is_listed = any(text in (shape.values or ()) for shape in self._found)
            if not (isinstance(value, str) or is_listed) and self.admits(value):
                return written
        return dump(text)

    def _having(self, kind: str) -> list[Shape]:
        return [shape for shape in self._found if kind in shape.types]


def _fits(shapes: Shapes, options: list[Shape], value: Any) -> bool:
    """Whether one of the options takes the whole of the value."""
    if not isinstance(value, dict | list):
        return any(shape.admits(value) for shape in options)
    kind = "object" if isinstance(value, dict) else "array"
    for shape in options:
        least, most = shape.lengths(kind)
        if kind not in shape.types or not least <= len(value) <= most:
            continue
        if isinstance(value, list):
            parts = [(shape.item(n), item) for n, item in enumerate(value)]
        elif shape.required.keys() <= value.keys():
            parts = [(shapes.writable(shape, name), member) for name, member in value.items()]
        else:
            continue
        if all(_fits(shapes, shapes.of(nodes), part) for nodes, part in parts):
            return True
    return False
