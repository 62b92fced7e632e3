"""Guesses how a reply under a grammar goes on, where prompt lookup cannot.

A short value costs several passes that hold no news. The grammar's last bytes before it are not
forced, since they might merge with the value into one token. And a value taken from the prompt is
spelt with other tokens after a quotation mark than after a space, so only its text matches.
"""

import re
from enum import IntEnum

from app.engine.constraint import Constraint
from app.engine.vocabulary import Vocabulary

_LETTER = rb"[A-Za-z0-9\x80-\xff]"
# The start of a value. Past its first words, prompt lookup has enough to go on.
_OPEN_VALUE = re.compile(rb'(?:"|: ?)(%b[^":,\n]{0,31})\Z' % _LETTER)
_RECENT_TOKENS = 12
_REST_OF_WORD = re.compile(rb"(?:[-./@_]?%b){0,48}" % _LETTER)
_REST_OF_NAME = re.compile(rb"(?:[-./@_]?%b| [A-Z]){0,48}" % _LETTER)
# Folds case, and turns punctuation into spaces.
_PLAIN = re.sub(rb"(?s)(?!%b)." % _LETTER, b" ", bytes(range(256))).lower()
# What ends a string, and what ends a number.
_CLOSERS = (b'"', b",")
_MOST_FORCED_BYTES = 128


class Basis(IntEnum):
    """Why a token is expected. Each has its own odds."""

    QUOTE_START = 0
    QUOTE = 1
    CLOSE = 2
    FORCED = 3
    LEAD_IN = 4


class Source:
    """A prompt's text, to quote from. A request's choices share it."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary) -> None:
        self._text = b" " + b"".join(map(vocabulary.piece, tokens))
        self._words = self._text.translate(_PLAIN)

    def find(self, value: bytes, after: int | None) -> int | None:
        """Where a word begins with `value`: the next such place, or else the last."""
        wanted = b" " + value.translate(_PLAIN)
        space = -1 if after is None else self._words.find(wanted, after - 1)
        if space < 0:
            space = self._words.rfind(wanted)
        return None if space < 0 else space + 1

    def rest(self, start: int, known: int) -> bytes:
        """What follows the first `known` bytes of the word, or run of capitalised words."""
        pattern = _REST_OF_NAME if self._text[start : start + 1].isupper() else _REST_OF_WORD
        match = pattern.match(self._text, start + known)
        return match[0] if match else b""


class Forecast:
    """Follows one choice, whose constraint it reads and never advances."""

    def __init__(self, constraint: Constraint, source: Source, vocabulary: Vocabulary) -> None:
        self._constraint = constraint
        self._source = source
        self._vocabulary = vocabulary
        # Values tend to be extracted in the order in which the prompt has them.
        self._quoted_at: int | None = None
        self._guessed_at = 0
        self._guess: list[int] = []
        self._bases: list[Basis] = []
        # For each basis: this sequence's guesses, and how many were right.
        self.tries = [0] * len(Basis)
        self.hits = [0] * len(Basis)

    def update(self, tokens: list[int]) -> list[tuple[int, bool]]:
        """Gives the basis and outcome of each token last guessed, up to the first wrong one."""
        outcomes: list[tuple[int, bool]] = []
        written = tokens[self._guessed_at : self._guessed_at + len(self._guess)]
        for guessed, basis, token in zip(self._guess, self._bases, written, strict=False):
            outcomes.append((basis, guessed == token))
            self.tries[basis] += 1
            self.hits[basis] += guessed == token
            if guessed != token:
                break
        self._guess, self._bases = [], []
        return outcomes

    def guess(self, tokens: list[int]) -> tuple[list[int], list[Basis]]:
        """Tokens that the grammar allows next, and the basis of each."""
        guess, bases = self._spell(self._constraint.forced_bytes(), Basis.FORCED, Basis.FORCED)
        if guess:
            bases[-1] = Basis.LEAD_IN
        else:
            guess, bases = self._finish_value(tokens)
        guess = self.allowed_part(guess)
        self._guessed_at, self._guess, self._bases = len(tokens), guess, bases[: len(guess)]
        return self._guess, self._bases

    def allowed_part(self, guess: list[int]) -> list[int]:
        return guess[: self._constraint.allowed_length(guess)]

    def _finish_value(self, tokens: list[int]) -> tuple[list[int], list[Basis]]:
        recent = b"".join(map(self._vocabulary.piece, tokens[-_RECENT_TOKENS:]))
        value = _OPEN_VALUE.search(recent)
        start = self._source.find(value[1], self._quoted_at) if value else None
        if value is None or start is None:
            return [], []
        self._quoted_at = start
        rest = self._source.rest(start, len(value[1]))
        quote, bases = self._spell(rest, Basis.QUOTE_START, Basis.QUOTE)
        close, close_bases = self._spell(self._close_after(quote), Basis.CLOSE, Basis.FORCED)
        # A closing token alone saves no pass: what it forces has yet to be read.
        if len(close) < 2:
            return quote, bases
        return quote + close, [*bases, *close_bases[:-1], Basis.LEAD_IN]

    def _close_after(self, quote: list[int]) -> bytes:
        """The end of the value, and the text that this would force."""
        for closer in _CLOSERS:
            closed = quote + self._vocabulary.grammar_tokenizer().tokenize_bytes(closer)
            if self._constraint.allows(closed):
                return closer + self._constraint.forced_bytes(after=closed)
        return b""

    def _spell(self, text: bytes, first: Basis, others: Basis) -> tuple[list[int], list[Basis]]:
        if not text:
            return [], []
        tokens = self._vocabulary.grammar_tokenizer().tokenize_bytes(text[:_MOST_FORCED_BYTES])
        return tokens, [first, *[others] * len(tokens)][: len(tokens)]
