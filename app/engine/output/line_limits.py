"""The stop conditions of code completion, which end a reply only between its lines."""

from app.core.events import StopReason
from app.core.sampling import Stopping

_NEWLINE = ord("\n")


class LineLimits:
    """Ends a reply at a line that is indented too little, or at a line's end once time is up."""

    def __init__(self, stopping: Stopping) -> None:
        self.stop: StopReason | None = None
        self._min_indent = stopping.min_indent
        self._seconds = stopping.line_seconds
        self._first_token: float | None = None
        # None once the line has more than indentation, as the cursor's own line is taken to have.
        self._indent: int | None = None

    def skip_time(self, seconds: float) -> None:
        if self._first_token is not None:
            self._first_token += seconds

    def keep(self, data: bytes, now: float) -> bytes:
        """The part of a token's text that comes before the stop, if there is one in it."""
        if self._first_token is None:
            self._first_token = now
        is_late = self._seconds is not None and now - self._first_token > self._seconds
        for index, byte in enumerate(data):
            if self._indent is not None:
                if byte in b" \t":
                    self._indent += 1
                    continue
                if self._indent < self._min_indent:
                    self.stop = "indent"
                    return data[:index]
                self._indent = None
            if byte == _NEWLINE:
                if is_late:
                    self.stop = "time_limit"
                    return data[: index + 1]
                self._indent = 0
        return data
