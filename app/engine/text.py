"""Token bytes to whole characters, cut at stop strings."""

import re
from bisect import bisect_left
from codecs import utf_8_decode

from app.core.events import Piece


class StopStrings:
    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = sorted(set(strings) - {""})
        self._any = re.compile("|".join(map(re.escape, self._strings)))

    def __bool__(self) -> bool:
        return bool(self._strings)

    def find(self, text: str) -> tuple[int, str] | None:
        """The stop that is complete first, as if the text had come a character at a time."""
        if not self._any.search(text):
            return None
        found = [(text.find(string), string) for string in self._strings if string in text]
        return min(found, key=lambda hit: (hit[0] + len(hit[1]), hit[0]))

    def safe_length(self, text: str) -> int:
        """The length of the part that no continuation can turn into a stop."""
        for start in range(len(text)):
            tail = text[start:]
            index = bisect_left(self._strings, tail)
            if index < len(self._strings) and self._strings[index].startswith(tail):
                return start
        return len(text)


class TextAssembler:
    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops or None
        self._partial = b""
        self._held: list[Piece] = []
        self.stop_string: str | None = None

    def feed(self, data: bytes, *, special: bool = False, may_stop: bool = True) -> list[Piece]:
        if special:
            pieces = [*self._flush_partial(), Piece(data.decode(errors="replace"), special=True)]
        else:
            data = self._partial + data
            text, used = utf_8_decode(data, "replace", False)
            self._partial = data[used:]
            pieces = [Piece(text)] if text else []
        if self._stops is None or not may_stop:
            return pieces
        self._held += pieces
        text = "".join(piece.text for piece in self._held)
        if found := self._stops.find(text):
            length, self.stop_string = found
            pieces = self._release(length, cut_special=True)
            self._held, self._partial = [], b""
            return pieces
        return self._release(self._stops.safe_length(text), cut_special=False)

    def flush(self) -> list[Piece]:
        pieces, self._held = [*self._held, *self._flush_partial()], []
        return pieces

    def _flush_partial(self) -> list[Piece]:
        partial, self._partial = self._partial, b""
        return [Piece(partial.decode(errors="replace"))] if partial else []

    def _release(self, length: int, *, cut_special: bool) -> list[Piece]:
        held, released = self._held, []
        while held and len(held[0].text) <= length:
            length -= len(held[0].text)
            released.append(held.pop(0))
        # A special token is held whole, so that it is still known for one when it is released.
        if length and (cut_special or not held[0].special):
            released.append(Piece(held[0].text[:length]))
            held[0] = Piece(held[0].text[length:])
        return released
