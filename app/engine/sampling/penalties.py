"""The repetition, frequency and presence penalties."""

from array import array
from collections import Counter, deque

import numpy as np

from app.core.sampling import Sampling
from app.engine.sampling.candidates import Candidates, Ids


class _Tally:
    """Counts tokens in arrays, so that reading them takes no Python work for each token."""

    def __init__(self, tokens: list[int]) -> None:
        counts = Counter(tokens)
        self._ids, self._counts = array("q", counts.keys()), array("q", counts.values())
        self._indexes = {token: index for index, token in enumerate(counts)}

    def add(self, token: int, count: int) -> None:
        index = self._indexes.setdefault(token, len(self._ids))
        if index == len(self._ids):
            self._ids.append(token)
            self._counts.append(0)
        self._counts[index] += count

    def find(self, candidates: Candidates, spared: int) -> tuple[Ids, Ids]:
        """Where the counted tokens are among the candidates, and their counts."""
        ids, counts = np.array(self._ids), np.array(self._counts)
        counted = (counts > 0) & (ids != spared)
        ids, counts = ids[counted], counts[counted]
        if candidates.ids is None:
            return ids, counts
        _, at, which = np.intersect1d(candidates.ids, ids, assume_unique=True, return_indices=True)
        return at, counts[which]


class Penalties:
    """A stage that lowers the logits of tokens that have occurred before.

    llama.cpp's own is not used: it has one window for all three, and cannot spare the newline.
    """

    def __init__(self, sampling: Sampling, prompt: list[int], newline: int | None) -> None:
        self._sampling = sampling
        self._spared = -1 if sampling.penalize_nl or newline is None else newline
        self._last_n = sampling.repeat_last_n if sampling.repeat_penalty != 1 else 0
        # A window that holds everything never forgets, so it need not keep the order.
        self._window = deque(prompt, maxlen=max(0, self._last_n))
        self._recent = _Tally(prompt if self._last_n < 0 else list(self._window))
        self._replied = _Tally([])
        additive = min(sampling.frequency_penalty, sampling.presence_penalty)
        self.only_lowers = additive >= 0 and sampling.repeat_penalty >= 1

    def accept(self, token: int) -> None:
        self._replied.add(token, 1)
        if self._last_n:
            if len(self._window) == self._last_n:
                self._recent.add(self._window[0], -1)
            self._window.append(token)
            self._recent.add(token, 1)

    def __call__(self, candidates: Candidates) -> Candidates:
        sampling, logits = self._sampling, candidates.logits
        if self._last_n:
            at, _ = self._recent.find(candidates, self._spared)
            factor = sampling.repeat_penalty
            logits[at] = np.where(logits[at] > 0, logits[at] / factor, logits[at] * factor)
        if sampling.frequency_penalty or sampling.presence_penalty:
            at, counts = self._replied.find(candidates, self._spared)
            logits[at] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        return candidates
