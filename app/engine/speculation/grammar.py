"""Drafting under a grammar, where prompt lookup finds nothing.

A short JSON value costs several passes whose tokens are easy to foresee. The grammar's last bytes
before the value are not forced, since they might merge with it into one token. And a value from
the prompt has other tokens after a quotation mark than after a space, so only its text matches.
"""

import re
from enum import IntEnum
from weakref import WeakKeyDictionary

from app.engine.runner import Vocabulary
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import AcceptanceRates, Drafter, DraftResources, Proposal
from app.engine.speculation.lookahead import GrammarLookahead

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
# A token before forced text saves no pass, only its own share of the next one.
_SAVING_BEFORE_FORCED = 0.35


class Basis(IntEnum):
    """Why a token is expected. Each reason has its own acceptance rate."""

    QUOTE_START = 0
    QUOTE = 1
    CLOSE = 2
    FORCED = 3
    LEAD_IN = 4


# For each basis, before anything has been seen.
FIRST_RATES = (0.7, 0.9, 0.8, 0.99, 0.8)


class GrammarDrafter(Drafter):
    """Proposes the bytes that lead into a value, the rest of a quoted value, and what ends it."""

    name = "grammar"
    needs_grammar = True

    def __init__(self, resources: DraftResources) -> None:
        self._resources = resources
        self._shared_rates = list(FIRST_RATES)
        self._guessers: WeakKeyDictionary[Sequence, ValueGuesser] = WeakKeyDictionary()

    def prepare(self, sequences: list[Sequence]) -> None:
        vocabulary, lookaheads = self._resources.vocabulary, self._resources.lookaheads
        prompt = PromptText(sequences[0].tokens, vocabulary)
        for each in sequences:
            rates = AcceptanceRates(self._shared_rates)
            self._guessers[each] = ValueGuesser(lookaheads[each], prompt, vocabulary, rates)

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        guesser = self._guessers[sequence]
        guesser.learn(sequence.tokens)
        guess, bases = guesser.guess(sequence.tokens)
        if not guess:
            return None
        chances = list(guesser.rates.cumulative(bases[:limit]))
        savings = [_SAVING_BEFORE_FORCED if b is Basis.FORCED else 1.0 for b in [*bases[1:], None]]
        return Proposal(chances, lambda count: guess[:count], savings=savings)


class PromptText:
    """A prompt's text, to quote from. A request's sequences share it."""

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


class ValueGuesser:
    """The grammar drafter's state for one sequence."""

    def __init__(
        self,
        lookahead: GrammarLookahead,
        prompt: PromptText,
        vocabulary: Vocabulary,
        rates: AcceptanceRates,
    ) -> None:
        self.lookahead = lookahead
        self.rates = rates
        self._prompt = prompt
        self._vocabulary = vocabulary
        # Values tend to be extracted in the order in which the prompt has them.
        self._quoted_at: int | None = None
        self._guessed_at = 0
        self._guess: list[int] = []
        self._bases: list[Basis] = []

    def learn(self, tokens: list[int]) -> None:
        """Compare the last guess with what was written, up to the first wrong token."""
        written = tokens[self._guessed_at : self._guessed_at + len(self._guess)]
        for guessed, basis, token in zip(self._guess, self._bases, written, strict=False):
            self.rates.record(basis, guessed == token)
            if guessed != token:
                break
        self._guess, self._bases = [], []

    def guess(self, tokens: list[int]) -> tuple[list[int], list[Basis]]:
        """Tokens that the grammar allows next, and the basis of each."""
        if not self.lookahead.catch_up():
            return [], []
        guess, bases = self._spell(self.lookahead.forced_after([]), Basis.FORCED, Basis.FORCED)
        if guess:
            bases[-1] = Basis.LEAD_IN
        elif self.lookahead.catch_up():
            guess, bases = self._finish_value(tokens)
        guess = self.lookahead.allowed_part(guess)
        self._guessed_at, self._guess, self._bases = len(tokens), guess, bases[: len(guess)]
        return self._guess, self._bases

    def _finish_value(self, tokens: list[int]) -> tuple[list[int], list[Basis]]:
        recent = b"".join(map(self._vocabulary.piece, tokens[-_RECENT_TOKENS:]))
        value = _OPEN_VALUE.search(recent)
        start = self._prompt.find(value[1], self._quoted_at) if value else None
        if value is None or start is None:
            return [], []
        self._quoted_at = start
        rest = self._prompt.rest(start, len(value[1]))
        quote, bases = self._spell(rest, Basis.QUOTE_START, Basis.QUOTE)
        close, close_bases = self._spell(self._close_after(quote), Basis.CLOSE, Basis.FORCED)
        # A closing token alone saves no pass: what it forces has yet to be computed.
        if len(close) < 2:
            return quote, bases
        return quote + close, [*bases, *close_bases[:-1], Basis.LEAD_IN]

    def _close_after(self, quote: list[int]) -> bytes:
        """The end of the value, and the text that this would force."""
        for closer in _CLOSERS:
            closed = quote + self._vocabulary.grammar_tokenizer().tokenize_bytes(closer)
            if self.lookahead.allowed_part(closed) == closed:
                return closer + self.lookahead.forced_after(closed)
        return b""

    def _spell(self, text: bytes, first: Basis, others: Basis) -> tuple[list[int], list[Basis]]:
        if not text:
            return [], []
        tokens = self._vocabulary.grammar_tokenizer().tokenize_bytes(text[:_MOST_FORCED_BYTES])
        return tokens, [first, *[others] * len(tokens)][: len(tokens)]
