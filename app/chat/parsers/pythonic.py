"""Turns Python's keyword arguments into JSON text as they arrive."""

import string
import sys

from app.chat.formats.spec import Specials
from app.chat.parsers.arguments import ArgumentParser
from app.chat.parsers.reader import Reader, Reading
from app.core.call_syntax import PYTHON_WORDS, dump

_ESCAPES = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def python_as_json(text: str, specials: Specials) -> str:
    """One whole literal, such as `{'a': True}`."""
    reader, parts = Reader(), list[str]()
    reader.append(text)
    reader.ended = True
    next(PythonicParser(reader, specials, parts.append).value(), None)
    next(reader.until((), parts.append), None)
    return "".join(parts)


class PythonicParser(ArgumentParser):
    """Reads the `Pythonic` syntax."""

    def read(self) -> Reading[None]:
        """Stops before the call's closing bracket."""
        reader = self._reader
        self._sink("{")
        separator = ""
        while True:
            yield from reader.take(lambda character: character in ", \n")
            if (yield from reader.peek()) == ")":
                self._sink("}")
                return
            key, found = yield from reader.before("=")
            if not found:
                return
            reader.position += len(found)
            self._sink(f"{separator}{dump(self._plain(key.strip()))}: ")
            separator = ", "
            yield from self.value()

    def value(self) -> Reading[None]:
        reader, depth = self._reader, 0
        while (character := (yield from reader.peek())) and (depth or character not in ",)"):
            if character.isalpha():
                word = yield from reader.take(str.isalpha)
                self._sink(PYTHON_WORDS.get(word, word))
                continue
            reader.position += 1
            if character in "'\"":
                yield from self._string(character)
            else:
                depth += (character in "[{") - (character in "]}")
                self._sink(self._plain(character))

    def _string(self, quote: str) -> Reading[None]:
        reader = self._reader
        self._sink('"')
        while stop := (yield from reader.until((quote, "\\"), self._escaped)):
            reader.position += 1
            if stop == quote:
                self._sink('"')
                return
            yield from self._escape()

    def _escape(self) -> Reading[None]:
        """As in Python, a backslash that starts no escape stays."""
        reader = self._reader
        start, kind = reader.position, (yield from reader.peek())
        reader.position += len(kind)
        if kind in _ESCAPES:
            return self._escaped(_ESCAPES[kind])
        digits, wanted = "", _HEX_DIGITS.get(kind, 0)
        while len(digits) < wanted and (digit := (yield from reader.peek())):
            if digit not in string.hexdigits:
                break
            digits += digit
            reader.position += 1
        if not wanted or len(digits) < wanted or int(digits, 16) > sys.maxunicode:
            reader.position = start
            return self._escaped("\\")
        code = int(digits, 16)
        # Half of a surrogate pair can only be passed on as an escape.
        return self._sink(f"\\u{code:04x}" if code <= 0xFFFF else chr(code))
