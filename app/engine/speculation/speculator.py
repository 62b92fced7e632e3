"""Drafts tokens only when checking them is expected to beat decoding them.

A draft never decides a token. Each row is sampled as usual, and the draft merely saves the pass
for as long as it agrees, so the output's distribution is the model's own.
"""

from app.engine.runner import Feed
from app.engine.scheduling.prefill import Curve, DecodeCosts
from app.engine.sequence import Sequence
from app.engine.speculation.draft_model import DraftModel
from app.engine.speculation.drafter import Bidder, Offer

# A larger batch already fills the device, and looking for drafts would only slow it.
_MAX_STREAMS = 8
# Tokens per stream worth trying, the undrafted ones included. Kernels like multiples of four,
# and attention likes whole tiles.
_WIDTHS = (2, 3, 4, 8, 12, 16, 24, 32, 64, 128)
_REQUIRED_GAIN = 1.05
# A guess this likely is weighed even if every size tried so far was dear: another may not be.
_ALWAYS_WEIGHED = 0.6


class Speculator:
    def __init__(self, *, rewinds: bool, model: DraftModel | None = None) -> None:
        # Memory that cannot rewind has to read the accepted part of a wrong draft again.
        self._rewinds = rewinds
        self._bidder = Bidder(model, longest=_WIDTHS[-1])
        self._costs = DecodeCosts()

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
        drafts = {o.sequence: o.make(o.length(width)) for o in offers if o.length(width)}
        for sequence, draft in drafts.items():
            tokens = plain_tokens + len(draft)
            padding = self._cheapest_size(tokens, feeds, curve) - tokens
            length = len(draft) + padding
            if draft and length <= room and len(sequence.tokens) + length < sequence.max_length:
                drafts[sequence] = draft + draft[-1:] * padding
        return drafts

    def _cheapest_size(self, tokens: int, feeds: list[Feed], curve: Curve) -> int:
        """A batch that ends in part of a kernel's tile can take longer than the whole tile."""
        if len(feeds) > 1 or not self._rewinds:
            return tokens
        whole = next((width for width in _WIDTHS if width >= tokens), tokens)
        return min(tokens, whole, key=curve.seconds)

    def _best_offer(self, sequence: Sequence, pending: int, least_odds: float) -> Offer | None:
        return self._bidder.best(sequence, pending, least_odds)

    def _best_width(self, offers: list[Offer], feeds: list[Feed], curve: Curve, room: int) -> int:
        """The feed length that pays best; 0 if drafting does not pay."""
        streams, plain_tokens = len(feeds), sum(len(feed.tokens) for feed in feeds)
        # Forced text is read either way, so passes are compared without it.
        step_seconds = min(curve.seconds(streams), curve.seconds(plain_tokens))
        forced_seconds = curve.seconds(plain_tokens) - step_seconds
        # What a copy leaves undrafted, the next step can draft, so the rate is what counts.
        # The chance to skip the passes round a value comes once, so there the saving counts.
        goes_on = any(offer.goes_on for offer in offers)
        best, best_gain = 0, _REQUIRED_GAIN
        for width in sorted({*_WIDTHS, *(offer.full_width for offer in offers)}):
            lengths = [(offer, length) for offer in offers if (length := offer.length(width))]
            drafted = sum(length for _, length in lengths)
            if not 0 < drafted <= room:
                continue
            size = self._cheapest_size(plain_tokens + drafted, feeds, curve)
            seconds = curve.seconds(size) - forced_seconds
            if not self._rewinds:
                seconds *= 2 - min(offer.odds[length - 1] for offer, length in lengths)
            seconds += sum(offer.seconds_per_token * length for offer, length in lengths)
            # Both are in plain steps.
            cost = max(1.0, seconds / step_seconds)
            worth = 1 + sum(offer.worth(length) for offer, length in lengths) / streams
            gain = worth / cost if goes_on else 1 + worth - cost
            if gain > best_gain:
                best, best_gain = width, gain
        return best
