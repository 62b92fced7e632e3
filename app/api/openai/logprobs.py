"""Log-probabilities in the chat shape and in the older one of completions."""

import codecs
from collections.abc import Iterable, Sequence

from typing_extensions import TypedDict

from app.core.events import Candidate, TokenLogprob
from app.core.replies import Echo


class TopLogprob(TypedDict):
    """A token and its log-probability."""

    token: str
    logprob: float
    bytes: list[int]


class ContentLogprob(TopLogprob):
    """A generated token, with the likeliest tokens at its place."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    """The log-probabilities of the content's tokens."""

    content: list[ContentLogprob]
    refusal: None


class CompletionLogprobs(TypedDict):
    """Parallel lists, with one entry for each token. An echoed prompt's first has no score."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def spell(piece: bytes) -> str:
    """A token's text. Partial characters are escaped, so that tokens do not all read as U+FFFD."""
    return piece.decode(errors="backslashreplace")


def top_logprob(candidate: Candidate) -> TopLogprob:
    piece = candidate.piece
    return {"token": spell(piece), "logprob": candidate.logprob, "bytes": list(piece)}


def content_logprob(entry: TokenLogprob) -> ContentLogprob:
    return {**top_logprob(entry.chosen), "top_logprobs": [top_logprob(top) for top in entry.top]}


def chat_logprobs(entries: Iterable[TokenLogprob]) -> ChatLogprobs:
    return {"content": [content_logprob(entry) for entry in entries], "refusal": None}


class CompletionLogprobsWriter:
    """Describes one choice's tokens in turn, keeping track of their offsets in its text."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def describe(self, entries: Sequence[TokenLogprob], echo: Echo | None) -> CompletionLogprobs:
        pieces = [entry.chosen.piece for entry in entries]
        scores: list[TokenLogprob | None] = list(entries)
        if echo:
            # A BOS, or the space that SentencePiece adds, is in the tokens but not in the text.
            self._offset = len(echo.text) - len(b"".join(echo.pieces).decode(errors="replace"))
            pieces = [*echo.pieces, *pieces]
            scores = [None, *(echo.logprobs or ()), *scores]
        return {
            "tokens": [spell(piece) for piece in pieces],
            "token_logprobs": [score.chosen.logprob if score else None for score in scores],
            "top_logprobs": [_alternatives(score) if score else None for score in scores],
            "text_offset": [self._advance(piece) for piece in pieces],
        }

    def _advance(self, piece: bytes) -> int:
        start = max(self._offset, 0)
        self._offset += len(self._decoder.decode(piece))
        return start


def _alternatives(entry: TokenLogprob) -> dict[str, float]:
    # Harnesses compare the chosen token with the best here, so a token that is spelt like a
    # likelier one must not replace it.
    alternatives: dict[str, float] = {}
    for candidate in (*entry.top, entry.chosen):
        alternatives.setdefault(spell(candidate.piece), candidate.logprob)
    return alternatives
