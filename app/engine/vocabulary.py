"""The interface through which the engine uses a tokenizer."""

import copy
from typing import Protocol

from llguidance import LLTokenizer

from app.core.errors import InvalidRequestError


class Vocabulary(Protocol):
    """A model's tokens: their bytes, and which of them are special."""

    size: int
    end_ids: frozenset[int]
    # Control and marker tokens.
    special_ids: frozenset[int]
    # Tokens that the model's authors say must never be sampled.
    suppressed_ids: tuple[int, ...]
    newline_id: int | None

    def piece(self, token: int) -> bytes: ...

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens that spell exactly this text in the middle of a reply, control tokens included."""

    def grammar_tokenizer(self) -> LLTokenizer: ...


def ending_at(vocabulary: Vocabulary, end_ids: frozenset[int]) -> Vocabulary:
    """One job's view of a vocabulary, in which these are end tokens too."""
    if end_ids:
        vocabulary = copy.copy(vocabulary)
        vocabulary.end_ids |= end_ids
    return vocabulary


def check_ids(ids: list[int] | tuple[int, ...], size: int, param: str) -> None:
    """llama.cpp aborts on an id outside the vocabulary, or fails the batch for everyone."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < size:
            raise InvalidRequestError(
                f"'{param}' has the token id {token}; this model's ids are 0 to {size - 1}.",
                param=param,
            )
