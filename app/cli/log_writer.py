"""Writes the log without ever blocking the thread that logs."""

import os
import select
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

_HELD_CHARACTERS = 2**18


class LogWriter:
    """Writes lines to standard error at once if it can, and otherwise from a thread.

    While the reader is behind, each source may have `_HELD_CHARACTERS` waiting. Its further lines
    are dropped, so that a flood of requests loses its own lines and nobody else's.
    """

    def __init__(self, describe_loss: Callable[[int], str]) -> None:
        self._describe_loss = describe_loss
        self._changed = threading.Condition()
        # The first line stays here until it has been written.
        self._lines: deque[tuple[str, str]] = deque()
        self._held: Counter[str] = Counter()
        self._dropped = 0

    def write(self, line: str, source: str = "") -> None:
        with self._changed:
            if not self._lines and _cannot_block(line):
                _write(line)
            elif self._held[source] >= _HELD_CHARACTERS:
                self._dropped += 1
            else:
                if not self._lines:
                    threading.Thread(target=self._drain, name="log", daemon=True).start()
                self._hold(source, line)

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, timeout)

    def _hold(self, source: str, line: str) -> None:
        self._lines.append((source, line))
        self._held[source] += len(line)

    def _drain(self) -> None:
        with self._changed:
            source, line = self._lines[0]
        while True:
            _write(line)
            with self._changed:
                self._lines.popleft()
                self._held[source] -= len(line)
                if self._dropped and self._held.total() < _HELD_CHARACTERS // 2:
                    self._hold("", self._describe_loss(self._dropped))
                    self._dropped = 0
                if not self._lines:
                    self._changed.notify_all()
                    return
                source, line = self._lines[0]


def _cannot_block(line: str) -> bool:
    """A pipe that is ready takes `PIPE_BUF` bytes. A terminal promises nothing."""
    try:
        if sys.stderr.isatty() or len(_encode(line)) > select.PIPE_BUF:
            return False
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, ValueError, TypeError, AttributeError):
        # It is closed, or is no file at all.
        return True


def _write(line: str) -> None:
    # Progress bars replace `sys.stderr` while they are shown, so it is looked up each time.
    stream, is_the_real_one = sys.stderr, sys.stderr is sys.__stderr__
    with suppress(OSError, ValueError, AttributeError):
        if not is_the_real_one:
            stream.write(line)
            return
        # A blocked `stream.write` would hold a lock that Python needs in order to exit.
        data = _encode(line)
        while data:
            try:
                data = data[os.write(stream.fileno(), data) :]
            except BlockingIOError:
                select.select([], [stream], [])


def _encode(line: str) -> bytes:
    return line.encode(sys.stderr.encoding, "backslashreplace")
