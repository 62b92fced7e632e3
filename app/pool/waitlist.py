"""Those who wait for a model's worker."""

import asyncio

from app.core.errors import CorralError, ModelLoadError, UnavailableError
from app.pool.lease import Lease


class Waitlist:
    def __init__(self) -> None:
        self._grants: dict[object, asyncio.Future[None]] = {}

    def __len__(self) -> int:
        return len(self._grants)

    @property
    def requests(self) -> int:
        """Preloads and an operator's loads wait too, but are not requests."""
        return sum(isinstance(waiter, Lease) for waiter in self._grants)

    def join(self, waiter: object) -> asyncio.Future[None]:
        granted = self._grants[waiter] = asyncio.get_running_loop().create_future()
        return granted

    def leave(self, waiter: object) -> None:
        self._grants.pop(waiter, None)

    def grant(self) -> list[object]:
        """Wakes everyone who still waits, and returns them."""
        waiting = self._take()
        for granted in waiting.values():
            granted.set_result(None)
        return list(waiting)

    def refuse(self, error: CorralError) -> None:
        for granted in self._take().values():
            granted.set_exception(fresh(error))

    def _take(self) -> dict[object, asyncio.Future[None]]:
        # A cancelled waiter stays listed until its task's next turn.
        grants, self._grants = self._grants, {}
        return {waiter: granted for waiter, granted in grants.items() if not granted.done()}


def fresh(error: CorralError, retry_after: float | None = None) -> CorralError:
    """A copy for each request, since an exception that is raised again keeps every traceback."""
    if isinstance(error, UnavailableError):
        return UnavailableError(error.message, retry_after=retry_after or error.retry_after)
    return ModelLoadError(error.message)
