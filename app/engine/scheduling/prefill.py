"""What steps cost on this model and device, learnt from the steps themselves."""

import math
from dataclasses import dataclass

from app.engine.runner import Feed

# llama.cpp's CPU attention works on tiles of this many tokens. It pads a longer batch to whole
# tiles, and gives a shorter one to a kernel that takes over twice as long for each token.
TILE = 64
_SMALLEST_CHUNK = 8
# Reading slows as the context grows, so it is timed separately for each span of this depth.
_DEPTH_SPAN = 256
# However slow decoding is, prompts get at least this multiple of its time.
_MIN_PREFILL_RATIO = 2.0
# A chunk is made long enough that the fixed cost of its pass is at most this share of its time.
_FIXED_SHARE = 0.2
# Tokens are charged at least this share of a pass, or noise could make them look free.
_LEAST_TOKEN_SHARE = 0.1


class _ReadingTimes:
    """Seconds for each token of a prompt, by depth."""

    def __init__(self) -> None:
        self._by_span: dict[int, float] = {}

    def record(self, depth: int, seconds: float) -> None:
        span = depth // _DEPTH_SPAN
        self._by_span[span] = (self._by_span.get(span, seconds) + seconds) / 2

    def at(self, depth: int) -> float:
        span = depth // _DEPTH_SPAN
        nearest = min(self._by_span, key=lambda known: abs(known - span), default=None)
        return math.inf if nearest is None else self._by_span[nearest]


class PrefillPace:
    """Sizes prompt chunks so that running streams wait no longer than a budget.

    A pass takes `fixed_seconds` however few its tokens, as when it copies experts to a GPU. A
    smaller chunk cannot shorten that pause, and only pays it more often.
    """

    def __init__(self, budget_seconds: float, fixed_seconds: float = 0.0) -> None:
        self._budget = budget_seconds
        self._fixed = fixed_seconds
        self._decode_seconds = 0.0
        self._tiled = _ReadingTimes()
        self._untiled = _ReadingTimes()

    def chunk_tokens(self, depth: int) -> int:
        fixed = self._fixed
        budget = max(self._budget, _MIN_PREFILL_RATIO * max(self._decode_seconds, fixed))
        untiled = self._untiled.at(depth)
        # Tiles are never the slower, so one unlucky timing of them cannot rule them out for ever.
        tiled = min(self._tiled.at(depth), untiled)
        if tiled == math.inf:
            return TILE
        # Chunks aim at a third of the budget. One tile may take all of it, since anything
        # smaller would about double the prompt's time.
        if fixed + tiled * TILE <= budget:
            aim = min(budget, max(budget / 3, fixed / _FIXED_SHARE))
            return max(1, int((aim - fixed) / tiled / TILE)) * TILE
        tokens = budget / 2 / (2 * tiled if untiled == math.inf else untiled)
        return max(1, int(tokens / _SMALLEST_CHUNK)) * _SMALLEST_CHUNK

    def record_prefill(self, feeds: list[Feed], seconds: float) -> None:
        tokens = sum(len(feed.tokens) for feed in feeds)
        if tokens < _SMALLEST_CHUNK or seconds <= 0:
            return
        depth = feeds[0].position + len(feeds[0].tokens) // 2
        if tokens < TILE:
            self._untiled.record(depth, seconds / tokens)
            return
        # No pass is shorter than its fixed cost, so an estimate from a slow spell corrects itself.
        self._fixed = min(self._fixed, seconds)
        self._tiled.record(depth, max(seconds - self._fixed, _LEAST_TOKEN_SHARE * seconds) / tokens)

    def record_decode(self, seconds: float) -> None:
        self._decode_seconds = seconds


@dataclass(slots=True)
class _Timing:
    seconds: float
    expires: int


# A size that has not been timed is assumed cheap, so that it gets tried.
_HOPED_SLOPE = 0.25
# The hope ends at this multiple of the largest size timed, since a wasted long draft is dear.
_HOPED_REACH = 4
# From this size on kernels are near their best: further tokens may cost this share of the trend.
_SETTLED_SIZE, _SETTLED_HOPE = 16, 0.7
# Steps for which a timing is believed. One unlucky timing must not rule a size out for ever.
_FIRST_TRUST = 256
_TRUST = 4096


class DecodeCosts:
    """Seconds for a decode step, by its exact number of tokens.

    The curve is not smooth: kernels work in tiles, and on some quantisations two tokens cost
    more than two steps of one.
    """

    def __init__(self) -> None:
        self._curves: dict[tuple[int, int], dict[int, _Timing]] = {}
        self._steps = 0

    def record(self, feeds: list[Feed], seconds: float) -> None:
        self._steps += 1
        curve = self._curves.setdefault(_shape(feeds), {})
        tokens = sum(len(feed.tokens) for feed in feeds)
        timing = curve.get(tokens)
        if timing is None or timing.expires < self._steps:
            curve[tokens] = _Timing(seconds, self._steps + _FIRST_TRUST)
            return
        # Noise only ever adds time, so a faster step is believed sooner than a slower one.
        weight = 0.5 if seconds < timing.seconds else 0.15
        change = 1 + weight * (min(seconds / timing.seconds, 2) - 1)
        # A machine's speed drifts. Plain steps track that for all sizes, so that those timed in
        # a slow spell do not look dear after it.
        for each in curve.values() if tokens == len(feeds) else [timing]:
            each.seconds *= change
        timing.expires = self._steps + _TRUST

    def curve(self, feeds: list[Feed]) -> "Curve":
        timings = self._curves.get(_shape(feeds), {})
        return Curve({n: t.seconds for n, t in timings.items() if t.expires >= self._steps})


class Curve:
    def __init__(self, known: dict[int, float]) -> None:
        self.known = known

    def least_cost_per_token(self, tokens: int) -> float:
        """The least that one more token has added to a step of this size, as a share of it."""
        base = self.seconds(tokens)
        larger = ((size, seconds) for size, seconds in self.known.items() if size > tokens)
        slopes = [(seconds / base - 1) / (size - tokens) for size, seconds in larger]
        return min(slopes, default=0.0)

    def seconds(self, tokens: int) -> float:
        if tokens in self.known:
            return self.known[tokens]
        below = max((size for size in self.known if size < tokens), default=None)
        above = min((size for size in self.known if size > tokens), default=None)
        if below is None:
            assert above is not None
            return self.known[above] * (1 + tokens / above) / 2
        if above is None and below >= _SETTLED_SIZE and (first := min(self.known)) < below:
            slope = max(0, self.known[below] - self.known[first]) / (below - first)
            return self.known[below] + _SETTLED_HOPE * slope * (tokens - below)
        if above is None:
            hoped = min(tokens, _HOPED_REACH * below)
            return self.known[below] * (1 + _HOPED_SLOPE * (hoped - below) / below) * tokens / hoped
        share = (tokens - below) / (above - below)
        return self.known[below] * (1 - share) + self.known[above] * share


def _shape(feeds: list[Feed]) -> tuple[int, int]:
    """Steps compare when they have as many streams and about as much context."""
    return len(feeds), (sum(feed.position for feed in feeds) // 512).bit_length()
