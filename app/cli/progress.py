"""Shows the progress of downloads, as bars in a terminal and as lines anywhere else."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from app.config.settings import HubSettings
from app.core.loading import ModelFiles
from app.hub.messages import Converting, DownloadProgress, Progress, Reporter
from app.hub.store import Hub

OnProgress = Callable[[int, int], None]


class ProgressHub(Hub):
    """A `Hub` that shows its downloads and conversions, and notes whether any fetch succeeded."""

    def __init__(self, settings: HubSettings, say: Callable[[str], None], *, bars: bool) -> None:
        super().__init__(settings)
        self.found_any = False
        self._say = say
        self._display = ProgressBars() if bars else partial(progress_lines, say)

    def fetch(self, source: str, *, report: Reporter | None = None, **options: Any) -> ModelFiles:
        with self._display(source) as show:

            def show_and_report(event: Progress) -> None:
                match event:
                    case DownloadProgress(done, total):
                        show(done, total)
                    case Converting():
                        self._say(f"Converting {source} to GGUF")
                if report:
                    report(event)

            files = super().fetch(source, report=show_and_report, **options)
        self.found_any = True
        return files


@contextmanager
def progress_lines(say: Callable[[str], None], source: str) -> Iterator[OnProgress]:
    said = -1

    def show(done: int, total: int) -> None:
        nonlocal said
        if total and (tenths := done * 10 // total) > said:
            said = tenths
            say(f"Downloading {source}: {done * 100 // total}% of {total / 1e6:,.0f} MB")

    yield show


def command_hub(settings: HubSettings) -> ProgressHub:
    """Make a hub that reports on standard error, since standard output is a command's result."""
    return ProgressHub(
        settings, lambda line: print(line, file=sys.stderr), bars=sys.stderr.isatty()
    )


class ProgressBars:
    """One bar for each download. They refresh only during downloads, so an idle server sleeps."""

    def __init__(self) -> None:
        from rich import console, progress

        self._lock = threading.Lock()
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True, soft_wrap=True),
            transient=True,
        )

    @contextmanager
    def __call__(self, source: str) -> Iterator[OnProgress]:
        task = None

        def show(done: int, total: int) -> None:
            nonlocal task
            if task is None:
                with self._lock:
                    task = self._bars.add_task(source, total=total, completed=done)
                    self._bars.start()
            self._bars.update(task, completed=done, total=total)

        try:
            yield show
        finally:
            if task is not None:
                with self._lock:
                    self._bars.remove_task(task)
                    if not self._bars.tasks:
                        self._bars.stop()
