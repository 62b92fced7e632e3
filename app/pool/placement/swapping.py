"""Decides how long a load waits before it evicts models that are still in use.

Evicting at once makes two clients of two models swap them for every request. So a model in use
gets a *turn*, in which it takes new requests, and it *lingers* after each in case another follows.
Both are in proportion to the measured cost of the swap.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from app.pool.placement.eviction import Resident

# Both are multiples of the time to swap the models and swap them back. With full turns on both
# sides, loads take a tenth of the time.
_TURN = 5.0
_LINGER = 0.25
# However slow the loads are, clients must not time out while they wait for a turn to end.
_LONGEST_TURN_SECONDS = 60.0
# A client can send its next request this long before the server sees its last one end.
_HANDOVER_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class WaitingLoad:
    """A model that requests are waiting for, and that needs others to be evicted."""

    # When its oldest request arrived.
    requested: float
    # When it became the next to load, which is when its victims' turn began.
    turn_began: float
    # What its last load took, if it has had one.
    load_seconds: float | None


def swap_time(load: WaitingLoad, victims: Sequence[Resident], scale: float) -> float:
    """The time until which the victims are left alone. It may be in the past.

    `scale` is `pool.swap_linger`.
    """
    in_use = [victim for victim in victims if _has_another_client(victim, load)]
    if not in_use:
        return load.turn_began
    reloading = sum(victim.load_seconds for victim in in_use)
    cost = reloading + (load.load_seconds or reloading)
    turn_ends = load.turn_began + scale * min(_TURN * cost, _LONGEST_TURN_SECONDS)
    if any(victim.busy for victim in in_use):
        return turn_ends
    return min(max(victim.last_served for victim in in_use) + scale * _LINGER * cost, turn_ends)


def people_leave(load: WaitingLoad, victims: Sequence[Resident], now: float) -> float:
    """The time until which background work leaves the victims to people. It may be in the past.

    They keep a model for a whole turn after their last reply. `pool.swap_linger` does not shorten
    that, or a job would swap the models between any two of their messages.
    """
    reloading = sum(victim.load_seconds for victim in victims)
    turn = min(_TURN * (reloading + (load.load_seconds or reloading)), _LONGEST_TURN_SECONDS)
    return min(max(victim.last_with_people for victim in victims), now) + turn


def _has_another_client(victim: Resident, load: WaitingLoad) -> bool:
    """Whether it has served anyone since the load was requested.

    If not, its client may be the very one that is waiting, and lingering would only delay it.
    """
    if victim.draining:
        return False
    overlapped = victim.last_served > load.requested + _HANDOVER_SECONDS
    return victim.busy or overlapped or victim.last_admitted > load.requested
