"""The metrics of the batches that this server runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from prometheus_client.core import Metric

from app.metrics.families import family

BatchState = Literal["queued", "running", "paused"]


class OpenBatch(NamedTuple):
    """A batch that has not ended, and how many of its lines have no result."""

    state: BatchState
    lines: int


class BatchMetrics:
    """Counts batches and their lines as they end, and reads the open ones at each scrape."""

    def __init__(self) -> None:
        self.ended = Counter(completed=0, cancelled=0, expired=0, failed=0)
        self.lines = Counter(completed=0, failed=0)
        self.retries = 0
        self.read_open: Callable[[], Iterable[OpenBatch]] = tuple

    def collect(self) -> Iterator[Metric]:
        batches = list(self.read_open())
        states = {state: sum(b.state == state for b in batches) for state in get_args(BatchState)}
        for name, help_text, label, counts in (
            ("batches_open", "Batches that have not ended.", "state", states),
            ("batches_ended_total", "Batches that ended.", "status", self.ended),
            ("batch_lines_total", "Lines in an output or error file.", "outcome", self.lines),
        ):
            yield family(name, help_text, [label], (([value], n) for value, n in counts.items()))
        left = sum(batch.lines for batch in batches)
        yield family("batch_lines_left", "Lines with no result yet.", [], [([], left)])
        yield family("batch_retries_total", "Lines put back to wait.", [], [([], self.retries)])
