"""One revision of a Hub repository: its files, and resumable downloads of them.

huggingface_hub's own download throws away what it has when it is interrupted, so only its
listing, authentication and HTTP client are used.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.hub.cache import partial_path, publish, require_space, size_of
from app.hub.rate_limit import requested_wait
from app.hub.sources import HubSource

T = TypeVar("T")

_TIMEOUT = 60.0
# Pauses between attempts that bring no new bytes.
_RETRY_DELAYS = (0.5, 2.0, 8.0)
# The Hub counts requests in windows of five minutes, so a far longer wait is some other limit.
_LONGEST_WAIT = 900
_MOST_WAITS = 5
# The Hub does not send its largest files in one response, so they come in this many ranges or more.
_RANGES_PER_LIMIT = 10
_TOKEN_HELP = "set HF_TOKEN or hub.token"


class Repository:
    """Lists a repository's files at one commit when it is constructed, and downloads them."""

    def __init__(
        self, source: HubSource, settings: HubSettings, waiting: Callable[[float], None]
    ) -> None:
        """`waiting` is told the seconds of each wait that the Hub asks for."""
        self._source = source
        self._waiting = waiting
        token = settings.token.get_secret_value() if settings.token else None
        endpoint = settings.endpoint.rstrip("/") if settings.endpoint else None
        self._api = HfApi(endpoint, token)
        # The client's default is to wait for ever, and a listing takes no timeout of its own.
        get_session().timeout = _TIMEOUT
        with self._explained():
            info = _patiently(
                lambda: self._api.model_info(
                    source.repository, revision=source.revision, timeout=_TIMEOUT
                )
            )
            self.name = info.id
            self.commit = info.sha or source.revision
            # Only this call of huggingface_hub's waits for the rate limit by itself.
            tree = self._api.list_repo_tree(self.name, recursive=True, revision=self.commit)
            self.files = {
                item.path: item
                for item in tree
                if isinstance(item, RepoFile) and _stays_inside(item.path)
            }

    def download(
        self, targets: Mapping[str, Path], progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Download each named file to its path, resuming any earlier attempt."""
        wanted = {path: self.files[name] for name, path in targets.items()}
        total = sum(file.size for file in wanted.values())

        for path, file in wanted.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._link_copy(file, path)
        # A file that fails its checksum is replaced only once a better one has arrived.
        missing = [path for path, file in wanted.items() if not _is_intact(file, path)]

        def done() -> int:
            return total - sum(wanted[path].size - size_of(partial_path(path)) for path in missing)

        def report() -> None:
            if progress is not None:
                progress(done(), total)

        report()
        while missing:
            path = missing[0]
            require_space(path.parent, total - done())
            with self._explained():
                self._transfer(wanted[path], partial_path(path), report)
            _verify(wanted[path], partial_path(path))
            publish(partial_path(path), missing.pop(0))
            report()

    def _link_copy(self, file: RepoFile, path: Path) -> None:
        """Link to a copy in Hugging Face's own cache, if the file is not here yet."""
        copy = try_to_load_from_cache(self.name, file.path, revision=self.commit)
        if isinstance(copy, str) and size_of(Path(copy)) == file.size:
            with suppress(OSError):
                os.link(Path(copy).resolve(), path)

    def _transfer(self, file: RepoFile, partial: Path, report: Callable[[], None]) -> None:
        partial.touch()
        delays = iter(_RETRY_DELAYS)
        furthest = size_of(partial)
        while size_of(partial) < file.size:
            try:
                _patiently(lambda: self._append(file, partial, report))
            except httpx2.HTTPError as error:
                if not _is_transient(error):
                    raise
                if size_of(partial) > furthest:
                    furthest, delays = size_of(partial), iter(_RETRY_DELAYS)
                elif (delay := next(delays, None)) is not None:
                    time.sleep(delay)
                else:
                    raise SourceError(
                        f"The download of {file.path} from {self.name} was interrupted at "
                        f"{furthest:,} of {file.size:,} bytes ({_reason(error)}). "
                        "Try again: it resumes from there."
                    ) from error

    def _append(self, file: RepoFile, partial: Path, report: Callable[[], None]) -> None:
        url = hf_hub_url(self.name, file.path, revision=self.commit, endpoint=self._api.endpoint)
        headers = build_hf_headers(token=self._api.token) | {"Accept-Encoding": "identity"}
        offset, end, limit = size_of(partial), file.size, constants.MAX_HTTP_DOWNLOAD_SIZE
        if file.size > limit:
            end = min(offset + limit // _RANGES_PER_LIMIT, file.size)
            headers["Range"] = f"bytes={offset}-{end - 1}"
        elif offset:
            headers["Range"] = f"bytes={offset}-"
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            hf_raise_for_status(response)
            # A server that ignores the range sends the file from its start.
            resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
            with partial.open("ab" if resumed else "wb") as output:
                for chunk in response.iter_bytes():
                    output.write(chunk)
                    output.flush()
                    report()
        if size_of(partial) < (end if resumed else file.size):
            raise httpx2.ReadError("the file ended early")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        # A hook also sees the responses that huggingface_hub retries by itself.
        hooks = get_session().event_hooks["response"]
        hooks.append(self._announce_wait)
        try:
            yield
        except (httpx2.HTTPError, httpx2.InvalidURL, errors.HFValidationError) as error:
            raise SourceError(self._explain(error)) from error
        finally:
            hooks.remove(self._announce_wait)

    def _announce_wait(self, response: httpx2.Response) -> None:
        if (seconds := requested_wait(response)) is None:
            return
        if seconds > _LONGEST_WAIT:
            raise SourceError(
                f"The Hub asks for a wait of {seconds / 60:,.0f} minutes before it sends "
                f"{self._source.repository}. Try again then, or {_TOKEN_HELP} for a higher limit."
            )
        self._waiting(seconds)

    def _explain(self, error: Exception) -> str:
        name, endpoint = self._source.repository, self._api.endpoint
        status = _status(error)
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms at {endpoint}/{name}, and {_TOKEN_HELP}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no branch, tag or commit called {self._source.revision}."
        if isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.NOT_FOUND:
            return (
                f"{name} was not found on the Hub or on disk. Check its spelling; "
                f"if it is private, {_TOKEN_HELP}."
            )
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return (
                f"The Hub refused access to {name} ({_reason(error)}). Check its spelling, "
                f"and {_TOKEN_HELP} to a token that may read it."
            )
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return (
                f"The Hub's rate limit keeps refusing requests for {name}. "
                f"Try again later, or {_TOKEN_HELP} for a higher limit."
            )
        if isinstance(error, errors.HFValidationError):
            return f"{name} is not a valid repository name."
        return (
            f"{name} could not be fetched from {endpoint} ({_reason(error)}). "
            "Check the network, or give the path of a GGUF file."
        )


def _patiently(request: Callable[[], T]) -> T:
    """Make a request, and make it again after each wait that the Hub asks for."""
    for _ in range(_MOST_WAITS):
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if (seconds := requested_wait(error.response)) is None:
                raise
        # The Hub rounds its seconds down.
        time.sleep(seconds + 1)
    return request()


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError) and requested_wait(error.response) is not None:
        # It has been waited for already.
        return False
    status = _status(error)
    return status is None or status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500


def _reason(error: Exception) -> str:
    status = _status(error)
    return f"HTTP {status}" if status else str(error) or type(error).__name__


def _is_intact(file: RepoFile, path: Path) -> bool:
    if not path.exists() or size_of(path) != file.size:
        return False
    with path.open("rb") as content:
        if file.lfs:
            return hashlib.file_digest(content, "sha256").hexdigest() == file.lfs.sha256
        return hashlib.sha1(b"blob %d\0" % file.size + content.read()).hexdigest() == file.blob_id


def _verify(file: RepoFile, partial: Path) -> None:
    # A mirror need not give git's own id for a small file.
    if not (_is_intact(file, partial) if file.lfs else size_of(partial) == file.size):
        partial.unlink()
        raise SourceError(
            f"{file.path} arrived damaged: it does not match the Hub's checksum. "
            "It has been deleted; try again."
        )
