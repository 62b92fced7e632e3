"""Who holds a model and who waits for it, and when people and background work last used it."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from app.core.errors import CorralError
from app.core.jobs import PERSON_PAUSE_SECONDS
from app.pool.failures import own_copy

Kind = Literal["person", "background", "operator"]


@dataclass(frozen=True, slots=True, eq=False)
class Claim:
    """One party's wish for a model. An operator's, or a preload's, does not count as a request."""

    kind: Kind


class Waiter(NamedTuple):
    answer: asyncio.Future[None]
    since: float
    tenant: str
    # For a reply that has been paused: the context that it began with.
    context: int


@dataclass(slots=True)
class Use:
    """When a request last got hold of the model, and when one last let go."""

    admitted: float = -math.inf
    served: float = -math.inf


class Demand:
    """A *holder* keeps the model loaded, and a *waiter* becomes a holder once it is ready."""

    def __init__(self) -> None:
        self.holders: set[Claim] = set()
        self.waiters: dict[Claim, Waiter] = {}
        self.by_people, self.by_background = Use(), Use()
        self.last_used = 0.0
        self._last_wanted = 0.0

    @property
    def people_hold(self) -> bool:
        return any(each.kind != "background" for each in self.holders)

    @property
    def people_wait(self) -> bool:
        return any(each.kind != "background" for each in self.waiters)

    @property
    def waiting_since(self) -> float | None:
        """When the oldest waiter of the highest rank came. None if an operator is among them."""
        if self.waiting("operator"):
            return None
        ranked = [(claim.kind == "background", each.since) for claim, each in self.waiters.items()]
        return min(ranked)[1] if ranked else None

    @property
    def paused_context(self) -> int:
        """The longest context that a paused reply counts on, or 0 if none is paused."""
        return max((waiter.context for waiter in self.waiters.values()), default=0)

    @property
    def last_wanted(self) -> float:
        """Like `last_used`, but background work's use counts as older than a person's."""
        served = time.monotonic() if self.holders else self.by_background.served
        return max(self._last_wanted, served - PERSON_PAUSE_SECONDS)

    def waiting(self, kind: Kind) -> int:
        return sum(each.kind == kind for each in self.waiters)

    def waiting_tenants(self) -> set[str]:
        return {waiter.tenant for waiter in self.waiters.values()}

    def has_reached(self, depth: int, claim: Claim) -> bool:
        """Background work has a queue of its own, so that it cannot shut people out."""
        if claim in self.holders or len(self.holders) + len(self.waiters) < depth:
            return False
        return sum(each.kind == claim.kind for each in (*self.holders, *self.waiters)) >= depth

    def note_loaded(self) -> None:
        self.last_used = time.monotonic()
        self._last_wanted = self.last_used if self.people_wait else -math.inf

    def admit(self, claim: Claim) -> None:
        if claim not in self.holders:
            self._use_of(claim).admitted = time.monotonic()
        self.holders.add(claim)

    def let_go(self, claim: Claim) -> None:
        if claim in self.holders:
            self.holders.remove(claim)
            self.last_used = self._use_of(claim).served = time.monotonic()
            if claim.kind != "background":
                self._last_wanted = self.last_used

    def admit_waiters(self) -> None:
        waiters, self.waiters = self.waiters, {}
        for claim, waiter in waiters.items():
            # A cancelled waiter stays listed until its task's next turn.
            if not waiter.answer.done():
                waiter.answer.set_result(None)
                self.admit(claim)

    def refuse_waiters(self, refusal: CorralError, *, only_operators: bool = False) -> None:
        for claim in [c for c in self.waiters if c.kind == "operator" or not only_operators]:
            if not (answer := self.waiters.pop(claim).answer).done():
                answer.set_exception(own_copy(refusal))

    def _use_of(self, claim: Claim) -> Use:
        return {"person": self.by_people, "background": self.by_background}.get(claim.kind, Use())
