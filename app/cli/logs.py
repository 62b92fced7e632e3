"""The server's log: one line for each event on standard error, as text or JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from app.cli.log_writer import LogWriter

# How long the last lines may wait for their reader when the process exits.
_EXIT_SECONDS = 1.0
_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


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
