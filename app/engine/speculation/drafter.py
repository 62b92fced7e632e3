"""What each source of drafts could add to a step, and the odds that it would be right."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, takewhile
from operator import mul

from app.engine.sequence import Sequence
from app.engine.speculation.draft_model import DraftModel
from app.engine.speculation.grammar import Basis, Forecast
from app.engine.speculation.prompt_lookup import PromptLookup, grade

_MAX_MODEL_DRAFT = 7
# The chance that a guess is right before anything has been seen: by grade of match, and by basis.
_FIRST_LOOKUP_ODDS = (0.2, 0.35, 0.5, 0.6, 0.75, 0.88, 0.95)
_FIRST_FORECAST_ODDS = {
    Basis.QUOTE_START: 0.7,
    Basis.QUOTE: 0.9,
    Basis.CLOSE: 0.8,
    Basis.FORCED: 0.99,
    Basis.LEAD_IN: 0.8,
}
_LEARNING_RATE = 0.02
_NEGLIGIBLE = 0.005
# How many of a sequence's own guesses weigh as much as everyone's.
_PRIOR_WEIGHT = 6
# A token before forced text saves no pass, only its own reading in the next one.
_READING_WORTH = 0.35


@dataclass(slots=True)
class Offer:
    """What one source could draft for one sequence."""

    sequence: Sequence
    # Tokens that its feed has already.
    pending: int
    # The chance that the draft is right up to and including each of its tokens.
    odds: list[float]
    make: Callable[[int], list[int]]
    seconds_per_token: float = 0.0
    # The steps that each token saves if it is right, where that is not one for each.
    savings: list[float] | None = None

    @property
    def goes_on(self) -> bool:
        """The source will have more of the same after this draft."""
        return self.savings is None

    @property
    def full_width(self) -> int:
        return self.pending + len(self.odds)

    def length(self, width: int) -> int:
        return max(0, min(len(self.odds), width - self.pending))

    def worth(self, length: int) -> float:
        """The steps that a draft of this length is expected to save."""
        odds = self.odds[:length]
        return sum(odds if self.savings is None else map(mul, odds, self.savings))


class _Odds:
    """The chance that a guess of each class is right, learnt from all sequences."""

    def __init__(self, first: Iterable[float]) -> None:
        self._shared = list(first)

    def learn(self, outcomes: list[tuple[int, bool]]) -> None:
        for level, hit in outcomes:
            self._shared[level] += _LEARNING_RATE * (hit - self._shared[level])

    def running(self, own: PromptLookup | Forecast, levels: Iterable[int]) -> Iterator[float]:
        """For each guess in a row, the chance that it and all before it are right.

        A guess matters only if the earlier ones were right, so they count as evidence for it.
        """
        supposed = [0] * len(self._shared)
        chance = 1.0
        for level in levels:
            hits = own.hits[level] + supposed[level] + _PRIOR_WEIGHT * self._shared[level]
            chance *= hits / (own.tries[level] + supposed[level] + _PRIOR_WEIGHT)
            supposed[level] += 1
            yield chance


class Bidder:
    def __init__(self, model: DraftModel | None, longest: int) -> None:
        self._model = model
        self._longest = longest
        self._lookup_odds = _Odds(_FIRST_LOOKUP_ODDS)
        self._forecast_odds = _Odds(_FIRST_FORECAST_ODDS[basis] for basis in Basis)

    def best(self, sequence: Sequence, pending: int, least_odds: float) -> Offer | None:
        """The offer that should save most. Every source learns from the tokens written since."""
        # The step yields one token beyond the draft, and all of them must be wanted.
        limit = min(self._longest, sequence.max_length - len(sequence.tokens)) - 1
        offers = [self._from_lookup(sequence, pending, limit, least_odds)]
        if sequence.forecast:
            offers.append(self._from_forecast(sequence, sequence.forecast, pending, limit))
        if self._model and not sequence.media:
            offers.append(_from_model(self._model, sequence, pending, limit))
        return max(filter(None, offers), key=lambda offer: offer.worth(limit), default=None)

    def _from_lookup(
        self, sequence: Sequence, pending: int, limit: int, least_odds: float
    ) -> Offer | None:
        lookup, odds = sequence.lookup, self._lookup_odds
        odds.learn(lookup.update(sequence.tokens))
        if not lookup.matched:
            return None
        # Beside forced tokens a guess may be free, by filling a kernel's group.
        if pending == 1 and next(odds.running(lookup, [grade(lookup.matched)])) <= least_odds:
            return None
        guess = lookup.guess(sequence.tokens, limit)
        guess = guess[: min(map(guess.index, sequence.end_ids.intersection(guess)), default=None)]
        levels = map(grade, range(lookup.matched, lookup.matched + len(guess)))
        likely = list(takewhile(lambda chance: chance > _NEGLIGIBLE, odds.running(lookup, levels)))
        if sequence.forecast:
            del likely[len(sequence.forecast.allowed_part(guess[: len(likely)])) :]
        return Offer(sequence, pending, likely, lambda count: guess[:count])

    def _from_forecast(
        self, sequence: Sequence, forecast: Forecast, pending: int, limit: int
    ) -> Offer | None:
        self._forecast_odds.learn(forecast.update(sequence.tokens))
        guess, bases = forecast.guess(sequence.tokens)
        if not guess:
            return None
        odds = list(self._forecast_odds.running(forecast, bases[:limit]))
        savings = [_READING_WORTH if after is Basis.FORCED else 1.0 for after in [*bases[1:], None]]
        return Offer(sequence, pending, odds, lambda count: guess[:count], savings=savings)


def _from_model(model: DraftModel, sequence: Sequence, pending: int, limit: int) -> Offer:
    odds = list(accumulate([model.acceptance(sequence)] * min(limit, _MAX_MODEL_DRAFT), mul))
    return Offer(sequence, pending, odds, lambda n: model.draft(sequence, n), model.token_seconds)
