"""Groups the engine's passes into timely reports to the front."""

from time import perf_counter

from app.core.events import Step
from app.engine.scheduling.scheduler import ScheduledBatch

# Launching first delays a delta by the launch's own time. That pays only if the device then
# computes by itself, which shows as time spent waiting in `collect`.
_LEAST_WAIT_SECONDS = 0.0002
# The front and the client each spend tens of microseconds on a delta, whatever its size. So when
# steps are short, deltas are held, and for longer with more streams. 20 a second still read well.
_HOLD_SECONDS_PER_STREAM = 0.0015
_SHORTEST_HOLD, _LONGEST_HOLD = 0.010, 0.050


class Pacing:
    """When the engine overlaps its own work with the device's, and when it sends what it has.

    Both choices follow measured times, so a CPU and a GPU need no different settings.
    """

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


class StepMeter:
    """Adds up the passes between two reports to the front.

    All of a busy worker's time is charged to some report, the loop's own work included.
    The passes of one report are of one kind: one prefill, or decodes whose deltas were held.
    """

    def __init__(self) -> None:
        self.model_seconds = 0.0
        self.new_tokens = 0
        self._since = 0.0
        self._preemptions = 0
        self._step: Step | None = None

    @property
    def is_empty(self) -> bool:
        return self._step is None

    def resume(self) -> None:
        """The engine has been idle until now. Passes that a cancel left unreported are dropped."""
        self._step = None
        self._since, self.model_seconds, self.new_tokens = perf_counter(), 0.0, 0

    def add_pass(self, batch: ScheduledBatch, waited: float) -> None:
        self.model_seconds += waited
        if self._step is None:
            self._step = Step(passes=0)
        self._step.prefill_tokens += batch.tokens if batch.is_prefill else 0
        self._step.sequences = len(batch.entries)
        self._step.passes += 1
        self._step.background = batch.is_background
        self._step.is_ahead = batch.sequences[0].ahead_of is not None

    def report(self, preemptions: int) -> Step | None:
        step = self._step
        if step is None:
            return None
        seconds = perf_counter() - self._since
        if step.prefill_tokens:
            step.prefill_seconds = seconds
        else:
            step.decode_tokens, step.decode_seconds = self.new_tokens, seconds
        step.overhead_seconds = seconds - self.model_seconds
        step.preemptions, self._preemptions = preemptions - self._preemptions, preemptions
        self.resume()
        return step
