"""Decides when the replies that keep a draining model from making way are paused."""

import asyncio
import time
from collections.abc import Callable

# However slow the swap is, a reply gets no longer than this to finish and so save it.
_LONGEST_SECONDS = 15.0
# A reply that could not resume gets this long, since a pause would be its end.
_LAST_CHANCE_SECONDS = 60.0


class Grace:
    """The time that running replies have to finish, from the moment when someone waits for them.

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
