"""When the engine overlaps its own work with the device's, and when it sends what it has."""

# Launching first delays a delta by the launch's own time. That pays only if the device then
# computes by itself, which shows as time spent waiting in `collect`.
_LEAST_WAIT_SECONDS = 0.0002
# The front and the client each spend tens of microseconds on a delta, whatever its size. So when
# steps are short, deltas are held, and for longer with more streams. 20 a second still read well.
_HOLD_SECONDS_PER_STREAM = 0.0015
_SHORTEST_HOLD, _LONGEST_HOLD = 0.010, 0.050


class Pacing:
    """Both choices follow measured times, so a CPU and a GPU need no different settings."""

    def __init__(self) -> None:
        self._flushed = 0.0

    def should_overlap(self, waited: float) -> bool:
        return waited > _LEAST_WAIT_SECONDS

    def should_hold(self, now: float, step_seconds: float, streams: int) -> bool:
        """Whether another step like this one would end before the held deltas are due."""
        hold = min(max(_SHORTEST_HOLD, _HOLD_SECONDS_PER_STREAM * streams), _LONGEST_HOLD)
        return now + step_seconds < self._flushed + hold

    def flushed(self, now: float) -> None:
        self._flushed = now
