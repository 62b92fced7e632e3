"""The server's log: one line for each event on standard error, as text or JSON."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Any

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
    """Looks up `sys.stderr` for each line, since progress bars replace it while they are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


def configure_logging(level: str = "info", log_format: str = "text") -> None:
    handler = _StderrHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # Libraries stay at warnings: their debug lines hold URLs and headers.
    logging.basicConfig(
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]),
        handlers=[handler],
        force=True,
    )
    for name in ("app", "corral"):
        logging.getLogger(name).setLevel(level.upper())
    logging.captureWarnings(True)
