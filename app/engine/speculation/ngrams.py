"""Drafters that copy from an earlier text, in which they find their place by n-grams."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from weakref import WeakKeyDictionary

from app.engine.sequence import Sequence
from app.engine.speculation.drafter import AcceptanceRates, Drafter, DraftResources, Proposal
from app.engine.speculation.lookahead import GrammarLookahead

# No guess goes past this, or past any other negative id, which is part of an image.
END_OF_TEXT = -1
# Longer matches are no more telling.
_MAX_MATCH = 24
_GRADE_OF_MATCH = [0, 0, 1, 2, 3, 3, *[4] * 4, *[5] * (_MAX_MATCH - 10), 6]
# The acceptance rate of each grade before anything has been seen, then a fork's and a variable's.
FIRST_RATES = (0.2, 0.35, 0.5, 0.6, 0.75, 0.88, 0.95, 0.5, 0.15)
_FORK, _VARIABLE = len(FIRST_RATES) - 2, len(FIRST_RATES) - 1
_NEGLIGIBLE = 0.005
# A match this long is followed without looking for a better one.
_TRUSTED_MATCH = 3
# When a copy of this length breaks off, it is looked for again in this many tokens that follow.
_COPY_LENGTH, _RESUME_SPAN = 8, 256
_RESUME_TRIES = 16
# A resumed copy predicts as well as a match that is this much longer.
_RESUME_BONUS = 4


class NgramIndex:
    """Where each n-gram of a growing token list last occurred. Each token costs the same."""

    def __init__(self, tokens: list[int], sizes: tuple[int, ...]) -> None:
        self.tokens = tokens
        self._sizes = sizes
        # The index of the token that last followed each n-gram.
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        # The places at which an appended text went another way than the text before it.
        self.variables: set[int] = set()

    def append(self, text: list[int]) -> None:
        """Add a whole text. Texts of one form, such as tool calls, vary only in their values."""
        self.catch_up()
        start, size = len(self.tokens), self._sizes[0]
        for place in range(size, len(text)):
            earlier = self._followers.get(tuple(text[place - size : place]))
            if earlier is not None and self.tokens[earlier] != text[place]:
                self.variables.add(start + place)
        self.tokens += text

    def catch_up(self) -> None:
        tokens, end = self.tokens, len(self.tokens)
        for size in self._sizes if self._indexed < end else ():
            first = max(self._indexed, size)
            if first == end - 1:
                self._followers[tuple(tokens[first - size : first])] = first
                continue
            columns = (tokens[first - back : end - back] for back in range(size, 0, -1))
            self._followers.update(
                zip(zip(*columns, strict=False), range(first, end), strict=False)
            )
        self._indexed = end

    def forks_at(self, cursor: int) -> bool:
        """Whether the tokens before `cursor` were last followed by another token than here."""
        tokens = self.tokens
        latest = self._followers.get(tuple(tokens[cursor - self._sizes[0] : cursor]))
        return latest is not None and cursor < len(tokens) and tokens[latest] != tokens[cursor]

    def find(self, text: list[int]) -> int | None:
        """The index of the token that last followed the longest known end of `text`."""
        self.catch_up()
        for size in self._sizes:
            if (cursor := self._followers.get(tuple(text[-size:]))) is not None:
                return cursor
        return None


class Match:
    """Follows one sequence through the indexed text that it seems to be copying."""

    def __init__(self, index: NgramIndex, rates: AcceptanceRates) -> None:
        self._index = index
        self._rates = rates
        self._seen = 0
        # `index.tokens[cursor]` is the guess for the next token, and `length` tokens lead up to it.
        self._cursor = 0
        self.length = 0
        # Where the last long copy broke off, in the source and in the sequence.
        self._broke_at: tuple[int, int] | None = None
        self._awaits_start = False

    def expect_start(self, length: int) -> None:
        """A sequence of this length is expected to go on with the indexed text, from its start."""
        self._seen, self._awaits_start = length, True

    def propose(
        self, sequence: Sequence, limit: int, least: float, lookahead: GrammarLookahead | None
    ) -> Proposal | None:
        """What follows the match, up to an end token or one that the grammar forbids."""
        self.update(sequence.tokens)
        if not self.length or next(self._rates.cumulative([self._grade(0)])) <= least:
            return None
        guess = self.guess(sequence.tokens, limit)
        guess = guess[: min(map(guess.index, sequence.end_ids.intersection(guess)), default=None)]
        chances = self._rates.cumulative(map(self._grade, range(len(guess))))
        likely = list(takewhile(lambda chance: chance > _NEGLIGIBLE, chances))
        if lookahead:
            del likely[len(lookahead.allowed_part(guess[: len(likely)])) :]
        return Proposal(likely, lambda count: guess[:count])

    def update(self, tokens: list[int]) -> None:
        """Catch up with `tokens`, and learn from each guess, whether or not it was drafted."""
        source = self._index.tokens
        # A reply that starts otherwise, as with reasoning, finds the text by a search.
        if self._awaits_start and tokens[self._seen : self._seen + 1] == source[:1]:
            self.length = _MAX_MATCH
        self._awaits_start = False
        while self.length and self._seen < len(tokens):
            hit = source[self._cursor] == tokens[self._seen]
            self._rates.record(self._grade(0), hit)
            if not hit and self.length >= _COPY_LENGTH:
                self._broke_at = self._cursor, self._seen
            self._cursor += 1
            self._seen += 1
            self.length = self.length + 1 if hit else 0
        self._seen = len(tokens)
        if self.length < _TRUSTED_MATCH:
            self._search(tokens)

    def guess(self, tokens: list[int], count: int) -> list[int]:
        source = self._index.tokens
        guess = source[self._cursor : self._cursor + count]
        # A match that runs into the present is a loop, and goes round again.
        if source is tokens and len(guess) < count:
            guess = (guess * count)[:count]
        return list(takewhile(END_OF_TEXT.__lt__, guess))

    def _search(self, tokens: list[int]) -> None:
        """The longest match wins, and of equal ones the nearest after the place that was copied."""
        latest = self._index.find(tokens)
        if latest is not None:
            self._cursor, self.length = latest, self._length_at(latest, tokens)
        best = self.length
        for cursor in self._resumptions(tokens):
            length = self._length_at(cursor, tokens)
            if length >= best:
                self._cursor, self.length, best = cursor, length + _RESUME_BONUS, length + 1

    def _resumptions(self, tokens: list[int]) -> Iterator[int]:
        """Places at which a copy that changed or skipped some text could be going on."""
        if self._broke_at is None or len(tokens) - self._broke_at[1] > _RESUME_TRIES:
            return
        source, cursor = self._index.tokens, self._broke_at[0]
        end = min(cursor + _RESUME_SPAN, len(source) - 1)
        with suppress(ValueError):
            for _ in range(_RESUME_TRIES):
                cursor = source.index(tokens[-1], cursor, end) + 1
                yield cursor

    def _length_at(self, cursor: int, tokens: list[int]) -> int:
        source, length, limit = self._index.tokens, 0, min(cursor, len(tokens), _MAX_MATCH)
        while length < limit and source[cursor - length - 1] == tokens[-length - 1]:
            length += 1
        return length

    def _grade(self, ahead: int) -> int:
        """The class of a guess. Matches of about the same length predict about as well.

        Where similar passages part, though, even a long match is often wrong.
        """
        if self._cursor + ahead in self._index.variables:
            return _VARIABLE
        length = self.length + ahead
        if length >= _TRUSTED_MATCH and self._index.forks_at(self._cursor + ahead):
            return _FORK
        return _GRADE_OF_MATCH[min(length, _MAX_MATCH)]


LOOKUP_SIZES = (3, 2, 1)


class PromptLookupDrafter(Drafter):
    """Proposes what followed the same tokens earlier in the sequence itself.

    Text that began like this before may go on the same way.
    """

    name = "prompt_lookup"

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(FIRST_RATES)
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        match = self._matches.get(sequence)
        if match is None:
            index = NgramIndex(sequence.tokens, LOOKUP_SIZES)
            match = self._matches[sequence] = Match(index, AcceptanceRates(self._shared_rates))
        return match.propose(sequence, limit, min_acceptance, self._lookaheads.get(sequence))


_HISTORY_NGRAM = 3
# An indexed token takes about 170 bytes, so all histories together take about 11 MB.
_TOKENS_PER_HISTORY = 16_384
_TOKENS_IN_ALL = 65_536


class HistoryDrafter(Drafter):
    """Proposes what followed the same tokens in a finished reply, as in suffix decoding.

    Agents repeat their own calls. Each API key and cache salt has its own history. Otherwise the
    speed of a reply would show what another caller had been told.
    """

    name = "history"

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(FIRST_RATES)
        # Least recently extended first.
        self._histories: dict[tuple[str, str], NgramIndex] = {}
        self._tokens = 0
        self._prompt_lengths: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def prepare(self, sequences: list[Sequence]) -> None:
        for each in sequences:
            self._prompt_lengths[each] = len(each.tokens)

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        match = self._matches.get(sequence)
        if match is None:
            history = self._histories.get((sequence.tenant, sequence.namespace))
            if history is None:
                return None
            match = self._matches[sequence] = Match(history, AcceptanceRates(self._shared_rates))
        return match.propose(sequence, limit, min_acceptance, self._lookaheads.get(sequence))

    def finish(self, sequence: Sequence) -> None:
        prompt_length = self._prompt_lengths.get(sequence, len(sequence.tokens))
        if len(sequence.tokens) - prompt_length <= _HISTORY_NGRAM:
            return
        # The prompt's last tokens open the model's turn, so they lead to how replies begin.
        reply = sequence.tokens[max(0, prompt_length - _HISTORY_NGRAM) :]
        owner = sequence.tenant, sequence.namespace
        history = self._histories.pop(owner, None) or NgramIndex([], (_HISTORY_NGRAM,))
        self._tokens -= len(history.tokens)
        history.append([*reply, END_OF_TEXT])
        if len(history.tokens) > _TOKENS_PER_HISTORY:
            history = NgramIndex(history.tokens[-_TOKENS_PER_HISTORY // 2 :], (_HISTORY_NGRAM,))
        self._histories[owner] = history
        self._tokens += len(history.tokens)
        while self._tokens > _TOKENS_IN_ALL:
            self._tokens -= len(self._histories.pop(next(iter(self._histories))).tokens)


# A file repeats short runs often, so a long one is tried first to find the place again.
_PREDICTION_SIZES = (8, 3, 2)
# Above `FIRST_RATES`, since this text is meant to be copied, and in order.
_PREDICTION_RATES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.96, 0.99, 0.95, 0.15)


class PredictionDrafter(Drafter):
    """Proposes what follows in the prediction, and finds its place again after each change.

    That is the text that a caller expects the reply to hold: OpenAI's `prediction`.
    """

    name = "prediction"

    def __init__(self, resources: DraftResources) -> None:
        self._lookaheads = resources.lookaheads
        self._shared_rates = list(_PREDICTION_RATES)
        self._matches: WeakKeyDictionary[Sequence, Match] = WeakKeyDictionary()

    def prepare(self, sequences: list[Sequence]) -> None:
        if not (predicted := sequences[0].prediction):
            return
        index = NgramIndex([*predicted, END_OF_TEXT], _PREDICTION_SIZES)
        index.catch_up()
        for each in sequences:
            match = self._matches[each] = Match(index, AcceptanceRates(self._shared_rates))
            match.expect_start(len(each.tokens))

    def propose(self, sequence: Sequence, limit: int, min_acceptance: float) -> Proposal | None:
        match = self._matches.get(sequence)
        lookahead = self._lookaheads.get(sequence)
        return match.propose(sequence, limit, min_acceptance, lookahead) if match else None
