"""Drafts tokens only when checking them is expected to beat decoding them.

A draft never decides a token. Each row is sampled as usual, and the draft merely saves the pass
for as long as it agrees, so the output's distribution is the model's own.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from app.engine.costs import Curve, DecodeCosts
from app.engine.draft_model import DraftModel
from app.engine.lookup import PromptLookup, grade
from app.engine.runner import Feed
from app.engine.sequence import Sequence

# A larger batch already fills the device, and looking for drafts would only slow it.
_MAX_STREAMS = 8
# Tokens per stream worth trying, the undrafted ones included. Kernels like multiples of four.
_WIDTHS = (2, 3, 4, 8, 12, 16, 24, 32)
_MAX_MODEL_DRAFT = 7
_REQUIRED_GAIN = 1.05
# A guess this likely is weighed even if every size tried so far was dear: another may not be.
_ALWAYS_WEIGHED = 0.6
# The chance that a guess is right, for each grade of match, before anything has been seen.
_FIRST_ODDS = (0.2, 0.35, 0.5, 0.6, 0.75, 0.88, 0.95)
_LEARNING_RATE = 0.02
# How many of a sequence's own guesses weigh as much as everyone's.
_PRIOR_WEIGHT = 6


@dataclass(slots=True)
class _Offer:
    """What one source could draft for one sequence."""

    sequence: Sequence
    # Tokens that its feed has already.
    pending: int
    # The chance that the draft is right up to and including each of its tokens.
    odds: list[float]
    seconds_per_token: float
    make: Callable[[int], list[int]]

    def length(self, width: int) -> int:
        return max(0, min(len(self.odds), width - self.pending))


class Speculator:
    def __init__(self, *, rewinds: bool, model: DraftModel | None = None) -> None:
        # Memory that cannot rewind has to read the accepted part of a wrong draft again.
        self._rewinds = rewinds
        self._model = model
        self._costs = DecodeCosts()
        self._odds = list(_FIRST_ODDS)

    def record(self, feeds: list[Feed], seconds: float) -> None:
        if len(feeds) <= _MAX_STREAMS:
            self._costs.record(feeds, seconds)

    def propose(
        self, sequences: list[Sequence], feeds: list[Feed], room: int
    ) -> dict[Sequence, list[int]]:
        """Drafts of at most `room` tokens in all, for the sequences where they should pay."""
        if len(feeds) > _MAX_STREAMS:
            return {}
        curve = self._costs.curve(feeds)
        if not curve.known:
            return {}
        plain_tokens = sum(len(feed.tokens) for feed in feeds)
        # A guess less likely than this cannot pay. Most steps end here, at almost no cost.
        least_odds = min(_ALWAYS_WEIGHED, len(feeds) * curve.least_cost_per_token(plain_tokens))
        offers = [
            offer
            for sequence, feed in zip(sequences, feeds, strict=True)
            if feed.outputs and (self._rewinds or len(feed.tokens) == 1)
            if (offer := self._best_offer(sequence, len(feed.tokens), least_odds))
        ]
        if not offers:
            return {}
        width = self._best_width(offers, feeds, curve, room)
        return {o.sequence: o.make(o.length(width)) for o in offers if o.length(width)}

    def _best_width(self, offers: list[_Offer], feeds: list[Feed], curve: Curve, room: int) -> int:
        """The feed length that yields the most tokens a second; 0 if drafting does not pay."""
        plain_tokens = sum(len(feed.tokens) for feed in feeds)
        plain_seconds = curve.seconds(plain_tokens)
        best, best_rate = 0, _REQUIRED_GAIN * len(feeds) / plain_seconds
        for width in _WIDTHS:
            lengths = [(offer, offer.length(width)) for offer in offers]
            drafted = sum(length for _, length in lengths)
            if not 0 < drafted <= room:
                continue
            seconds = curve.seconds(plain_tokens + drafted)
            if not self._rewinds:
                seconds *= 2 - min(offer.odds[length - 1] for offer, length in lengths if length)
            seconds += sum(offer.seconds_per_token * length for offer, length in lengths)
            expected = len(feeds) + sum(sum(offer.odds[:length]) for offer, length in lengths)
            if expected / seconds > best_rate:
                best, best_rate = width, expected / seconds
        return best

    def _best_offer(self, sequence: Sequence, pending: int, least_odds: float) -> _Offer | None:
        # The step yields one token beyond the draft, and all of them must be wanted.
        limit = min(_WIDTHS[-1], sequence.max_length - len(sequence.tokens)) - 1
        lookup, best = sequence.lookup, None
        for level, hit in lookup.update(sequence.tokens):
            self._odds[level] += _LEARNING_RATE * (hit - self._odds[level])
        # Beside forced tokens a guess may be free, by filling a kernel's tile.
        if lookup.matched and (pending > 1 or self._odds_of(lookup, lookup.matched) > least_odds):
            guess = lookup.guess(sequence.tokens, limit)
            each = (self._odds_of(lookup, lookup.matched + index) for index in range(len(guess)))
            best = _Offer(sequence, pending, _running_odds(each), 0.0, lambda count: guess[:count])
        if self._model and not sequence.media:
            offer = _model_offer(self._model, sequence, pending, limit)
            best = offer if best is None or sum(offer.odds) > sum(best.odds) else best
        return best

    def _odds_of(self, lookup: PromptLookup, matched: int) -> float:
        level = grade(matched)
        prior = _PRIOR_WEIGHT * self._odds[level]
        return (lookup.hits[level] + prior) / (lookup.tries[level] + _PRIOR_WEIGHT)


def _model_offer(model: DraftModel, sequence: Sequence, pending: int, limit: int) -> _Offer:
    odds = _running_odds([model.acceptance(sequence)] * min(limit, _MAX_MODEL_DRAFT))
    return _Offer(sequence, pending, odds, model.token_seconds, lambda n: model.draft(sequence, n))


def _running_odds(each: Iterable[float]) -> list[float]:
    return list(accumulate(each, mul))
