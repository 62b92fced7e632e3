"""Log-probabilities in the shape of OpenAI's chats, which the other dialects borrow."""

from collections.abc import Iterable

from typing_extensions import TypedDict

from app.core.events import Candidate, TokenLogprob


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
