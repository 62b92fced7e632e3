"""Measurements as they are stored, and the ratios between servers."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import msgspec
from msgspec import Struct

from app.bench.figures import FIGURES, Figures
from app.core.errors import ConfigError


class Measurement(Struct, kw_only=True):
    """The figures, token counts and errors of one run."""

    workload: str
    server: str
    repetition: int
    seed: int
    figures: Figures
    prompt_tokens: int = 0
    generated_tokens: int = 0
    # The figures of a measurement with errors are never used.
    errors: list[str] = []


class Spread(Struct, frozen=True):
    """The median and range of a figure over its repetitions."""

    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        return cls(median(values), min(values), max(values), len(values)) if values else None


class Results(Struct, kw_only=True):
    """All of a benchmark's measurements, in the form that results.json stores."""

    # Two sets of results can be merged only if this is equal.
    setup: dict[str, str]
    # The first server is compared with each of the others.
    servers: list[str]
    # Whether the workloads' targets apply. They are set for one pair of servers and one scale.
    judged: bool = False
    measurements: list[Measurement] = []

    def workloads(self) -> list[str]:
        return list(dict.fromkeys(measurement.workload for measurement in self.measurements))

    def of(self, workload: str, server: str) -> list[Measurement]:
        return [m for m in self.measurements if (m.workload, m.server) == (workload, server)]

    def clean(self, workload: str, server: str) -> list[Measurement]:
        return [measurement for measurement in self.of(workload, server) if not measurement.errors]

    def spread(self, workload: str, server: str, figure: str) -> Spread | None:
        return Spread.of(list(self._values(workload, server, figure).values()))

    def ratio(self, workload: str, rival: str, figure: str) -> Spread | None:
        """Return how many times better the first server did, pairing equal repetitions."""
        above = self._values(workload, self.servers[0], figure)
        below = self._values(workload, rival, figure)
        if not FIGURES[figure].more_is_better:
            above, below = below, above
        return Spread.of([above[turn] / below[turn] for turn in above if below.get(turn)])

    def keep_from(self, earlier: "Results") -> None:
        """Add the earlier workloads that were not measured again, keeping their order."""
        workloads = dict.fromkeys([*earlier.workloads(), *self.workloads()])
        self.measurements = [
            measurement
            for name in workloads
            for measurement in (self if name in self.workloads() else earlier).measurements
            if measurement.workload == name
        ]

    def read_earlier(self, path: Path) -> "Results":
        """Read stored results, and refuse them if their set-up differs from this one."""
        try:
            earlier = msgspec.json.decode(path.read_bytes(), type=Results)
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigError(f"Cannot merge with {path}: {error}") from None
        now, then = ({**run.setup, "servers": str(run.servers)} for run in (self, earlier))
        for key in now | then:
            if now.get(key) != then.get(key):
                raise ConfigError(
                    f"Cannot merge with {path}: its {key} was {then.get(key)}, and is now "
                    f"{now.get(key)}. Choose another --output."
                )
        return earlier

    def _values(self, workload: str, server: str, figure: str) -> dict[int, float]:
        usable = (m for m in self.clean(workload, server) if figure in m.figures)
        return {measurement.repetition: measurement.figures[figure] for measurement in usable}
