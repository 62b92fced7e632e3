"""The child process that fetches one source.

It reads a `FetchRequest` from standard input, and writes a `FetchEvent` on each line of output.
"""

import logging
import os
import signal
import sys
import threading
import time

import msgspec

from app.config.settings import HubSettings
from app.core.errors import SourceError, UnloadableError
from app.hub.messages import DownloadProgress, Fetched, FetchEvent, FetchFailed, FetchRequest
from app.hub.pull import look_up, pull
from app.hub.sources import HubSource, parse

_PROGRESS_SECONDS = 0.1
_CLEAN_UP_SECONDS = 10.0


class _Reporter:
    """Writes events for the parent, and limits the rate of progress events."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def __call__(self, event: FetchEvent) -> None:
        if isinstance(event, DownloadProgress) and event.done < event.total:
            if time.monotonic() < self._quiet_until:
                return
            self._quiet_until = time.monotonic() + _PROGRESS_SECONDS
        os.write(sys.stdout.fileno(), msgspec.json.encode(event) + b"\n")


def _end_with_parent() -> None:
    """Wait for the parent's end of the pipe to close, then stop this process group."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _unwind(number: int, _: object) -> None:
    """Exit through every `finally` block, so that a half-written conversion is deleted."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=FetchRequest)
    signal.signal(signal.SIGTERM, _unwind)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The libraries' warnings are advice for their own callers; ours arrive as `FetchFailed`.
    logging.disable(logging.WARNING)
    settings = HubSettings.model_validate(request.settings)
    report = _Reporter()
    try:
        if request.looks_only and isinstance(source := parse(request.source), HubSource):
            look_up(source, settings)
            report(Fetched(None))
        else:
            report(Fetched(pull(request.source, settings, report, refresh=request.refresh)))
    except SourceError as error:
        report(FetchFailed(error.message, isinstance(error, UnloadableError)))


if __name__ == "__main__":
    main()
