"""Token bytes to whole characters, cut at stop strings."""

from bisect import bisect_left
from codecs import utf_8_decode

from app.core.events import Piece


class StopStrings:
    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = tuple(sorted(set(strings) - {""}))

    def __bool__(self) -> bool:
        return bool(self._strings)

    def find(self, text: str, checked: int) -> tuple[int, str] | None:
        """The start of the first stop to be complete after `checked` characters, and that stop."""
        for end in range(checked + 1, len(text) + 1):
            if text.endswith(self._strings, 0, end):
                stop = max((each for each in self._strings if text.endswith(each, 0, end)), key=len)
                return end - len(stop), stop
        return None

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

    @property
    def is_mid_character(self) -> bool:
        return bool(self._partial)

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
        held = "".join([piece.text for piece in self._held])
        text = held + "".join([piece.text for piece in pieces])
        self._held += pieces
        if found := self._stops.find(text, len(held)):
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
