"""The repetition, frequency and presence penalties."""

from collections import Counter, deque

import numpy as np

from app.core.sampling import Sampling
from app.engine.candidates import Candidates, Ids


class Penalties:
    """llama.cpp's sampler has one window for all three, and cannot spare the newline."""

    def __init__(self, sampling: Sampling, prompt: list[int], newline: int | None) -> None:
        self._sampling = sampling
        self._spared = None if sampling.penalize_nl else newline
        window = sampling.repeat_last_n if sampling.repeat_penalty != 1 else 0
        self._window = deque(prompt, maxlen=None if window < 0 else window)
        self._recent = Counter(self._window)
        self._replied: Counter[int] = Counter()

    def accept(self, token: int) -> None:
        self._replied[token] += 1
        window = self._window
        if window.maxlen == 0:
            return
        if len(window) == window.maxlen:
            self._recent[window[0]] -= 1
            if not self._recent[window[0]]:
                del self._recent[window[0]]
        window.append(token)
        self._recent[token] += 1

    def __call__(self, candidates: Candidates) -> Candidates:
        sampling, logits = self._sampling, candidates.logits
        if self._recent:
            at, _ = self._find(candidates, self._recent)
            factor = sampling.repeat_penalty
            logits[at] = np.where(logits[at] > 0, logits[at] / factor, logits[at] * factor)
        if self._replied and (sampling.frequency_penalty or sampling.presence_penalty):
            at, counts = self._find(candidates, self._replied)
            logits[at] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        return candidates

    def _find(self, candidates: Candidates, counts: Counter[int]) -> tuple[Ids, Ids]:
        """Where the counted tokens are among the candidates, and their counts."""
        ids = np.fromiter(counts.keys(), np.int64, len(counts))
        values = np.fromiter(counts.values(), np.int64, len(counts))
        if self._spared in counts:
            ids, values = ids[ids != self._spared], values[ids != self._spared]
        if candidates.ids is None:
            return ids, values
        _, at, which = np.intersect1d(candidates.ids, ids, assume_unique=True, return_indices=True)
        return at, values[which]
