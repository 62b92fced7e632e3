"""Decides when a model that nobody holds has been idle for too long."""

import asyncio
import math
import time
from collections.abc import Callable


class IdleTimer:
    """Calls `on_due` once the timeout may have passed. `has_expired` then says whether it has."""

    def __init__(self, on_due: Callable[[], None]) -> None:
        self._on_due = on_due
        self._configured: float | None = None
        self._pinned = False
        # A request's wish, which replaces the configured timeout until the model is unloaded.
        self._keep_alive: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def timeout(self) -> float:
        """How long the model may stay idle. It is infinite if only a lack of room evicts it."""
        timeout = self._configured if self._keep_alive is None else self._keep_alive
        return math.inf if timeout is None or self._pinned else timeout

    def configure(self, timeout: float | None, *, pinned: bool) -> None:
        self._configured, self._pinned = timeout, pinned
        self._cancel()

    def keep_alive(self, seconds: float | None) -> None:
        """Replace the configured timeout, or with None go back to it."""
        self._keep_alive = seconds
        self._cancel()

    def has_expired(self, last_used: float) -> bool:
        """If it has not, the timer is set for the moment when it would."""
        remaining = last_used + self.timeout - time.monotonic()
        if 0 < remaining < math.inf and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(remaining, self._ring)
        return remaining <= 0

    def _ring(self) -> None:
        self._timer = None
        self._on_due()

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
