"""The main loop of `corral bench`, with its progress bar and the results that it saves."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from app.bench import report
from app.bench.chart import chart
from app.bench.http import BenchError
from app.bench.results import Results
from app.bench.runs import Run, ServerGroup

notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


@dataclass(frozen=True)
class Benchmark:
    """The options of one `corral bench` command: what to measure, and where the results go."""

    workloads: Sequence[str]
    repetitions: int
    seed: int
    scale: int
    time_limit: float | None
    output: Path | None
    merge: bool
    as_json: bool

    def run(self, servers: ServerGroup, results: Results) -> None:
        """Fill `results` and publish them, even if a failure or Ctrl-C cuts the benchmark short."""
        # Earlier results are read first, so that a mismatch does not waste a whole benchmark.
        earlier = self.merge and self.output and results.read_earlier(self.output / "results.json")
        runs = [
            Run(workload, server, repetition, self.seed, self.scale)
            for repetition in range(self.repetitions)
            for workload in self.workloads
            for server in servers.order(workload, repetition)
        ]
        try:
            with suppress(KeyboardInterrupt, TimeoutError):
                uvloop.run(self._measure(runs, servers, results))
        finally:
            done = len(results.measurements)
            if earlier:
                results.keep_from(earlier)
            if results.measurements:
                self._publish(results)
        if done < len(runs):
            notes.print(f"Stopped early, after {done} of {len(runs)} runs.")
        if all(measurement.errors for measurement in results.measurements):
            raise BenchError("No run was completed without errors.")

    async def _measure(self, runs: list[Run], servers: ServerGroup, results: Results) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label
        # The bar is drawn only between runs, so that it takes no CPU time from them.
        with Progress(*columns, console=notes, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=len(runs))
            async with aclosing(servers), asyncio.timeout(self.time_limit):
                for done, run in enumerate(runs):
                    doing = f"{run.workload} on {run.server}, repetition {run.repetition + 1}"
                    bar.update(task, completed=done, description=doing, refresh=True)
                    if not notes.is_terminal:
                        notes.print(f"{done + 1}/{len(runs)} {doing}")
                    results.measurements.append(run.measurement(await servers.measure(run)))

    def _publish(self, results: Results) -> None:
        document = {**msgspec.structs.asdict(results), "scores": report.scores(results)}
        encoded = msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"
        if self.output:
            files = {
                "results.json": encoded,
                "tables.md": report.markdown(results),
                "chart.svg": chart(results),
            }
            for name, text in files.items():
                (self.output / name).write_text(text, encoding="utf-8")
            notes.print(f"Wrote {', '.join(files)} to {self.output}.")
        if self.as_json:
            print(encoded, end="")
        else:
            console = Console() if Console().is_terminal else Console(width=220)
            console.print(*report.tables(results))
        for warning in report.warnings(results):
            notes.print(f"warning: {warning}")
