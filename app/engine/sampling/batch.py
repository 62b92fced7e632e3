"""Samples the rows of a whole step at once, from shortlists or on threads where that pays."""

import math
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from app.engine.runner import Logits, Shortlister, Shortlists
from app.engine.sampling.candidates import Ids, InvalidLogitsError
from app.engine.sampling.nucleus import INVALID, Nucleus
from app.engine.sampling.sampler import Sampler

# A thread takes about 0.1 ms to wake, which is the time that reading this many logits takes.
_LOGITS_PER_THREAD = 400_000
# More threads than this only wait for memory, or for the GIL.
_MOST_THREADS = 4
# For fewer rows, a device's kernels and copies take about as long to start as the host to finish.
_FEWEST_SHORTLISTED = 8

# A row's index, its sampler, and the length of its reply so far.
Draw = tuple[int, Sampler, int]


class BatchSampler:
    """Each sampler has its own random numbers, so a token does not depend on who shares a step."""

    def __init__(self, threads: int = 1, shortlister: Shortlister | None = None) -> None:
        self._shortlister = shortlister
        self._threads = min(threads, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(_MOST_THREADS - 1, "sampling")

    def expect(self, samplers: Iterable[Sampler]) -> None:
        """These will sample from the pass that is about to be launched."""
        if self._shortlister:
            takers = sum([each.takes_shortlist for each in samplers])
            self._shortlister.is_wanted = takers >= _FEWEST_SHORTLISTED

    def sample(self, logits: Logits, draws: list[Draw]) -> dict[int, int | Exception]:
        """The token for each row, or the error that sampling that row raised."""
        shortlists = self._shortlister and self._shortlister.collect(len(logits))
        if not shortlists:
            return self._sample_rows(logits, draws)
        tokens = _sample_shortlists(logits, draws, shortlists)
        return tokens | self._sample_rows(logits, [each for each in draws if each[0] not in tokens])

    def _sample_rows(self, logits: Logits, draws: list[Draw]) -> dict[int, int | Exception]:
        parts = min(self._threads, len(draws), len(draws) * logits.shape[1] // _LOGITS_PER_THREAD)
        if parts < 2:
            return _sample(logits, draws)
        size = -(-len(draws) // parts)
        first, *rest = (draws[start : start + size] for start in range(0, len(draws), size))
        # numpy releases the GIL while it reads a row.
        futures = [self._pool.submit(_sample, logits, part) for part in rest]
        tokens = _sample(logits, first)
        for future in futures:
            tokens |= future.result()
        return tokens


def _sample(logits: Logits, draws: list[Draw]) -> dict[int, int | Exception]:
    tokens: dict[int, int | Exception] = {}
    # Only neighbouring rows share a call, since gathering others would copy them.
    runs: list[tuple[Nucleus, int, list[float]]] = []
    for row, sampler, generated in draws:
        try:
            nucleus = sampler.chain.nucleus
            if nucleus is None:
                tokens[row] = sampler.sample(logits[row], generated)
                continue
            sampler.restrict(logits[row], generated)
            sampler.chain.penalize(logits[row])
        except Exception as error:
            tokens[row] = error
            continue
        if not runs or runs[-1][0] != nucleus or runs[-1][1] + len(runs[-1][2]) != row:
            runs.append((nucleus, row, []))
        runs[-1][2].append(sampler.chain.uniform())
    for nucleus, start, uniforms in runs:
        sampled = nucleus.sample(logits[start : start + len(uniforms)], uniforms)
        for row, token in enumerate(sampled, start):
            tokens[row] = InvalidLogitsError() if token == INVALID else token
    return tokens


def _sample_shortlists(
    logits: Logits, draws: list[Draw], shortlists: Shortlists
) -> dict[int, int | Exception]:
    """The tokens that whole rows would give, for the draws that can use a shortlist.

    Edits only lower logits, so no token outside a shortlist ends above the lowest that was on it.
    If k on it stay higher than that, they are the row's top k.
    """
    count, size = logits.shape
    places = shortlists.ids + np.arange(0, count * size, size)[:, None]
    floors = logits.take(places, mode="clip").min(axis=1).tolist()
    sums = shortlists.sums.tolist()
    groups: defaultdict[Nucleus, dict[int, float]] = defaultdict(dict)
    for row, sampler, generated in draws:
        chain = sampler.chain
        if chain.top and sampler.takes_shortlist and sums[row] < math.inf:
            sampler.restrict(whole := logits[row], generated)
            chain.penalize(whole)
            groups[chain.top][row] = chain.uniform()

    ranked = _ranked(places, logits.take(places, mode="clip"))
    tokens: dict[int, int | Exception] = {}
    for nucleus, uniforms in groups.items():
        top = ranked.take(list(uniforms), axis=0)[:, : nucleus.top_k]
        values = logits.take(top)
        is_sure = [
            last > floors[row] for row, last in zip(uniforms, values[:, -1].tolist(), strict=True)
        ]
        if not all(is_sure):
            for row in [row for row, each in zip(uniforms, is_sure, strict=True) if not each]:
                (token,) = nucleus.sample(logits[row : row + 1], [uniforms.pop(row)])
                tokens[row] = InvalidLogitsError() if token == INVALID else token
            top, values = top[is_sure], values[is_sure]
        drawn = nucleus.draw(values, top, list(uniforms.values()))
        tokens.update((row, place % size) for row, place in zip(uniforms, drawn, strict=True))
    return tokens


def _ranked(places: Ids, values: Logits) -> Ids:
    """Each row's places by falling value, and ties by place.

    A float's bits sort as it does once a negative one's are flipped. Sorting them with the place
    as one integer is faster than a stable `argsort`.
    """
    bits = (0 - values).view(np.int32)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    keys: Ids = bits.astype(np.int64) << 32 | places
    keys.sort()
    return keys & 0xFFFFFFFF
