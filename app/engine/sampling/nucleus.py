"""Temperature, top-k, top-p and min-p in one vectorised pass over any number of rows.

This is the chain that model cards recommend. Run stage by stage it reads each row three times and
makes about 40 numpy calls for it. Here a row is read once, and the calls are shared by all rows.
The tokens are those that the stages would give for the same random numbers.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.core.sampling import SamplerName, Sampling
from app.engine.runner import Logits
from app.engine.sampling.candidates import BLOCK, Ids

# The token of a row whose best logit is not a number.
INVALID = -1
_ORDER = ["temperature", "top_k", "top_p", "min_p"]


class Nucleus(NamedTuple):
    """The parameters of the fused chain. Rows with equal ones are sampled together."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, sampling: Sampling, active: list[SamplerName]) -> "Nucleus | None":
        """None for any other chain. Top-p is needed, since it fixes the order of the draw."""
        fits = active == [name for name in _ORDER if name in active] and not sampling.mirostat
        if fits and "top_p" in active and "top_k" in active and sampling.top_k <= BLOCK:
            temperature = sampling.temperature if "temperature" in active else 1.0
            min_p = sampling.min_p if "min_p" in active else 0.0
            return cls(temperature, sampling.top_k, sampling.top_p, min_p)
        return None

    def sample(self, rows: Logits, uniforms: list[float]) -> list[int]:
        """A token for each row, at the quantile that its uniform random number gives."""
        logits, ids = _sorted_top_k(rows, self.top_k)
        is_valid = np.isfinite(logits[:, 0])
        if not is_valid.all():
            logits[~is_valid] = 0
            ids[~is_valid] = INVALID
        logits *= 1 / max(self.temperature, 1e-6)
        logits -= logits[:, :1].copy()
        weights = np.exp(logits)
        totals = weights.cumsum(axis=1)
        # A token stays if those before it hold less than top-p between them.
        weights[:, 1:] *= totals[:, :-1] < self.top_p * totals[:, -1:]
        if self.min_p:
            weights *= logits >= math.log(self.min_p)
        ends = weights.cumsum(axis=1, dtype=np.float64)
        points = np.minimum(uniforms, 1 - 1e-9) * ends[:, -1]
        chosen = (ends > points[:, None]).argmax(axis=1)
        return list(ids[np.arange(len(ids)), chosen].tolist())


def _sorted_top_k(rows: Logits, k: int) -> tuple[Logits, Ids]:
    """The k highest logits of each row and their ids, highest first. NaN counts as highest.

    A row is folded into columns. Its k highest logits lie in the k columns with the highest peaks.
    """
    count, size = rows.shape
    index = np.arange(count)[:, None]
    k = min(k, size)
    width, offsets = _folding(size, k)
    whole = size - size % width
    peaks = rows[:, :whole].reshape(count, -1, width).max(axis=1)
    rest = peaks[:, : size - whole]
    np.maximum(rest, rows[:, whole:], out=rest)
    ids = (peaks.argpartition(-k, axis=1)[:, None, -k:] + offsets).reshape(count, -1)
    logits = rows.take(ids + index * size, mode="clip")
    # The last fold is only partly inside the row.
    logits[:, -k:][ids[:, -k:] >= size] = -np.inf
    best = logits.argpartition(-k, axis=1)[:, -k:]
    best = best[index, logits[index, best].argsort(axis=1)[:, ::-1]]
    return logits[index, best], ids[index, best]


@lru_cache(maxsize=64)
def _folding(size: int, k: int) -> tuple[int, NDArray[np.intp]]:
    """The number of columns, which makes the two selections equally long, and each fold's start."""
    width = min(size, max(k, math.isqrt(size * k) // 16 * 16))
    return width, np.arange(0, size, width)[:, None]
