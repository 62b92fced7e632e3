"""Turns the bytes of tokens into whole characters, and cuts the text at a stop string."""

from codecs import utf_8_decode

from app.core.events import Piece
from app.engine.output.stop_strings import StopStrings
from app.engine.output.thinking import ThinkingTracker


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
