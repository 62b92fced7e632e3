"""Turns the bytes of tokens into whole characters, and cuts the text at a stop string."""

from bisect import bisect_left
from codecs import utf_8_decode

from app.core.events import Piece
from app.engine.output.thinking import ThinkingTracker


class StopStrings:
    """A request's stop strings. The `Detokenizer` asks this where to cut or hold back text."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = tuple(sorted(set(strings) - {""}))

    def __bool__(self) -> bool:
        return bool(self._strings)

    def __contains__(self, text: str) -> bool:
        return text in self._strings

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


class Detokenizer:
    """Holds back the start of a character, and any text that could become a stop string."""

    def __init__(self, stops: StopStrings, thinking: ThinkingTracker | None = None) -> None:
        self._thinking = thinking
        self._stops = stops or None
        self._partial = b""
        self._held: list[Piece] = []
        self.stop_string: str | None = None

    @property
    def is_mid_character(self) -> bool:
        return bool(self._partial)

    def add(self, data: bytes, *, special: bool = False, may_stop: bool = True) -> list[Piece]:
        if special:
            pieces = [*self._flush_partial(), Piece(data.decode(errors="replace"), special=True)]
        else:
            data = self._partial + data
            text, used = utf_8_decode(data, "replace", False)
            self._partial = data[used:]
            pieces = [Piece(text)] if text else []
        thinking, was_answering = self._thinking, True
        if thinking:
            was_answering = thinking.is_answering
            for piece in pieces:
                thinking.read(piece)
        if self._stops is None or not may_stop:
            return pieces
        held = "".join([piece.text for piece in self._held])
        text = held + "".join([piece.text for piece in pieces])
        self._held += pieces
        start, checked = 0, len(held)
        if thinking and not (was_answering and thinking.is_answering):
            start, checked = max(0, len(text) - thinking.unsettled), 0
            # A stop that is one token marks the end of a turn, wherever it comes.
            token = pieces[-1].text if special else ""
            if token in self._stops and not thinking.is_markup(token):
                start = min(start, len(text) - len(token))
            elif not thinking.is_answering:
                return self._release(start, cut_special=False)
        if found := self._stops.find(text[start:], checked):
            length, self.stop_string = found
            pieces = self._release(start + length, cut_special=True)
            self._held, self._partial = [], b""
            return pieces
        return self._release(start + self._stops.safe_length(text[start:]), cut_special=False)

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
