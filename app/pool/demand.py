"""Who holds a model, who waits for it, and when their time is up.

A model that nobody holds stays for its idle timeout. Holders that keep others waiting get a
*grace* to finish their replies, which are then paused.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from app.core.errors import CorralError
from app.core.fairness import current_tenant
from app.core.jobs import PERSON_PAUSE_SECONDS
from app.pool.failures import own_copy
from app.pool.files import FileStamps
from app.pool.workers.client import WorkerClient

# However slow the swap is, a reply gets no longer than this to finish and so save it.
_LONGEST_GRACE_SECONDS = 15.0
# A reply that could not resume gets this long, since a pause would be its end.
_LAST_CHANCE_SECONDS = 60.0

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
    """A *holder* keeps the model loaded, and a *waiter* becomes a holder once it is ready.

    `on_due` is called once the idle timeout or the grace may have passed.
    """

    def __init__(self, on_due: Callable[[], None]) -> None:
        self.holders: set[Claim] = set()
        self.waiters: dict[Claim, Waiter] = {}
        # Who waits for another model that needs this one's room.
        self.rival: Kind | None = None
        self.by_people, self.by_background = Use(), Use()
        self.last_used = 0.0
        # A request's wish, which replaces the configured timeout until the model is unloaded.
        self.keep_alive: float | None = None
        self._last_wanted = 0.0
        self._grace_began: float | None = None
        self._on_due = on_due
        self._timer: asyncio.TimerHandle | None = None

    def configure(self, queue_depth: int, idle_timeout: float | None, *, pinned: bool) -> None:
        self.queue_depth, self._idle_timeout, self._pinned = queue_depth, idle_timeout, pinned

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

    @property
    def idle_timeout(self) -> float:
        """How long the model may stay idle. It is infinite if only a lack of room evicts it."""
        timeout = self._idle_timeout if self.keep_alive is None else self.keep_alive
        return math.inf if timeout is None or self._pinned else timeout

    @property
    def seconds_until_idle(self) -> float:
        """How much of that is left, if no more requests come."""
        return self.idle_timeout - (0 if self.holders else time.monotonic() - self.last_used)

    def waiting(self, kind: Kind) -> int:
        return sum(each.kind == kind for each in self.waiters)

    def waiting_tenants(self) -> set[str]:
        return {waiter.tenant for waiter in self.waiters.values()}

    def is_full_for(self, claim: Claim) -> bool:
        """Background work has a queue of its own, so that it cannot shut people out."""
        depth = self.queue_depth
        if claim in self.holders or len(self.holders) + len(self.waiters) < depth:
            return False
        return sum(each.kind == claim.kind for each in (*self.holders, *self.waiters)) >= depth

    def note_loaded(self) -> None:
        self.last_used = time.monotonic()
        self._last_wanted = self.last_used if self.people_wait else -math.inf

    def note_unloaded(self) -> None:
        self.holders.clear()
        self.rival = self.keep_alive = self._grace_began = None
        self._wake_after(math.inf)

    def add_waiter(self, claim: Claim, since: float, context: int) -> asyncio.Future[None]:
        answer = asyncio.get_running_loop().create_future()
        self.waiters[claim] = Waiter(answer, since, current_tenant.get(), context)
        return answer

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
                self.holders.add(claim)
                self._use_of(claim).admitted = time.monotonic()

    def refuse_waiters(self, refusal: CorralError, *, only_operators: bool = False) -> None:
        for claim in [c for c in self.waiters if c.kind == "operator" or not only_operators]:
            if not (answer := self.waiters.pop(claim).answer).done():
                answer.set_exception(own_copy(refusal))

    def has_idled_out(self) -> bool:
        """If it has not, the timer is set for the moment when it would."""
        self._wake_after(left := self.seconds_until_idle)
        return left <= 0

    def pause_if_due(self, worker: WorkerClient, files: FileStamps, load_seconds: float) -> None:
        """Pausing replies costs a swap, so they first get about as long as one takes.

        Background work gets no grace if it keeps a person waiting.
        """
        if not (self.holders and (self.rival or self.waiters)):
            self._grace_began = None
            worker.set_pausing(False)
            return
        now = time.monotonic()
        self._grace_began = self._grace_began or now
        usual = min(2 * load_seconds, _LONGEST_GRACE_SECONDS)
        left = self._grace_began + (usual if files.can_resume() else _LAST_CHANCE_SECONDS) - now
        self._wake_after(left)
        at_once = (self.people_wait or self.rival == "person") and not self.people_hold
        worker.set_pausing(left <= 0 or at_once, at_once=at_once)

    def _wake_after(self, seconds: float) -> None:
        """One timer serves both, since a model with holders is not idle."""
        if self._timer:
            self._timer.cancel()
        if 0 < seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._on_due)

    def _use_of(self, claim: Claim) -> Use:
        return {"person": self.by_people, "background": self.by_background}.get(claim.kind, Use())
