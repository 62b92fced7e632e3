"""Turns a call's arguments, in any format's syntax, into JSON text as they arrive."""

from app.chat.formats.specials import Specials
from app.chat.formats.syntax import ID, Tagged, dump
from app.chat.parsers.expected import ExpectedValue
from app.chat.parsers.reader import Reader, Reading, Sink


class ArgumentParser:
    """The base of each syntax's parser, which sends JSON text to `sink` as it reads."""

    def __init__(self, reader: Reader, specials: Specials, sink: Sink) -> None:
        self._reader = reader
        self._spell = specials.spell
        self._plain = specials.plain
        self._sink = sink

    def _copy(self, text: str) -> None:
        self._sink(self._plain(text))

    def _escaped(self, text: str) -> None:
        self._sink(dump(self._plain(text))[1:-1])

    def _raw_string(self, *closers: str) -> Reading[None]:
        self._sink('"')
        if (yield from self._reader.until(closers, self._escaped)):
            self._sink('"')


class JsonParser(ArgumentParser):
    """Reads the `Json` and `Braced` syntaxes."""

    def read(self, quote: str | None) -> Reading[None]:
        """Copies JSON. With `quote`, it also rewrites bare keys and the strings between quotes."""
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
            self._sink(dump(self._plain(key.strip())))


class TaggedParser(ArgumentParser):
    """Reads the `Tagged` syntax."""

    def read(self, tags: Tagged, parameters: ExpectedValue) -> Reading[None]:
        reader, spell = self._reader, self._spell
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
            key = self._plain(key)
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

    def _typed_value(
        self, expected: ExpectedValue | None, closers: tuple[str, ...]
    ) -> Reading[None]:
        """Reads a value of any type. `expected` is None if a tag said that it is JSON."""
        text = ""
        while True:
            part, stop = yield from self._reader.before(*closers)
            text += self._plain(part)
            if stop is None:
                return
            # Inside a JSON string, a closing tag is only text.
            if (expected and "string" in expected.types) or not _ends_inside_string(text):
                break
            self._reader.position += len(stop)
            text += self._plain(stop)
        self._sink((expected or ExpectedValue()).to_json(text))


def _ends_inside_string(text: str) -> bool:
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    return text.lstrip().startswith(('"', "[", "{")) and unescaped.count('"') % 2 == 1
