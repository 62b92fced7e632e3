"""The worker's CPU time and memory while profiled jobs run."""

import time
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from app.core.events import Failed, Finished, JobEvent, Paused, Resources


@dataclass(slots=True)
class _Watch:
    cpu_before: float
    memory_before: int
    memory_peak: int


class ResourceMeter:
    """Measures the whole process for each job that asked to be profiled."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._watches: dict[int, _Watch] = {}

    def watch(self, job_id: int) -> None:
        memory = self._process.memory_info().rss
        self._watches[job_id] = _Watch(time.process_time(), memory, memory)

    def sample(self, events: list[JobEvent]) -> None:
        """Call after each step: notes the peak, and adds the figures to jobs that finished."""
        if not self._watches:
            return
        memory = self._process.memory_info().rss
        for each in self._watches.values():
            each.memory_peak = max(each.memory_peak, memory)
        for index, event in enumerate(events):
            is_last = isinstance(event, Finished | Failed | Paused)
            watch = self._watches.pop(event.job, None) if is_last else None
            if watch and isinstance(event, Finished):
                resources = Resources(
                    cpu_seconds=time.process_time() - watch.cpu_before,
                    memory_before=watch.memory_before,
                    memory_after=memory,
                    memory_peak=watch.memory_peak,
                )
                events[index] = replace(event, resources=resources)
