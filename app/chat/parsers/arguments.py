"""Turns a call's arguments, in any format's syntax, into JSON text as they arrive."""

from app.chat.formats.spec import Specials
from app.chat.parsers.reader import Reader, Reading, Sink
from app.core.call_syntax import PYTHON_WORDS, dump


class ArgumentParser:
    """The base of each syntax's parser, which sends JSON text to `sink` as it reads."""

    def __init__(self, reader: Reader, specials: Specials, sink: Sink) -> None:
        self._reader = reader
        self._specials = specials
        self._spell = specials.spell
        self._plain = specials.plain
        self._sink = sink

    def _copy(self, text: str) -> None:
        self._sink(self._plain(text))

    def _escaped(self, text: str) -> None:
        self._sink(dump(self._plain(text))[1:-1])

    def _raw_string(self, closer: str) -> Reading[None]:
        self._sink('"')
        if (yield from self._reader.until((closer,), self._escaped)):
            self._sink('"')


class JsonParser(ArgumentParser):
    """Reads the `Json` and `Braced` syntaxes."""

    def read(self, quote: str | None) -> Reading[None]:
        """Copies JSON. With `quote`, it also rewrites bare keys, quoted strings and `None`."""
        reader = self._reader
        stops = ("{", "}", "[", "]", '"', *((quote, ",", "None") if quote else ()))
        brackets: list[str] = []
        while stop := (yield from reader.until(stops, self._copy)):
            reader.position += len(stop)
            if stop == quote:
                yield from self._raw_string(stop)
                yield from reader.exactly(stop)
                continue
            self._sink(PYTHON_WORDS.get(stop, stop))
            if stop == '"':
                yield from reader.rest_of_json_string(self._copy)
            elif stop in "{[":
                brackets.append(stop)
            elif stop in "}]":
                brackets.pop()
                if not brackets:
                    return
            if quote and stop in "{," and brackets[-1] == "{":
                yield from self._bare_key(quote)

    def _bare_key(self, quote: str) -> Reading[None]:
        key, _ = yield from self._reader.before(":", "}", '"', quote)
        if key.strip():
            self._sink(dump(self._plain(key.strip())))
