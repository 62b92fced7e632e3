"""One run of `corral bench`: the progress bar, and what is printed and saved."""

from contextlib import suppress
from pathlib import Path

import msgspec
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from app.bench import report
from app.bench.chart import chart
from app.bench.http import BenchError
from app.bench.race import Heat, Lineup, Race
from app.bench.results import Results


class Session:
    def __init__(self, results: Results, output: Path | None, *, merge: bool) -> None:
        self._results = results
        self._output = output
        # Read first, so that a mismatch does not cost a whole run.
        self._earlier = results.read_earlier(output / "results.json") if output and merge else None
        self._notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

    def run(self, race: Race, lineup: Lineup, *, as_json: bool) -> None:
        total = len(list(race.heats(lineup)))
        try:
            with suppress(KeyboardInterrupt):
                self._race(race, lineup, total)
        finally:
            done = len(self._results.measurements)
            if self._earlier:
                self._results.keep_from(self._earlier)
            if self._results.measurements:
                self._publish(as_json)
        if done < total:
            self._notes.print(f"Stopped early, after {done} of {total} runs.")
        if not any(not measurement.errors for measurement in self._results.measurements):
            raise BenchError("No run was completed without errors.")

    def _race(self, race: Race, lineup: Lineup, total: int) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label
        # Drawn only between runs, to take no CPU from them.
        with Progress(*columns, console=self._notes, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=total)

            def starting(heat: Heat) -> None:
                done = len(self._results.measurements)
                doing = f"{heat.workload} on {heat.server}, repetition {heat.repetition + 1}"
                bar.update(task, completed=done, description=doing, refresh=True)
                if not self._notes.is_terminal:
                    self._notes.print(f"{done + 1}/{total} {doing}")

            uvloop.run(race.run(lineup, self._results, starting))

    def _publish(self, as_json: bool) -> None:
        results = self._results
        document = {**msgspec.structs.asdict(results), "scores": report.scores(results)}
        encoded = msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"
        if self._output:
            files = {
                "results.json": encoded,
                "tables.md": report.markdown(results),
                "chart.svg": chart(results),
            }
            for name, text in files.items():
                (self._output / name).write_text(text, encoding="utf-8")
            self._notes.print(f"Wrote {', '.join(files)} to {self._output}.")
        if as_json:
            print(encoded, end="")
        else:
            console = Console() if Console().is_terminal else Console(width=220)
            console.print(*report.tables(results))
        for warning in report.warnings(results):
            self._notes.print(f"warning: {warning}")
