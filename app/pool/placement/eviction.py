"""Chooses the models to evict when another model needs their memory or their place.

`Loader._decide` works out what is missing and calls `choose_victims`. `swapping.py` decides when
they go. The other reasons for an eviction are described at `PoolEntry.evict`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from app.core.devices import Memory, shortfall, total


@dataclass(frozen=True, slots=True)
class Resident:
    """A loaded model, as the eviction policy sees it."""

    id: str
    memory: Memory
    last_used: float
    pinned: bool = False
    # For a load that people wait for, background work counts neither here nor in the times below.
    busy: bool = False
    # It takes no new requests, so it is sure to become idle.
    draining: bool = False
    # What its load took, which is what bringing it back would cost.
    load_seconds: float = 0.0
    # When a request last got hold of it, and when one last ended. Preloads do not count.
    last_admitted: float = -math.inf
    last_served: float = -math.inf
    # When it last served a person. Infinity if it is serving one, or one waits for it.
    last_with_people: float = -math.inf


def choose_victims(
    residents: Sequence[Resident], missing: Memory, max_models: int | None
) -> list[Resident] | None:
    """The models to evict to free the `missing` memory and one place under `max_models`.

    - A pinned model is never evicted. The result is None if pinned models take every place.
    - Idle models go before busy ones, and the least recently used go first.
    - Among busy models, those already draining go first, so that the choice settles.
    - A model stays if evicting it would not help, as when it holds no memory on the device that
      is short.
    """
    candidates = sorted(
        (resident for resident in residents if not resident.pinned),
        key=lambda resident: (resident.busy, not resident.draining, resident.last_used),
    )
    places = len(residents) + 1 - max_models if max_models else 0
    if places > len(candidates):
        return None

    def unmet(leaving: Sequence[Resident]) -> tuple[int, Counter[str]]:
        freed = total(resident.memory for resident in leaving)
        return max(places - len(leaving), 0), shortfall(missing, freed)

    # Start with every candidate, then spare each that is not needed, the most valuable first.
    victims = candidates
    best = unmet(victims)
    for candidate in reversed(candidates):
        others = [victim for victim in victims if victim is not candidate]
        if unmet(others) == best:
            victims = others
    return victims
