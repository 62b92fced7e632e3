"""Reads text that is still arriving.

Each method is a generator that yields when it needs more text, so a parser built from them reads
from top to bottom and cannot depend on where its input was split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from app.core.call_syntax import ID

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


class Reader:
    """A cursor over the text so far. Its owner appends to it, and sets `ended` after the last."""

    def __init__(self) -> None:
        self._text = ""
        # A parser may move this back to where it has been since the last `until`.
        self.position = 0
        self.ended = False
        # Set when a read fails only because the input has ended. The parser clears it.
        self.ran_out = False

    def append(self, text: str) -> None:
        self._text += text

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the input."""
        while self.position == len(self._text) and not self.ended:
            yield
        self.ran_out |= self.position == len(self._text)
        return self._text[self.position : self.position + 1]

    def take(self, wanted: Callable[[str], bool]) -> Reading[str]:
        """Reads characters for as long as `wanted` accepts them."""
        start = self.position
        while (character := (yield from self.peek())) and wanted(character):
            self.position += 1
        return self._text[start : self.position]

    def exactly(self, literal: str) -> Reading[bool]:
        """Reads `literal` if it comes next, and otherwise reads nothing."""
        end = self.position + len(literal)
        while not self._text.startswith(literal, self.position):
            if not literal.startswith(self._text[self.position : end]):
                return False
            if self.ended:
                self.ran_out = True
                return False
            yield
        self.position = end
        return True

    def accept(self, literal: str, *, or_its_start: bool = False) -> Reading[bool]:
        """Reads `literal`, with any whitespace before and inside it, or reads nothing.

        With `or_its_start`, the input may end within the literal.
        """
        start = self.position
        for character in "".join(literal.split()):
            yield from self.take(str.isspace)
            if character == ID:
                yield from self.take(str.isalnum)
            elif not (yield from self.exactly(character)):
                if or_its_start and not (yield from self.peek()):
                    return True
                self.position = start
                return False
        return True

    def until(self, stops: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes on all text before the first of `stops`, and returns that stop unread."""
        whole, partial = _patterns(stops)
        while True:
            text, start = self._text, self.position
            found = whole.search(text, start)
            end = found.start() if found else len(text)
            undecided = None if self.ended else partial.search(text, start)
            if undecided and undecided.start() <= end:
                found, end = None, undecided.start()
            self._text, self.position = text[end:], 0
            if end > start:
                sink(text[start:end])
            if found or self.ended:
                return found[0] if found else None
            yield

    def before(self, *stops: str) -> Reading[tuple[str, str | None]]:
        """Like `until`, but returns the text in one piece, together with the stop."""
        parts: list[str] = []
        stop = yield from self.until(stops, parts.append)
        return "".join(parts), stop

    def rest_of_json_string(self, sink: Sink) -> Reading[None]:
        """Passes on a string whose opening quote has been read, through its closing one."""
        while stop := (yield from self.until(('"', "\\\\", '\\"'), sink)):
            self.position += len(stop)
            sink(stop)
            if stop == '"':
                return


@lru_cache(maxsize=256)
def _patterns(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    whole = [re.escape(stop) for stop in stops]
    partial = [re.escape(stop[:n]) + r"\Z" for stop in stops for n in range(1, len(stop))]
    return re.compile("|".join(whole) or "(?!)"), re.compile("|".join(partial) or "(?!)")
