"""The stages that draw random numbers of their own.

llama.cpp's versions hide their state, so a paused reply could not take it to the next worker.
"""

import math

import numpy as np

from app.core.sampling import Sampling
from app.engine.runner import Logits
from app.engine.sampling.candidates import Candidates, Ids, draw

# How many tokens Mirostat 1 uses to estimate the distribution's shape, as in its paper.
_MIROSTAT_SAMPLE = 100


class Xtc:
    """Sometimes drops every token above a threshold, except the least likely of them."""

    def __init__(self, sampling: Sampling, seed: int) -> None:
        self._probability, self._threshold = sampling.xtc_probability, sampling.xtc_threshold
        self._random = np.random.default_rng(seed)

    def __call__(self, candidates: Candidates) -> Candidates:
        if self._random.random() >= self._probability:
            return candidates
        weights = candidates.weights()
        kept = weights > 0
        above = np.flatnonzero(kept & (weights >= self._threshold * weights.sum()))
        if len(above) < 2:
            return candidates
        kept[above] = False
        kept[above[weights[above].argmin()]] = True
        return candidates.keep(np.flatnonzero(kept))


class Mirostat:
    """Chooses the token, with a cut that it steers so that the mean surprise is `mirostat_tau`."""

    def __init__(self, sampling: Sampling, vocabulary_size: int, seed: int) -> None:
        self._version = sampling.mirostat
        self._tau, self._eta = sampling.mirostat_tau, sampling.mirostat_eta
        self._vocabulary_size = vocabulary_size
        self._random = np.random.default_rng(seed)
        # The most surprise, in bits, that a token may have.
        self._mu = 2 * self._tau

    def __call__(self, candidates: Candidates) -> Candidates:
        weights = candidates.weights()
        kept = self._likeliest(weights) if self._version == 1 else self._unsurprising(weights)
        chosen = draw(Candidates(candidates.logits[kept], kept), self._random.random())
        surprise = math.log2(float(weights[kept].sum()) / float(weights[chosen]))
        self._mu -= self._eta * (surprise - self._tau)
        return candidates.keep(np.array([chosen]))

    def _unsurprising(self, weights: Logits) -> Ids:
        # The best token's weight is 1, and it always stays.
        least = 2 ** min(math.log2(weights.sum()) - self._mu, 0)
        return np.flatnonzero(weights >= least)

    def _likeliest(self, weights: Logits) -> Ids:
        """As many tokens as would give the wanted surprise, if their odds followed Zipf's law."""
        ranked = np.argsort(-weights)[: np.count_nonzero(weights)]
        if len(ranked) < 2:
            return ranked
        drops = -np.diff(np.log(weights[ranked[:_MIROSTAT_SAMPLE]], dtype=np.float64))
        steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
        exponent = steps @ drops / (steps @ steps)
        with np.errstate(all="ignore"):
            scale = (exponent - 1) / (1 - self._vocabulary_size ** (1 - exponent))
            count = (scale * np.exp2(self._mu)) ** (1 / exponent)
        return ranked[: max(int(count), 1)] if count < len(ranked) else ranked
