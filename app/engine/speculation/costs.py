"""The time that a decode step takes at each batch size, learnt from the steps themselves."""

from dataclasses import dataclass

from app.engine.runner import BatchEntry


@dataclass(slots=True)
class _Timing:
    seconds: float
    expires: int


# A size that has not been timed is assumed cheap, so that it gets tried.
_ASSUMED_SLOPE = 0.25
# That holds up to this multiple of the largest size timed, since a wasted long draft is costly.
_ASSUMED_REACH = 4
# From this size on kernels are near their best: further tokens may cost this share of the trend.
_SETTLED_SIZE, _SETTLED_SHARE = 16, 0.7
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

    def record(self, entries: list[BatchEntry], seconds: float) -> None:
        self._steps += 1
        curve = self._curves.setdefault(_shape(entries), {})
        tokens = sum(len(entry.tokens) for entry in entries)
        timing = curve.get(tokens)
        if timing is None or timing.expires < self._steps:
            curve[tokens] = _Timing(seconds, self._steps + _FIRST_TRUST)
            return
        # Noise only ever adds time, so a faster step is believed sooner than a slower one.
        weight = 0.5 if seconds < timing.seconds else 0.15
        change = 1 + weight * (min(seconds / timing.seconds, 2) - 1)
        # A machine's speed drifts. Plain steps track that for all sizes, so that those timed in
        # a slow spell do not look costly after it.
        for each in curve.values() if tokens == len(entries) else [timing]:
            each.seconds *= change
        timing.expires = self._steps + _TRUST

    def curve(self, entries: list[BatchEntry]) -> "CostCurve":
        timings = self._curves.get(_shape(entries), {})
        return CostCurve({n: t.seconds for n, t in timings.items() if t.expires >= self._steps})


class CostCurve:
    """Step times by batch size, with optimistic estimates for sizes that have not been timed."""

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
            return self.known[below] + _SETTLED_SHARE * slope * (tokens - below)
        if above is None:
            reach = min(tokens, _ASSUMED_REACH * below)
            return (
                self.known[below] * (1 + _ASSUMED_SLOPE * (reach - below) / below) * tokens / reach
            )
        share = (tokens - below) / (above - below)
        return self.known[below] * (1 - share) + self.known[above] * share


def _shape(entries: list[BatchEntry]) -> tuple[int, int]:
    """Steps compare when they have as many streams and about as much context."""
    return len(entries), (sum(entry.position for entry in entries) // 512).bit_length()
