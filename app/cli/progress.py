"""A Hub that shows its downloads: as bars in a terminal, and as log lines anywhere else."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from app.config.settings import HubSettings
from app.core.loading import ModelFiles
from app.hub.store import Hub

logger = logging.getLogger(__name__)

OnProgress = Callable[[int, int], None]
Display = Callable[[str], AbstractContextManager[OnProgress]]


class WatchedHub(Hub):
    def __init__(self, settings: HubSettings, display: Display) -> None:
        super().__init__(settings)
        self.found_any = False
        self._display = display

    def fetch(
        self, source: str, *, progress: OnProgress | None = None, **options: Any
    ) -> ModelFiles:
        options.setdefault("converting", lambda: logger.info("Converting %s to GGUF", source))
        with self._display(source) as show:

            def report(done: int, total: int) -> None:
                show(done, total)
                if progress:
                    progress(done, total)

            files = super().fetch(source, progress=report, **options)
        self.found_any = True
        return files


@contextmanager
def log_lines(source: str) -> Iterator[OnProgress]:
    logged = -1

    def show(done: int, total: int) -> None:
        nonlocal logged
        if total and (tenths := done * 10 // total) > logged:
            logged = tenths
            logger.info("Downloading %s: %d%% of %.0f MB", source, done * 100 // total, total / 1e6)

    yield show


class Bars:
    """One bar for each download. It runs only while there is one, so an idle server sleeps."""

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
