"""The size of prefill chunks, learnt from the time that earlier chunks took."""

import math

from app.engine.runner import BatchEntry

# llama.cpp's CPU attention works on tiles of this many tokens. It pads a longer batch to whole
# tiles, and gives a shorter one to a kernel that takes over twice as long for each token.
TILE = 64
_SMALLEST_CHUNK = 8
# Prefill slows as the context grows, so it is timed separately for each span of this depth.
_DEPTH_SPAN = 256
# However slow decoding is, prompts get at least this multiple of its time.
_MIN_PREFILL_RATIO = 2.0
# A chunk is made long enough that the fixed cost of its pass is at most this share of its time.
_FIXED_SHARE = 0.2
# Tokens are charged at least this share of a pass, or noise could make them look free.
_LEAST_TOKEN_SHARE = 0.1


class _PrefillTimes:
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


class ChunkSizer:
    """Sizes prompt chunks so that running streams wait no longer than a budget.

    A pass takes `fixed_seconds` however few its tokens, as when it copies experts to a GPU. A
    smaller chunk cannot shorten that pause, and only pays it more often.
    """

    def __init__(self, budget_seconds: float, fixed_seconds: float = 0.0) -> None:
        self._budget = budget_seconds
        self._fixed = fixed_seconds
        self._decode_seconds = 0.0
        self._tiled = _PrefillTimes()
        self._untiled = _PrefillTimes()

    def chunk_tokens(self, depth: int, longest: float = math.inf) -> int:
        """A chunk aims at no more than `longest` seconds, as far as that stays efficient."""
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
            aim = min(budget, max(min(budget / 3, longest), fixed / _FIXED_SHARE))
            return max(1, int((aim - fixed) / tiled / TILE)) * TILE
        tokens = budget / 2 / (2 * tiled if untiled == math.inf else untiled)
        return max(1, int(tokens / _SMALLEST_CHUNK)) * _SMALLEST_CHUNK

    def record_prefill(self, entries: list[BatchEntry], seconds: float) -> None:
        tokens = sum(len(entry.tokens) for entry in entries)
        if tokens < _SMALLEST_CHUNK or seconds <= 0:
            return
        depth = entries[0].position + len(entries[0].tokens) // 2
        if tokens < TILE:
            self._untiled.record(depth, seconds / tokens)
            return
        # No pass is shorter than its fixed cost, so an estimate from a slow spell corrects itself.
        self._fixed = min(self._fixed, seconds)
        self._tiled.record(depth, max(seconds - self._fixed, _LEAST_TOKEN_SHARE * seconds) / tokens)

    def record_decode(self, seconds: float) -> None:
        self._decode_seconds = seconds
