"""The recent speed of prefill or decode, as a moving average."""

import math

_HALF_LIFE_SECONDS = 2.0
# The rate is kept for one usual scrape interval, so that Prometheus sees even a short burst.
_STALE_SECONDS = 15.0


class Throughput:
    """Tokens per second of step time, weighted towards the latest steps; zero when idle."""

    def __init__(self) -> None:
        self.total_tokens = 0
        self.total_seconds = 0.0
        self._tokens = 0.0
        self._seconds = 0.0
        self._updated = -math.inf

    def add(self, tokens: int, seconds: float, now: float) -> None:
        if not (tokens or seconds):
            return
        self.total_tokens += tokens
        self.total_seconds += seconds
        kept = 0.5 ** ((now - self._updated) / _HALF_LIFE_SECONDS)
        self._tokens = self._tokens * kept + tokens
        self._seconds = self._seconds * kept + seconds
        self._updated = now

    def rate(self, now: float, *, is_busy: bool = False) -> float:
        """A pass is reported only at its end, so the last rate stands for as long as one runs."""
        if not self._seconds or (now - self._updated > _STALE_SECONDS and not is_busy):
            return 0.0
        return self._tokens / self._seconds
