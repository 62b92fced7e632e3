"""Acceptance rates for drafters whose guesses fall into a few classes."""

from collections.abc import Iterable, Iterator

_LEARNING_RATE = 0.02
# The shared rate weighs as much as this many of a sequence's own guesses.
_PRIOR_WEIGHT = 6


class AcceptanceRates:
    """How often one sequence's guesses of each class are right.

    `shared` holds the same rates over all sequences. It is the prior, and is updated in place.
    """

    def __init__(self, shared: list[float]) -> None:
        self._shared = shared
        self.tries = [0] * len(shared)
        self.hits = [0] * len(shared)

    def record(self, kind: int, hit: bool) -> None:
        self.tries[kind] += 1
        self.hits[kind] += hit
        self._shared[kind] += _LEARNING_RATE * (hit - self._shared[kind])

    def cumulative(self, kinds: Iterable[int]) -> Iterator[float]:
        """For each guess in a row, the chance that it and all before it are right.

        A guess matters only if the earlier ones were right, so they count as evidence for it.
        """
        supposed = [0] * len(self._shared)
        chance = 1.0
        for kind in kinds:
            hits = self.hits[kind] + supposed[kind] + _PRIOR_WEIGHT * self._shared[kind]
            chance *= hits / (self.tries[kind] + supposed[kind] + _PRIOR_WEIGHT)
            supposed[kind] += 1
            yield chance
