"""Follows a reply through its reasoning, for the budget and the stop strings."""

from typing import Literal

from app.core.events import Piece
from app.core.sampling import Thinking

# A spent budget waits this long for a tag that the model has begun.
_GRACE_TOKENS = 24


class ThinkingTracker:
    """Knows whether a reply is reasoning or answering, and when its budget is spent.

    Markup is matched without whitespace, which a model writes in more than one way.
    """

    def __init__(self, thinking: Thinking, close_tokens: list[int]) -> None:
        self.close_tokens = close_tokens
        self._opens = _squeezed(thinking.opens)
        self._closes = _squeezed(thinking.closes)
        self._ends = self._closes + _squeezed(thinking.calls)
        self._frames = _squeezed(thinking.frames)
        self._markup = self._opens + self._frames
        self._left = thinking.budget
        self._state: Literal["between", "reasoning", "answer"] = thinking.start
        # The end of the text, for as long as it could be the start of markup.
        self._tail = ""
        # How many of the last characters belong to the answer, or may yet turn out to.
        self.unsettled = 0

    @property
    def is_answering(self) -> bool:
        return self._state == "answer"

    @property
    def is_spent(self) -> bool:
        if self._left is None or self._state != "reasoning":
            return False
        return self._left <= (-_GRACE_TOKENS if self._tail else 0)

    def count_token(self) -> None:
        if self._left is not None and self._state == "reasoning":
            self._left -= 1

    def is_markup(self, token: str) -> bool:
        return any(token in each for each in self._markup + self._ends)

    def read(self, piece: Piece) -> None:
        # A token can end the answer's message, or the part of it that holds text.
        if self.is_answering and piece.special and _begins(piece.text, self._frames):
            self._enter("between")
        for at, character in enumerate(piece.text):
            if self._state == "answer":
                self.unsettled += len(piece.text) - at
                return
            if self._state == "between":
                self._read_between(character)
            elif not character.isspace():
                self._read_reasoning(character)

    def _read_between(self, character: str) -> None:
        # The parser drops line breaks before an answer.
        self.unsettled += bool(self.unsettled) or character != "\n"
        self._tail += character.strip()
        if self._tail in self._opens:
            self._enter("reasoning")
        elif self._tail in self._frames:
            self._enter("between")
        elif self._tail and not _begins(self._tail, self._markup):
            self._state = "answer"

    def _read_reasoning(self, character: str) -> None:
        self._tail += character
        while self._tail and not _begins(self._tail, self._ends):
            self._tail = self._tail[1:]
        if self._tail in self._ends:
            self._enter("between" if self._tail in self._closes else "answer")

    def _enter(self, state: Literal["between", "reasoning", "answer"]) -> None:
        self._state, self._tail, self.unsettled = state, "", 0


def _squeezed(texts: tuple[str, ...]) -> list[str]:
    return [squeezed for text in texts if (squeezed := "".join(text.split()))]


def _begins(start: str, texts: list[str]) -> bool:
    return any(text.startswith(start) for text in texts)
