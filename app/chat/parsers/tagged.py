"""Turns arguments written between tags into JSON text as they arrive."""

from app.chat.formats.spec import STAND_IN
from app.chat.parsers.arguments import ArgumentParser
from app.chat.parsers.expected import ExpectedValue
from app.chat.parsers.pythonic import python_as_json
from app.chat.parsers.reader import Reading, Sink
from app.core.call_syntax import ENTITIES, ID, Tagged, dump


class TaggedParser(ArgumentParser):
    """Reads the `Tagged` syntax."""

    def read(self, tags: Tagged, close: str, parameters: ExpectedValue) -> Reading[None]:
        """Stops before `close`, which ends the call."""
        reader, spell = self._reader, self._spell
        self._takes_python = tags.python_values
        self._closing = spell(tags.close)
        self._following = (spell(tags.open), spell(close.split()[0]))
        self._sink("{")
        separator = ""
        while (yield from reader.accept(spell(tags.open))):
            key, _ = yield from reader.before(spell(tags.middle).lstrip()[0])
            is_text = yield from reader.accept(spell(tags.middle))
            if not is_text and not (yield from reader.accept(spell(tags.json_middle or "\0"))):
                break
            yield from reader.exactly(tags.middle[len(tags.middle.rstrip()) :])
            key = self._plain(key)
            if tags.escapes_keys and key not in parameters.keys:
                for character, entity in reversed(ENTITIES.items()):
                    key = key.replace(entity, character)
            self._sink(f"{separator}{dump(key)}: ")
            separator = ", "
            expected = parameters.member(key)
            types = expected.types
            # Where the tag names a type, a grammar cannot stop a model from calling any a string.
            is_certain = tags.json_middle and (ID not in tags.json_middle or "string" in types)
            if tags.guard and (yield from reader.exactly(tags.guard[0])):
                is_closed = yield from self._string(tags.guard[1])
            elif is_text and (is_certain or expected.is_text):
                is_closed = yield from self._string()
            else:
                is_closed = yield from self._typed_value(expected if is_text else None)
            if not is_closed:
                return
        # A reply that was cut short must not look like a complete call.
        yield from reader.take(str.isspace)
        if (yield from reader.peek()) and not reader.ended:
            self._sink("}")

    def _string(self, guard: str = "") -> Reading[bool]:
        self._sink('"')
        if tag := (yield from self._through_close(self._escaped, guard)):
            self._sink('"')
        return bool(tag)

    def _typed_value(self, expected: ExpectedValue | None) -> Reading[bool]:
        """Reads a value of any type. `expected` is None if a tag said that it is JSON."""
        parts: list[str] = []
        while tag := (yield from self._through_close(parts.append)):
            text = self._plain("".join(parts))
            # Inside a JSON string, a closing tag is only text.
            if not _ends_inside_string(text) or (expected and expected.takes_string(text)):
                self._sink(self._as_json(text, expected or ExpectedValue()))
                return True
            parts.append(tag)
        return False

    def _as_json(self, text: str, expected: ExpectedValue) -> str:
        if self._takes_python and text.startswith(("[", "{")):
            converted = expected.to_json(python_as_json(text, self._specials))
            if not converted.startswith('"'):
                return converted
        return expected.to_json(text)

    def _through_close(self, sink: Sink, guard: str = "") -> Reading[str]:
        """Passes on a value's text, and returns the tag that closed it, if one did.

        The tag closes it with the template's whitespace, or before more of the call's markup.
        """
        reader, tag = self._reader, self._closing.strip()
        lead, _, trail = self._closing.partition(tag)
        stops = tuple(dict.fromkeys([guard + lead + tag, lead + tag, tag]))
        while stop := (yield from reader.until(stops, sink)):
            reader.position += len(stop)
            end = reader.position
            is_close = stop != tag or bool(STAND_IN.search(tag))
            is_close = is_close or (not lead and (yield from reader.exactly(trail)))
            for markup in self._following:
                is_close = is_close or (yield from reader.accept(markup, or_its_start=True))
            reader.position = end
            if is_close:
                return stop
            sink(stop)
        return ""


def _ends_inside_string(text: str) -> bool:
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    return text.lstrip().startswith(('"', "[", "{")) and unescaped.count('"') % 2 == 1
