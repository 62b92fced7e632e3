"""Samples the rows of a whole step at once, on several threads where that pays."""

from concurrent.futures import ThreadPoolExecutor

from app.engine.runner import Logits
from app.engine.sampling.candidates import InvalidLogitsError
from app.engine.sampling.nucleus import INVALID, Nucleus
from app.engine.sampling.sampler import Sampler

# A thread takes about 0.1 ms to wake, which is the time that reading this many logits takes.
_LOGITS_PER_THREAD = 400_000
# More threads than this only wait for memory, or for the GIL.
_MOST_THREADS = 4

# A row's index, its sampler, and the length of its reply so far.
Draw = tuple[int, Sampler, int]


class BatchSampler:
    """Each sampler has its own random numbers, so a token does not depend on who shares a step."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = min(threads, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(_MOST_THREADS - 1, "sampling")

    def sample(self, logits: Logits, draws: list[Draw]) -> dict[int, int | Exception]:
        """The token for each row, or the error that sampling that row raised."""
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
