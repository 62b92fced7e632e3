"""The hub's entry point, which the pool and the commands use to get a source's files.

Downloads and conversions run in a child process. The front then never loads numpy or a Hub client,
and can stop either at once, whatever it is waiting for.
"""

import logging
import os
import selectors
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from app.config.settings import HubSettings
from app.core.children import CHILD_ENVIRONMENT, module_command
from app.core.errors import SourceError, UnloadableError
from app.core.loading import ModelFiles
from app.hub import hf_cache
from app.hub.cache import Cache
from app.hub.facts import ModelFacts, checkpoint_facts, read_facts
from app.hub.holds import Holds, is_held
from app.hub.local import locate
from app.hub.messages import (
    Fetched,
    FetchEvent,
    FetchFailed,
    FetchRequest,
    Reporter,
    Variant,
    Waiting,
)
from app.hub.pulled import PulledModels
from app.hub.selection import safetensors, suggest
from app.hub.sources import DEFAULT_REVISION, HubSource, LocalSource, list_folder, parse

logger = logging.getLogger(__name__)

_CANCEL_CHECK_SECONDS = 0.1
_LOOK_UP_SECONDS = 20.0


class Hub:
    """Fetches models into the cache, and removes them from it."""

    def __init__(self, settings: HubSettings) -> None:
        self._settings = settings
        self.cache = Cache(settings)
        self.pulled = PulledModels(self.cache)
        self.holds = Holds(self.cache)

    def is_local(self, source: str) -> bool:
        """Whether `fetch` would answer, or fail, with no download or conversion."""
        try:
            return locate(parse(source), self.cache) is not None
        except SourceError:
            return True

    def fetch(
        self,
        source: str,
        *,
        report: Reporter | None = None,
        cancelled: threading.Event | None = None,
        refresh: bool = False,
    ) -> ModelFiles:
        """Block until the files are on disk. Only `refresh` asks the Hub about a cached model."""
        parsed = parse(source)
        repo, from_hub = self.cache.repo(parsed), isinstance(parsed, HubSource)
        if refresh and not from_hub and repo.entries():
            with suppress(OSError), repo.fetching():
                repo.discard_damaged()
        refresh = refresh and from_hub and not self.is_offline
        if not refresh and (files := locate(parsed, self.cache)):
            return files
        cancelled = cancelled or threading.Event()
        try:
            files = _fetch_in_child(self._request(source, refresh), cancelled, report).files
            assert files
            return files
        except SourceError as error:
            # An upgrade must not stop a cached model from starting with no network.
            outdated = repo.find(parsed.selector, parsed.revision, outdated=True)
            if cancelled.is_set() or not from_hub or not outdated:
                raise
            logger.warning("Using an older conversion of %s. %s", source, error.message)
            return outdated
        finally:
            # The child has ended by now. If it was killed, it could not clean up.
            repo.sweep()

    def look_up(self, source: str) -> None:
        """Raise what `fetch` would if there is no such model, but download and convert nothing."""
        parsed = parse(source)
        if locate(parsed, self.cache):
            return
        if isinstance(parsed, LocalSource):
            safetensors(list_folder(parsed.path), str(parsed.path))
            return
        request = replace(self._request(source), goal="look_up")
        timer = threading.Timer(_LOOK_UP_SECONDS, (late := threading.Event()).set)
        timer.start()
        try:
            _fetch_in_child(request, late)
        except SourceError:
            if not late.is_set():
                raise
            raise SourceError(f"The Hub did not say in time whether it has {source}.") from None
        finally:
            timer.cancel()

    def preview(
        self,
        source: str,
        folder: Path,
        *,
        every: bool = False,
        cancelled: threading.Event | None = None,
    ) -> list[Variant]:
        """Put stand-ins for a Hub model in a folder, and download no weights.

        With `every`, a source that names no quantisation gives all of its repository's.
        """
        parsed = parse(source)
        assert isinstance(parsed, HubSource)
        own = folder / f"{parsed.repository}@{quote(parsed.revision, safe='')}"
        request = replace(
            self._request(source), goal="preview_every" if every else "preview", folder=str(own)
        )
        return _fetch_in_child(request, cancelled or threading.Event()).variants

    def local_facts(
        self, source: str, read: Callable[[ModelFiles], ModelFacts] = read_facts
    ) -> ModelFacts | None:
        """What a model's files say, or None if they are only on the Hub."""
        parsed = parse(source)
        if files := locate(parsed, self.cache):
            return read(files)
        return checkpoint_facts(parsed.path, source) if isinstance(parsed, LocalSource) else None

    def remote_facts(self, source: str, cancelled: threading.Event) -> ModelFacts | None:
        """The same for a model that has yet to be downloaded."""
        with TemporaryDirectory(prefix="corral-") as folder:
            (variant,) = self.preview(source, Path(folder), cancelled=cancelled)
            return read_facts(variant.files) if variant.files else variant.checkpoint

    def _request(self, source: str, refresh: bool = False) -> FetchRequest:
        parsed = parse(source)
        if (
            self.is_offline
            and isinstance(parsed, HubSource)
            and not hf_cache.find(parsed.repository, parsed.selector, parsed.revision)
        ):
            raise SourceError(
                f"{source} is not in the cache at {self.cache.folder}, and hub.offline or "
                f"HF_HUB_OFFLINE is set. Run `corral pull {source}` without it."
            )
        token = self._settings.token.get_secret_value() if self._settings.token else None
        resolved = {"cache_dir": str(self.cache.folder), "token": token, "offline": self.is_offline}
        return FetchRequest(source, refresh, self._settings.model_dump() | resolved)

    def remove(self, source: str) -> list[str]:
        """Delete cached copies, never a user's own files, and return their sources.

        If the source names no quantisation, file or revision, every copy from its origin is
        deleted.
        """
        # This raises if the list could not be brought up to date afterwards.
        self.pulled.sources()
        try:
            parsed = self._parse_cached(source)
            repo = self.cache.repo(parsed)
            if not repo.folder.exists():
                raise self._not_cached(source)
            with repo.locked():
                entries, selector, revision = repo.entries(), parsed.selector, parsed.revision
                is_all = not selector and revision == DEFAULT_REVISION
                removed = [
                    e for e in entries if is_all or e.matches(selector or e.variant, revision)
                ]
                if held := next((entry for entry in removed if is_held(repo, entry)), None):
                    raise SourceError(
                        f"{held.source} is served by a running server. Delete it there with "
                        "--url, take it out of that server's configuration, or stop the server."
                    )
                if is_all:
                    shutil.rmtree(repo.folder)
                elif removed:
                    repo.keep([entry for entry in entries if entry not in removed])
                else:
                    raise self._not_cached(source)
        except OSError as error:
            raise SourceError(f"{source} could not be removed: {error}.") from error
        self.pulled.forget_deleted()
        return [entry.source for entry in removed] or [source]

    @property
    def is_offline(self) -> bool:
        variable = os.environ.get("HF_HUB_OFFLINE", "").lower()
        return self._settings.offline or variable in ("1", "on", "yes", "true")

    def _parse_cached(self, source: str) -> HubSource | LocalSource:
        # A folder may have been deleted since it was converted.
        for entry in self.cache.entries():
            if entry.origin.startswith("/") and source in (entry.origin, entry.source):
                selector = entry.variant if source == entry.source else ""
                return LocalSource(Path(entry.origin), selector)
        return parse(source)

    def _not_cached(self, source: str) -> SourceError:
        cached = [entry.source for entry in self.cache.entries()]
        hint = suggest(source, cached) if cached else "The cache is empty."
        return SourceError(f"{source} is not in the cache. {hint}")


def _fetch_in_child(
    request: FetchRequest, cancelled: threading.Event, report: Reporter | None = None
) -> Fetched:
    """The request goes through a pipe, because it holds the token."""
    with subprocess.Popen(
        module_command("app.hub.child"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        # For its telemetry, huggingface_hub would call huggingface.co whatever hub.endpoint says.
        env=os.environ | CHILD_ENVIRONMENT | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        # It gets its own process group, so that a converter or quantiser that it starts is killed
        # with it.
        process_group=0,
    ) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(msgspec.json.encode(request) + b"\n")
            for line in _lines(child.stdout, cancelled):
                event: FetchEvent = msgspec.json.decode(line, type=FetchEvent)
                match event:
                    case Fetched():
                        return event
                    case FetchFailed(message, is_unloadable):
                        raise (UnloadableError if is_unloadable else SourceError)(message)
                    case Waiting(seconds):
                        logger.warning(
                            "The Hub asks for a wait of %.0f s. Fetching %s goes on after it.",
                            seconds,
                            request.source,
                        )
                if report:
                    report(event)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    if cancelled.is_set():
        raise SourceError(f"Fetching {request.source} was cancelled. The next attempt resumes it.")
    raise SourceError(
        f"The process fetching {request.source} ended with status {child.returncode}. "
        "If the log shows no error, it probably ran out of memory."
    )


def _lines(pipe: IO[bytes], cancelled: threading.Event) -> Iterator[bytes]:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while not cancelled.is_set():
            if selector.select(_CANCEL_CHECK_SECONDS):
                # The pipe is unbuffered, so no line can wait unseen behind this one.
                line = pipe.readline()
                if not line:
                    return
                yield line
