"""The child process that fetches one source.

It reads a `FetchRequest` from standard input, and writes a `FetchEvent` on each line of output.
"""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from app.config.settings import HubSettings
from app.core.errors import SourceError, UnloadableError
from app.hub import selection
from app.hub.cache import Cache
from app.hub.messages import DownloadProgress, Fetched, FetchEvent, FetchFailed, FetchRequest
from app.hub.preview import preview
from app.hub.remote import open_repository, safetensors_of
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


def _serve(request: FetchRequest, report: _Reporter) -> Fetched:
    settings, source = HubSettings.model_validate(request.settings), parse(request.source)
    if request.goal == "pull" or not isinstance(source, HubSource):
        # It brings numpy, which would delay a listing.
        from app.hub.pull import pull

        return Fetched(pull(request.source, settings, report, refresh=request.refresh))
    repository = open_repository(source, settings, report)
    names = list(repository.files)
    selector = source.selector or Cache(settings).repo(source).default(names, source.revision)
    if request.goal == "look_up":
        if not selection.choose(names, selector, repository.name):
            safetensors_of(repository)
        return Fetched()
    every = request.goal == "preview_every" and not source.selector
    try:
        return Fetched(
            variants=preview(repository, source, selector, Path(request.folder), every=every)
        )
    except OSError as error:
        raise SourceError(
            f"The headers of {source} could not be stored: {error}. Make room, or set TMPDIR."
        ) from error


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=FetchRequest)
    signal.signal(signal.SIGTERM, _unwind)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The libraries' warnings are advice for their own callers; ours arrive as `FetchFailed`.
    logging.disable(logging.WARNING)
    report = _Reporter()
    try:
        report(_serve(request, report))
    except SourceError as error:
        report(FetchFailed(error.message, isinstance(error, UnloadableError)))


if __name__ == "__main__":
    main()
