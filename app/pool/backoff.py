"""Decides when a model that keeps failing may be tried again."""

import math

_CRASH_LOOP = 5
_STABLE_SECONDS = 60.0
_COOLDOWN_SECONDS = 60.0


class Backoff:
    """Counts a model's consecutive failures, and delays each retry by more than the last.

    The first retry is immediate. Then come 1, 2 and 4 seconds, and a minute from there on.
    """

    def __init__(self) -> None:
        self.failures = 0
        self._retry_at = -math.inf

    @property
    def looping(self) -> bool:
        return self.failures >= _CRASH_LOOP

    def record(self, now: float, uptime: float = 0.0) -> None:
        """Note a failed load, or the death of a worker that had served for `uptime` seconds."""
        self.failures = 1 if uptime >= _STABLE_SECONDS else self.failures + 1
        if self.looping:
            self._retry_at = now + _COOLDOWN_SECONDS
        else:
            self._retry_at = now + 2 ** (self.failures - 1) // 2

    def remaining(self, now: float) -> float:
        return max(self._retry_at - now, 0.0)
