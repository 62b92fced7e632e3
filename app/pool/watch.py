"""Watches the files of a loaded model."""

import asyncio
from collections.abc import Callable

from app.pool.files import FileChange, FileStamps

# How often the files of a busy model are checked, besides at each request's start and end.
_CHECK_SECONDS = 1.0


class FileWatch:
    """Reports each change to `files`, which are those of the present worker, if there is one."""

    def __init__(
        self, is_busy: Callable[[], bool], on_change: Callable[[FileChange], None]
    ) -> None:
        self.files: FileStamps | None = None
        self._is_busy = is_busy
        self._on_change = on_change
        self._timer: asyncio.TimerHandle | None = None

    def check(self) -> None:
        if self.files and (change := self.files.change()):
            self._on_change(change)

    def keep_checking(self) -> None:
        """Check for as long as the model is busy. An idle server sets no timers."""
        if self._is_busy() and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self.check()
        self.keep_checking()
