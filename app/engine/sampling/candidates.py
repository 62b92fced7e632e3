"""The tokens that can still be chosen at one position, and the final choice among them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.core.errors import WorkerError
from app.engine.runner import Logits

Ids = NDArray[np.integer]

# Long rows are scanned in blocks of this many logits.
BLOCK = 256


class InvalidLogitsError(WorkerError):
    """A row's best logit is NaN or infinite."""

    def __init__(self) -> None:
        super().__init__(
            "The model computed logits that are not numbers. Its file may be damaged, or it may "
            "need a wider KV cache type."
        )


class Candidates(NamedTuple):
    """Logits with their token ids. Each stage of a sampler narrows or reweights these."""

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
        raise InvalidLogitsError
    return token


def draw(candidates: Candidates, uniform: float) -> int:
    """The token at this quantile. Summing by blocks avoids a slow running sum over all."""
    weights = candidates.weights()
    sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    block, within = _locate(sums, uniform)
    index, _ = _locate(weights[block * BLOCK : (block + 1) * BLOCK], within)
    return candidates.token(block * BLOCK + index)


def _locate(weights: Logits, quantile: float) -> tuple[int, float]:
    """The entry that holds a quantile, never one of no weight, and the quantile within it."""
    ends = np.cumsum(weights, dtype=np.float64)
    point = min(quantile, 1 - 1e-9) * ends[-1]
    index = min(int(np.searchsorted(ends, point, side="right")), len(ends) - 1)
    start = ends[index - 1] if index else 0.0
    return index, float((point - start) / (ends[index] - start))
