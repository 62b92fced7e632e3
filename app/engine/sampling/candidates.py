"""The tokens still in the running, and the samplers that narrow them with numpy.

llama.cpp's own top-k, top-p and min-p first copy the whole vocabulary into structs, which takes
longer than a GPU's step. These give the same sets from the logits where they lie.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.core.errors import WorkerError
from app.engine.runner import Logits

Ids = NDArray[np.integer]

_BLOCK = 256


class Candidates(NamedTuple):
    logits: Logits
    # None while they are the whole vocabulary, in order.
    ids: Ids | None = None

    def keep(self, indexes: Ids) -> "Candidates":
        return Candidates(self.logits[indexes], indexes if self.ids is None else self.ids[indexes])

    def token(self, index: int) -> int:
        return index if self.ids is None else int(self.ids[index])

    def weights(self) -> Logits:
        """Probabilities, up to a common factor."""
        weights: Logits = self.logits - self.logits.max()
        return np.exp(weights, out=weights)


def best_token(row: Logits) -> int:
    """`argmax` prefers a NaN to any number, so this also checks the whole row."""
    token = int(row.argmax())
    if not math.isfinite(row[token]):
        raise WorkerError(
            "The model computed logits that are not numbers. Its file may be damaged, or it may "
            "need a wider KV cache type."
        )
    return token


def temperature(candidates: Candidates, value: float) -> Candidates:
    logits = candidates.logits
    # Below this the result is greedy anyway, and float32 would overflow.
    logits *= 1 / max(value, 1e-6)
    return candidates


def top_k(candidates: Candidates, k: int) -> Candidates:
    logits = candidates.logits
    if k >= len(logits):
        return candidates
    blocks = len(logits) // _BLOCK
    if k <= blocks:
        # At least k logits reach the k-th highest block maximum, and few others do.
        peaks = np.maximum.reduceat(logits[: blocks * _BLOCK], np.arange(blocks) * _BLOCK)
        candidates = candidates.keep(np.flatnonzero(logits >= np.partition(peaks, -k)[-k]))
    return candidates.keep(np.argpartition(candidates.logits, -k)[-k:])


def top_p(candidates: Candidates, p: float) -> Candidates:
    weights = candidates.weights()
    total = float(weights.sum())
    # Tokens under this weight hold less than 1 - p between them, so they need no sorting.
    likely = np.flatnonzero(weights >= min(1.0, (1 - p) * total / len(weights)))
    likely = likely[np.argsort(-weights[likely])]
    count = int(np.searchsorted(np.cumsum(weights[likely]), p * total)) + 1
    return candidates.keep(likely[:count])


def min_p(candidates: Candidates, p: float) -> Candidates:
    logits = candidates.logits
    return candidates.keep(np.flatnonzero(logits >= logits.max() + math.log(p)))


def tail_free(candidates: Candidates, z: float) -> Candidates:
    """Cut where the sorted probabilities have done the share `z` of their bending."""
    possible = np.count_nonzero(candidates.logits > -np.inf)
    ranked = candidates.keep(np.argsort(-candidates.logits)[:possible])
    bends = np.abs(np.diff(ranked.weights(), n=2))
    if not bends.sum() > 0:
        return candidates
    count = int(np.searchsorted(np.cumsum(bends), z * bends.sum(), side="right"))
    return ranked.keep(np.arange(max(1, count))) if count < len(bends) else ranked


def draw(candidates: Candidates, uniform: float) -> int:
    """The token at this quantile. Summing by blocks avoids a slow running sum over all."""
    weights = candidates.weights()
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, within = _locate(sums, uniform)
    index, _ = _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], within)
    return candidates.token(block * _BLOCK + index)


def _locate(weights: Logits, quantile: float) -> tuple[int, float]:
    """The entry that holds a quantile, never one of no weight, and the quantile within it."""
    ends = np.cumsum(weights, dtype=np.float64)
    point = min(quantile, 1 - 1e-9) * ends[-1]
    index = min(int(np.searchsorted(ends, point, side="right")), len(ends) - 1)
    start = ends[index - 1] if index else 0.0
    return index, float((point - start) / (ends[index] - start))
