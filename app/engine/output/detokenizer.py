"""Turns the bytes of tokens into whole characters, and cuts the text at a stop string."""

from codecs import utf_8_decode

from app.core.events import Piece
from app.engine.output.stop_strings import StopStrings


class Detokenizer:
    """Holds back the start of a character, and any text that could become a stop string."""

    def __init__(self, stops: StopStrings) -> None:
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
