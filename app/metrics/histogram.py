"""A histogram that caches its exposition text between observations.

Buckets are most of a scrape's lines, and routers scrape every 50 ms. For ten models,
prometheus_client's histograms take 21 ms of the event loop's time in every scrape, and these 1 ms.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate


class Histogram:
    """One model's series of a histogram. `header` must be printed once for all models."""

    def __init__(self, name: str, help_text: str, bounds: Sequence[float], model: str) -> None:
        self.header = f"# HELP {name} {help_text}\n# TYPE {name} histogram\n"
        escaped = model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        label = f'model="{escaped}"'
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self._series = [
            *(f'{name}_bucket{{le="{edge}",{label}}}' for edge in edges),
            f"{name}_count{{{label}}}",
            f"{name}_sum{{{label}}}",
        ]
        self._bounds = bounds
        self._counts = [0] * len(edges)
        self._sum = 0.0
        self._text: str | None = None

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._text = None

    def text(self) -> str:
        if self._text is None:
            cumulative = list(accumulate(self._counts))
            lines = zip(self._series, [*cumulative, cumulative[-1], self._sum], strict=True)
            self._text = "".join([f"{series} {value}\n" for series, value in lines])
        return self._text
