"""Shares the device's time by measured costs: whose pass is next, who is in it, and its length."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from app.engine.runner import BatchEntry
from app.engine.sequence import Sequence

# A tenant that has had its share still joins a decode that it slows by no more than this.
_CHEAP_RIDE = 1.5
# Decodes for which a timing is believed, since contexts grow and machines drift.
_TRUST = 256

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


class TimeShares:
    """Start-time fair queueing over passes. The tenant that has had the least time leads the next.

    Turns alone are not fair: one pass may hold a token of one tenant, or 512 of another. Tenants
    that are level share their passes, so equal streams are batched just as one tenant's would be.
    """

    def __init__(self) -> None:
        # The time that the last lead had had. Nobody is behind it, so a rest earns no credit.
        self._now = 0.0
        self._used: dict[str, float] = {}
        self._level: set[str] = set()
        self._last_decode = 0.0
        # By the power of two of a decode's streams: its seconds, and when those expire.
        self._timings: dict[int, tuple[float, int]] = {}
        self._decodes = 0

    def begin_pass(self, tenants: Iterable[str]) -> str:
        """The tenant that leads the next pass. Among equals, the first does."""
        used = {tenant: max(self._used.get(tenant, 0.0), self._now) for tenant in tenants}
        lead = min(used, key=used.__getitem__)
        self._now = used[lead]
        self._level = {each for each in used if used[each] <= self._now + self._last_decode}
        # A debt outlasts its tenant's requests, or short requests would never pay.
        self._used = {each: debt for each, debt in self._used.items() if debt > self._now} | used
        return lead

    def level(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those whose tenants are within one decode of the lead."""
        return [each for each in sequences if each.tenant in self._level]

    def decoding(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that the next decode takes. A GPU decodes many for about the price of one."""
        level = self.level(sequences)
        if len(level) == len(sequences):
            return sequences
        alone, together = self._seconds(len(level)), self._seconds(len(sequences))
        return sequences if together <= _CHEAP_RIDE * alone < math.inf else level

    def end_pass(self, work: Counter[str], seconds: float, *, is_prefill: bool) -> None:
        """Charge each tenant about what its part would have taken alone. Rides are free.

        `work` counts a prefill's tokens, or a decode's streams.
        """
        paying = {tenant: count for tenant, count in work.items() if tenant in self._level}
        whole = work.total() if is_prefill else max(paying.values())
        for tenant, count in paying.items():
            self._used[tenant] += seconds * count / whole
        if not is_prefill:
            self._decodes += 1
            self._last_decode = seconds
            self._timings[_size(work.total())] = seconds, self._decodes + _TRUST

    def _seconds(self, streams: int) -> float:
        seconds, expires = self._timings.get(_size(streams), (math.inf, 0))
        return seconds if expires >= self._decodes else math.inf


def _size(streams: int) -> int:
    return (streams - 1).bit_length()


class AdapterRotation:
    """An adapter applies to the whole context, so sequences that need different ones alternate."""

    def __init__(self, slice_seconds: float, clock: Callable[[], float]) -> None:
        self._slice_seconds = slice_seconds
        self._clock = clock
        self.current: str | None = None
        self._started: dict[str | None, float] = {None: clock()}

    def eligible(self, running: list[Sequence]) -> list[Sequence]:
        wanted = {sequence.adapter for sequence in running}
        others = wanted - {self.current}
        if not others:
            return running
        now = self._clock()
        if self.current not in wanted or now - self._started[self.current] >= self._slice_seconds:
            self.current = min(others, key=lambda name: self._started.get(name, float("-inf")))
            self._started[self.current] = now
        return [sequence for sequence in running if sequence.adapter == self.current]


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
