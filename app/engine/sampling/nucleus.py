"""Temperature, top-k, top-p and min-p in one vectorised pass over any number of rows.

This is the chain that model cards recommend. Run stage by stage it reads each row three times and
makes about 40 numpy calls for it. Here a batch reads each row once, and its rows share the calls.
The tokens are those that the stages would give for the same random numbers.
"""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from app.engine.runner import Logits
from app.engine.sampling.candidates import BLOCK, Ids

# The token of a row whose best logit is not a number.
INVALID = -1
_COLUMNS = 8 * BLOCK
_LOWEST = np.finfo(np.float32).min


class Nucleus(NamedTuple):
    """The parameters of the fused chain. Rows with equal ones are sampled together."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    def sample(self, rows: Logits, uniforms: list[float]) -> list[int]:
        """A token for each row, at the quantile that its uniform random number gives."""
        if len(rows) == 1:
            return [self._sample_row(rows, uniforms[0])]
        logits, ids = _sorted_top_k(rows, self.top_k)
        # An invalid row has only padding.
        np.putmask(logits[:, 0], ids[:, 0] == INVALID, 0)
        return self.draw(logits, ids, uniforms)

    def draw(self, logits: Logits, ids: Ids, uniforms: list[float]) -> list[int]:
        """The same from each row's top k, highest first and ties by id. It edits `logits`."""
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

    def _sample_row(self, rows: Logits, uniform: float) -> int:
        """The same for a lone row, where numpy's cost for each call would outweigh the work."""
        row = rows[0]
        ranked = _ranked_peaks(_peaks(rows))[0]
        best = float(ranked[-1])
        if not math.isfinite(best):
            return INVALID
        ids = (row >= max(ranked[-min(self.top_k, len(ranked))], _LOWEST)).nonzero()[0]
        ids = ids[(-row[ids]).argsort(kind="stable")[: self.top_k]]
        scale = 1 / max(self.temperature, 1e-6)
        weights = [math.exp((logit - best) * scale) for logit in row[ids].tolist()]
        ends = list(accumulate(weights))
        count = bisect_left(ends, self.top_p * ends[-1]) + 1
        while weights[count - 1] < self.min_p:
            count -= 1
        return int(ids[bisect_right(ends, min(uniform, 1 - 1e-9) * ends[count - 1])])


# The chain that takes the highest logit.
BEST = Nucleus(1.0, 1, 1.0, 0.0)


def _peaks(rows: Logits) -> Logits:
    """Fold each row into columns, and give the highest logit of each."""
    count, size = rows.shape
    width = min(size, _COLUMNS)
    whole = size - size % width
    peaks: Logits = np.maximum.reduce(rows[:, :whole].reshape(count, -1, width), axis=1)
    rest = peaks[:, : size - whole]
    np.maximum(rest, rows[:, whole:], out=rest)
    return peaks


def _ranked_peaks(peaks: Logits) -> Logits:
    """At least k logits of a row reach its k-th entry from the end, and few others do.

    NaN is sorted last. Folding once more first keeps the sort short.
    """
    if peaks.shape[1] == _COLUMNS:
        peaks = np.maximum.reduce(peaks.reshape(len(peaks), -1, BLOCK), axis=1)
    return np.sort(peaks, axis=1)


def _sorted_top_k(rows: Logits, k: int) -> tuple[Logits, Ids]:
    """The k highest logits of each row and their ids, highest first, padded with minus infinity.

    After the pass for the peaks, only the few columns that hold such logits are read again.
    """
    count, size = rows.shape
    peaks = _peaks(rows)
    ranked, width = _ranked_peaks(peaks), peaks.shape[1]
    # Tokens that a grammar has ruled out must not tie for the last place.
    floor = np.maximum(ranked[:, -min(k, width)], _LOWEST)
    # No logit of an invalid row reaches a floor of NaN.
    floor[~np.isfinite(ranked[:, -1])] = np.nan

    row, column = np.divmod((peaks >= floor[:, None]).ravel().nonzero()[0], width)
    places = (row * size + column)[:, None] + np.arange(0, size, width)
    values = rows.take(places, mode="clip")
    # The last fold is only partly inside the row.
    values[column >= (size % width or width), -1] = -np.inf
    found = (values >= floor[row, None]).ravel().nonzero()[0]
    values = values.take(found)
    row, ids = np.divmod(places.take(found), size)

    order = np.lexsort((ids, -values, row))
    # `row` is sorted already, so `order` permutes only within each row.
    rank = np.arange(len(row)) - row.searchsorted(row)
    np.minimum(rank, k, out=rank)
    logits = np.full((count, k + 1), -np.inf, np.float32)
    tokens = np.full((count, k + 1), INVALID)
    logits[row, rank], tokens[row, rank] = values[order], ids[order]
    return logits[:, :k], tokens[:, :k]
