"""Remembers which tokens were prefilled ahead, until a prompt comes that has them."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from app.engine.prompt_digest import Hashes, PromptDigest

# Each is one turn of a conversation, or a part of one that a request interrupted.
_MOST_RUNS = 64


@dataclass(slots=True, eq=False)
class _Run:
    """Tokens that were prefilled in one go, as the hashes of the prefixes that end at them."""

    start: int
    hashes: Hashes
    # It reaches the end of the predicted prompt.
    is_last: bool


class AheadLog:
    """It goes by hashes and not by slots, so that a trip to the disk does not lose the count."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=_MOST_RUNS)

    def add(self, prompt: PromptDigest, start: int, end: int) -> None:
        if end > start:
            hashes = prompt.prefixes[start + 1 : end + 1].copy()
            self._runs.append(_Run(start, hashes, end == prompt.length))

    def claim(self, prompt: PromptDigest, cached: int) -> tuple[int, bool]:
        """How many of the `cached` tokens were prefilled ahead, and whether a whole prediction was.

        Each token is claimed once. One that the cache has lost since is forgotten.
        """
        used, is_whole = 0, False
        for run in list(self._runs):
            own = prompt.prefixes[run.start + 1 :][: len(run.hashes)]
            if not len(own) or own[0] != run.hashes[0]:
                continue
            common = int(np.count_nonzero(own == run.hashes[: len(own)]))
            used += max(0, min(common, cached - run.start))
            run.start, run.hashes = run.start + common, run.hashes[common:]
            if not len(run.hashes):
                self._runs.remove(run)
                is_whole |= run.is_last and cached >= run.start
        return used, is_whole
