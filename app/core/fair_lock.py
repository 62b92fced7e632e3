"""A lock at which tenants take turns."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

# The tenants for whom a task waits. They may change while it does.
Tenants = Callable[[], Iterable[str]]


class FairLock:
    """First come, first served for each tenant. The one served longest ago goes next."""

    def __init__(self) -> None:
        self.is_held = False
        self._waiting: dict[asyncio.Future[None], Tenants] = {}
        self._turns = itertools.count()
        self._last_turn: dict[str, int] = {}

    @asynccontextmanager
    async def hold(self, tenants: Tenants) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = tenants
        if not self.is_held:
            self._hand_over()
        try:
            await turn
            yield
        finally:
            # A task that is cancelled just after it was given the lock must pass it on too.
            if self._waiting.pop(turn, None) is None:
                self._hand_over()

    def _hand_over(self) -> None:
        claims = [
            (turn, tenant)
            for turn, tenants in self._waiting.items()
            if not turn.cancelled()
            for tenant in [*tenants()] or [""]
        ]
        self.is_held = bool(claims)
        if not claims:
            self._last_turn.clear()
            return
        turn, tenant = min(claims, key=lambda claim: self._last_turn.get(claim[1], -1))
        self._last_turn[tenant] = next(self._turns)
        del self._waiting[turn]
        turn.set_result(None)
