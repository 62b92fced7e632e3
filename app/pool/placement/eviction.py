"""The pool's decisions, as pure functions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# Bytes by device name.
Memory = Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Resident:
    id: str
    memory: Memory
    last_used: float
    pinned: bool = False
    busy: bool = False
    # It takes no new requests, so it is sure to become idle.
    draining: bool = False


def total(memories: Iterable[Memory]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for memory in memories:
        summed.update(memory)
    return summed


def shortfall(need: Memory, room: Memory) -> Counter[str]:
    return Counter(need) - Counter(room)


def choose_victims(
    residents: Sequence[Resident], missing: Memory, max_models: int | None
) -> list[Resident] | None:
    """Who must leave to free `missing` and one place. None if pinned models hold every place.

    Idle models go before busy ones, and the least recently used first. Among busy ones, those
    already draining are preferred, so that the choice settles and the wait ends.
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

    # Start from everyone and spare, most wanted first, each one whose leaving adds nothing.
    victims = candidates
    best = unmet(victims)
    for candidate in reversed(candidates):
        others = [victim for victim in victims if victim is not candidate]
        if unmet(others) == best:
            victims = others
    return victims


def share_cores(cores: int, wanted: Mapping[str, int]) -> dict[str, int | None]:
    """A thread cap for each busy model, or None where it can have all that it wants."""
    caps: dict[str, int | None] = {}
    for position, model in enumerate(sorted(wanted, key=wanted.__getitem__)):
        share = max(cores // (len(wanted) - position), 1)
        caps[model] = share if share < wanted[model] and len(wanted) > 1 else None
        cores -= min(share, wanted[model])
    return caps
