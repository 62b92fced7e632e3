"""Guesses how a reply under a grammar goes on, where prompt lookup cannot.

A short value costs several passes that hold no news. The grammar's last bytes before it are not
forced, since they might merge with the value into one token. And a value taken from the prompt is
spelt with other tokens after a quotation mark than after a space, so only its text matches.
"""

import re
from enum import IntEnum

from llguidance import LLMatcher

from app.core.sampling import Grammar
from app.engine.sampling.constraint import new_matcher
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
# Past these sizes, compiling a grammar again or finding its forced text costs more than it saves.
_LARGEST_GRAMMAR = 2**16
_LONGEST_LITERAL = 1024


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
    """Follows one choice.

    Its matcher is compiled apart from the choice's. Copies share a lexer, so a mere guess could
    use up the reply's limits. This way it only ends the forecast.
    """

    def __init__(self, matcher: LLMatcher, source: Source, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._gave_up = False
        # Tokens of the reply that the matcher has yet to see.
        self.unseen: list[int] = []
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

    @classmethod
    def for_choices(
        cls, count: int, grammar: Grammar, prompt: list[int], vocabulary: Vocabulary
    ) -> list["Forecast"]:
        """One for each choice, or none if the grammar is too large."""
        if len(grammar.source) > _LARGEST_GRAMMAR:
            return []
        matcher = new_matcher(grammar, vocabulary.grammar_tokenizer())
        source = Source(prompt, vocabulary)
        return [cls(matcher.deep_copy(), source, vocabulary) for _ in range(count)]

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
        if not self._catch_up():
            return [], []
        guess, bases = self._spell(self._forced_bytes(self._matcher), Basis.FORCED, Basis.FORCED)
        if guess:
            bases[-1] = Basis.LEAD_IN
        elif not self._gave_up:
            guess, bases = self._finish_value(tokens)
        guess = self.allowed_part(guess)
        self._guessed_at, self._guess, self._bases = len(tokens), guess, bases[: len(guess)]
        return self._guess, self._bases

    def allowed_part(self, guess: list[int]) -> list[int]:
        """The guess up to the first token that the grammar is known to forbid."""
        if not (guess and self._catch_up()):
            return guess
        return guess[: self._matcher.validate_tokens(guess)]

    def _catch_up(self) -> bool:
        unseen, self.unseen = self.unseen, []
        if unseen and not self._gave_up:
            self._matcher.consume_tokens(unseen)
        return not (self._gave_up or self._matcher.is_error())

    def _forced_bytes(self, matcher: LLMatcher) -> bytes:
        """The text that must come next, whole tokens or not."""
        forced = matcher.compute_ff_bytes()
        self._gave_up = len(forced) > _LONGEST_LITERAL
        return b"" if self._gave_up else forced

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
            if self._matcher.validate_tokens(closed) == len(closed):
                ahead = self._matcher.deep_copy()
                ahead.consume_tokens(closed)
                return closer + self._forced_bytes(ahead)
        return b""

    def _spell(self, text: bytes, first: Basis, others: Basis) -> tuple[list[int], list[Basis]]:
        if not text:
            return [], []
        tokens = self._vocabulary.grammar_tokenizer().tokenize_bytes(text[:_MOST_FORCED_BYTES])
        return tokens, [first, *[others] * len(tokens)][: len(tokens)]
