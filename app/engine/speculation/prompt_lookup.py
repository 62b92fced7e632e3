"""Prompt lookup (n-gram) drafting: text that began like this before may go on the same way."""

from itertools import takewhile
from weakref import WeakKeyDictionary

from app.engine.sequence import Sequence
from app.engine.speculation.acceptance import AcceptanceRates
from app.engine.speculation.drafter import Drafter, DraftResources, Proposal

_NGRAM_SIZES = (3, 2, 1)
# Longer matches are no more telling.
MAX_MATCH = 24
_GRADE_OF_MATCH = [0, 0, 1, 2, 3, 3, *[4] * 4, *[5] * (MAX_MATCH - 10), 6]
# The acceptance rate of each grade, before anything has been seen.
FIRST_RATES = (0.2, 0.35, 0.5, 0.6, 0.75, 0.88, 0.95)
_NEGLIGIBLE = 0.005


class PromptLookupDrafter(Drafter):
    """Proposes what followed the same tokens before, up to an end token or a forbidden one."""

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(FIRST_RATES)
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        index = self._indexes.get(sequence)
        if index is None:
            index = self._indexes[sequence] = NgramIndex(AcceptanceRates(self._shared_rates))
        index.update(sequence.tokens)
        matched = index.matched
        if not matched or next(index.rates.cumulative([grade(matched)])) <= min_acceptance:
            return None
        guess = index.guess(sequence.tokens, limit)
        guess = guess[: min(map(guess.index, sequence.end_ids.intersection(guess)), default=None)]
        chances = index.rates.cumulative(map(grade, range(matched, matched + len(guess))))
        likely = list(takewhile(lambda chance: chance > _NEGLIGIBLE, chances))
        if lookahead := self._lookaheads.get(sequence):
            del likely[len(lookahead.allowed_part(guess[: len(likely)])) :]
        return Proposal(likely, lambda count: guess[:count])


def grade(matched: int) -> int:
    """Matches of about the same length predict about as well."""
    return _GRADE_OF_MATCH[min(matched, MAX_MATCH)]


class NgramIndex:
    """Finds earlier matches in one growing token list, at a constant cost for each token."""

    def __init__(self, rates: AcceptanceRates) -> None:
        self.rates = rates
        # The index of the token that last followed each n-gram.
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._seen = 0
        # `tokens[cursor]` is the guess for the next token, and `matched` tokens lead up to it.
        self._cursor = 0
        self.matched = 0

    def update(self, tokens: list[int]) -> None:
        """Catch up with `tokens`, and learn from each guess, whether or not it was drafted."""
        while self.matched and self._seen < len(tokens):
            hit = tokens[self._cursor] == tokens[self._seen]
            self.rates.record(grade(self.matched), hit)
            self._cursor += 1
            self._seen += 1
            self.matched = self.matched + 1 if hit else 0
        self._seen = len(tokens)
        if self.matched < _NGRAM_SIZES[0]:
            self._search(tokens)

    def guess(self, tokens: list[int], count: int) -> list[int]:
        if not self.matched:
            return []
        guess = tokens[self._cursor : self._cursor + count]
        # A match that runs into the present is a loop, and goes round again.
        guess = (guess * count)[:count] if len(guess) < count else guess
        image = next((index for index, token in enumerate(guess) if token < 0), count)
        return guess[:image]

    def _search(self, tokens: list[int]) -> None:
        end = len(tokens)
        for size in _NGRAM_SIZES:
            first = max(self._indexed, size)
            if first == end - 1:
                self._followers[tuple(tokens[first - size : first])] = first
                continue
            columns = (tokens[first - back : end - back] for back in range(size, 0, -1))
            self._followers.update(
                zip(zip(*columns, strict=False), range(first, end), strict=False)
            )
        self._indexed = end
        for size in _NGRAM_SIZES:
            cursor = self._followers.get(tuple(tokens[-size:]))
            if cursor is not None:
                matched, limit = 0, min(cursor, MAX_MATCH)
                while matched < limit and tokens[cursor - matched - 1] == tokens[-matched - 1]:
                    matched += 1
                self._cursor, self.matched = cursor, matched
                return
