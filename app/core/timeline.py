"""Divides a request's wall time among its phases."""

from time import perf_counter
from typing import Literal, get_args

# `prepare` is the work on the request itself: its upload, template, tokens and images.
Phase = Literal["prepare", "load", "queue", "prefill", "decode"]


class Timeline:
    """A stopwatch that always runs for exactly one phase, so the phases add up to the whole.

    Instants are from `perf_counter`, which reads the same in every process on a machine.
    """

    __slots__ = ("_seconds", "_since", "phase")

    def __init__(self) -> None:
        self.phase: Phase = "prepare"
        self._since = perf_counter()
        self._seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)

    def enter(self, phase: Phase, at: float | None = None) -> None:
        """Starts a phase now, or at an earlier instant that a worker has reported."""
        at = perf_counter() if at is None else max(at, self._since)
        self._seconds[self.phase] += at - self._since
        self.phase, self._since = phase, at

    def reassign(self, seconds: float, source: Phase, target: Phase) -> None:
        """Moves time that turns out to have been spent on something else."""
        seconds = min(seconds, self._seconds[source])
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def seconds(self) -> dict[Phase, float]:
        """Each phase's time so far."""
        running = perf_counter() - self._since
        return {**self._seconds, self.phase: self._seconds[self.phase] + running}
