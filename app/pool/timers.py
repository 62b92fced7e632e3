"""Decides when a loaded model's time is up: its replies' grace, or its idle timeout."""

import asyncio
import math
import time
from collections.abc import Callable

# However slow the swap is, a reply gets no longer than this to finish and so save it.
_LONGEST_SECONDS = 15.0
# A reply that could not resume gets this long, since a pause would be its end.
_LAST_CHANCE_SECONDS = 60.0


class Grace:
    """The time that a draining model's replies have to finish, once someone waits for them.

    Pausing them costs a swap, so they first get about as long as one takes. `on_due` is called once
    that time may have passed.
    """

    def __init__(self, on_due: Callable[[], None]) -> None:
        self._on_due = on_due
        self._began: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def has_ended(self, load_seconds: float, *, can_resume: bool) -> bool:
        """Call it for as long as someone waits. The first call begins the grace."""
        now = time.monotonic()
        began = now if self._began is None else self._began
        self.reset()
        self._began = began
        seconds = min(2 * load_seconds, _LONGEST_SECONDS) if can_resume else _LAST_CHANCE_SECONDS
        if (remaining := began + seconds - now) > 0:
            self._timer = asyncio.get_running_loop().call_later(remaining, self._on_due)
        return remaining <= 0

    def reset(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._began = self._timer = None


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
