"""Turns a call's arguments, in any format's syntax, into JSON text as they arrive."""

from app.chat.formats.specials import Specials
from app.chat.formats.tools import ID, Braced, Elements, Pythonic, Syntax, Tagged, dump
from app.chat.grammar.parameters import Expected
from app.chat.parsers.elements import ElementReader
from app.chat.parsers.pythonic import PythonicReader
from app.chat.parsers.reader import Reader, Reading, Sink
from app.chat.parsers.untyped import typed
from app.core.requests import Tool


class ArgumentReader:
    def __init__(self, reader: Reader, specials: Specials, sink: Sink) -> None:
        self._reader = reader
        self._specials = specials
        self._sink = sink

    def read(self, syntax: Syntax, tool: Tool) -> Reading[None]:
        reader, specials = self._reader, self._specials
        match syntax:
            case Tagged():
                yield from self._tagged(syntax, Expected.of(tool))
            case Pythonic():
                yield from PythonicReader(reader, specials, self._sink).read()
            case Elements(prefix):
                elements = ElementReader(reader, specials, self._sink, prefix)
                yield from elements.read(Expected.of(tool))
            case Braced(quote):
                yield from self._object(specials.spell(quote))
            case _:
                yield from self._object(None)

    def _object(self, quote: str | None) -> Reading[None]:
        """Copies JSON. With `quote`, it also rewrites bare keys and strings between quotes."""
        reader = self._reader
        stops = ("{", "}", "[", "]", '"', *((quote, ",") if quote else ()))
        brackets: list[str] = []
        while stop := (yield from reader.until(stops, self._copy)):
            reader.position += len(stop)
            if stop == quote:
                yield from self._raw_string(stop)
                yield from reader.exactly(stop)
                continue
            self._sink(stop)
            if stop == '"':
                yield from self._rest_of_json_string()
            elif stop in "{[":
                brackets.append(stop)
            elif stop in "}]":
                brackets.pop()
                if not brackets:
                    return
            if quote and stop in "{," and brackets[-1] == "{":
                yield from self._bare_key(quote)

    def _rest_of_json_string(self) -> Reading[None]:
        reader = self._reader
        while stop := (yield from reader.until(('"', "\\\\", '\\"'), self._copy)):
            reader.position += len(stop)
            self._sink(stop)
            if stop == '"':
                return

    def _bare_key(self, quote: str) -> Reading[None]:
        key, _ = yield from self._reader.before(":", "}", '"', quote)
        if key.strip():
            self._sink(dump(self._specials.plain(key.strip())))

    def _tagged(self, tags: Tagged, parameters: Expected) -> Reading[None]:
        reader, spell = self._reader, self._specials.spell
        # A value may lack the line break that the template puts before its closing tag.
        closers = (spell(tags.close).rstrip(), spell(tags.close).strip())
        self._sink("{")
        separator = ""
        while (yield from reader.accept(spell(tags.open))):
            key, _ = yield from reader.before(spell(tags.middle).lstrip()[0])
            is_text = yield from reader.accept(spell(tags.middle))
            if not is_text and not (yield from reader.accept(spell(tags.json_middle or "\0"))):
                break
            yield from reader.exactly(tags.middle[len(tags.middle.rstrip()) :])
            key = self._specials.plain(key)
            self._sink(f"{separator}{dump(key)}: ")
            separator = ", "
            expected = parameters.member(key)
            types = expected.types
            # Where the tag names a type, a grammar cannot stop a model from calling any a string.
            is_certain = tags.json_middle and (ID not in tags.json_middle or "string" in types)
            if tags.guard and (yield from reader.exactly(tags.guard[0])):
                yield from self._raw_string(tags.guard[1] + closers[-1], *closers)
                yield from reader.exactly(tags.guard[1])
            elif is_text and (is_certain or types == {"string"}):
                yield from self._raw_string(*closers)
            else:
                yield from self._typed_value(expected if is_text else None, closers)
            if not (yield from reader.accept(closers[-1])):
                return
        # A reply that was cut short must not look like a complete call.
        yield from reader.take(str.isspace)
        if (yield from reader.peek()) and not reader.ended:
            self._sink("}")

    def _raw_string(self, *closers: str) -> Reading[None]:
        self._sink('"')
        plain = self._specials.plain
        if (yield from self._reader.until(closers, lambda s: self._sink(dump(plain(s))[1:-1]))):
            self._sink('"')

    def _typed_value(self, expected: Expected | None, closers: tuple[str, ...]) -> Reading[None]:
        """With nothing expected, a tag has said that the value is JSON."""
        text = ""
        while True:
            part, stop = yield from self._reader.before(*closers)
            text += self._specials.plain(part)
            if stop is None:
                return
            # Inside a JSON string, a closing tag is only text.
            if (expected and "string" in expected.types) or not _ends_inside_string(text):
                break
            self._reader.position += len(stop)
            text += self._specials.plain(stop)
        self._sink(typed(text, expected or Expected()))

    def _copy(self, text: str) -> None:
        self._sink(self._specials.plain(text))


def _ends_inside_string(text: str) -> bool:
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    return text.lstrip().startswith(('"', "[", "{")) and unescaped.count('"') % 2 == 1
