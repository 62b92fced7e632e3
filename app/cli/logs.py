"""The server's log: one line for each event on standard error, as text or JSON."""

import json
import logging
import os
import re
import select
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_HELD_CHARACTERS = 2**18

# How long the last lines may wait for their reader when the process exits.
_EXIT_SECONDS = 1.0
_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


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


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


class TextFormatter(logging.Formatter):
    """Formats a record as its time, level and message, followed by `name=value` fields."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        # Text that a client chose must not forge a line or drive the terminal.
        pairs = (
            f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in _fields(record).items()
        )
        message = _CONTROL.sub(" ", record.message)
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return " ".join([time, f"{record.levelname:<7}", message, *pairs])


class JsonFormatter(logging.Formatter):
    """Formats a record and its fields as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _StderrHandler(logging.Handler):
    """Hands each line to a `LogWriter`, under the name of the API key that caused it."""

    def __init__(self) -> None:
        super().__init__()
        self._writer = LogWriter(self._describe_loss)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._writer.write(self.format(record) + "\n", _fields(record).get("caller", ""))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._writer.flush(_EXIT_SECONDS)

    def _describe_loss(self, lines: int) -> str:
        message = f"Dropped {lines:,} log lines, because standard error was not being read"
        record = logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)
        return self.format(record) + "\n"


# It outlives a change of settings, because it may hold lines that have not been written yet.
_handler = _StderrHandler()


def configure_logging(level: str = "info", log_format: str = "text") -> None:
    _handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # Libraries stay at warnings: their debug lines hold URLs and headers.
    logging.basicConfig(
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]),
        handlers=[_handler],
        force=True,
    )
    for name in ("app", "corral"):
        logging.getLogger(name).setLevel(level.upper())
    logging.captureWarnings(True)
