"""Turns arguments written as nested XML elements into JSON text as they arrive."""

from itertools import count

from app.chat.formats.spec import Specials
from app.chat.grammar.schema import TYPES
from app.chat.parsers.arguments import ArgumentParser
from app.chat.parsers.expected import ExpectedValue
from app.chat.parsers.reader import Reader, Reading, Sink
from app.core.call_syntax import dump

# Each level is a generator inside the last, and a model can nest without end.
_MAX_DEPTH = 64


class ElementParser(ArgumentParser):
    """Reads the `Elements` syntax. It has no types, so the schema decides what `7` means."""

    def __init__(self, reader: Reader, specials: Specials, sink: Sink, prefix: str) -> None:
        super().__init__(reader, specials, sink)
        self._tag = specials.spell(prefix) + "<"

    def read(self, expected: ExpectedValue) -> Reading[None]:
        """Stops before the call's closing tag."""
        yield from self._children(expected, (yield from self._opening()), depth=0, is_list=False)

    def _children(
        self, expected: ExpectedValue, name: str | None, *, depth: int, is_list: bool
    ) -> Reading[None]:
        reader, separator, places = self._reader, "", count()
        self._sink("[" if is_list else "{")
        while name is not None:
            key = self._plain(name)
            self._sink(separator if is_list else f"{separator}{dump(key)}: ")
            separator = ", "
            inner = expected.item(next(places)) if is_list else expected.member(key)
            yield from self._value(inner, depth + 1)
            # A grammar cannot make the name of an unlisted element match, so any name closes it.
            if not (yield from reader.exactly(f"{self._tag}/")):
                return
            yield from reader.take(">".__ne__)
            yield from reader.exactly(">")
            name = yield from self._opening()
        # A reply that was cut short must not look like a complete call.
        if not reader.ended:
            self._sink("]" if is_list else "}")

    def _opening(self) -> Reading[str | None]:
        reader = self._reader
        start = reader.position
        if (yield from reader.exactly(self._tag)) and (yield from reader.peek()) != "/":
            name = yield from reader.take(">".__ne__)
            if (yield from reader.exactly(">")):
                return name
        reader.position = start
        return None

    def _value(self, expected: ExpectedValue, depth: int) -> Reading[None]:
        reader = self._reader
        if depth < _MAX_DEPTH and (name := (yield from self._opening())) is not None:
            is_list = name == "item" and "array" in expected.types and name not in expected.keys
            yield from self._children(expected, name, depth=depth, is_list=is_list)
        elif expected.is_text:
            yield from self._raw_string(self._tag)
        else:
            text, found = yield from reader.before(self._tag)
            if found:
                self._sink(expected.to_json(self._plain(text)) if text else _empty(expected))


def _empty(expected: ExpectedValue) -> str:
    # Schemas often list properties and leave out `"type": "object"`.
    if expected.keys and expected.types == TYPES:
        return "{}"
    spellings = {"string": '""', "array": "[]", "object": "{}"}
    return next((text for name, text in spellings.items() if name in expected.types), "null")
