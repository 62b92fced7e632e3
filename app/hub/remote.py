"""One revision of a Hub repository: its files, and resumable downloads of them.

huggingface_hub's own download throws away what it has when it is interrupted, so only its
listing, authentication and HTTP client are used.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO, TypeVar

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.hub import hf_cache, selection
from app.hub.cache import partial_path, publish, require_space, size_of
from app.hub.facts import refuse_audio
from app.hub.gguf_header import pass_header
from app.hub.messages import DownloadProgress, Reporter, Waiting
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
_PARALLEL_HEADERS = 4
# A header with the largest vocabularies has about 16 MB. One that goes on past this is damaged.
_LONGEST_HEADER = 2**27
_TOKEN_HELP = "set HF_TOKEN or hub.token"

_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class Repository:
    """Lists a repository's files at one commit when it is constructed, and downloads them."""

    def __init__(self, source: HubSource, settings: HubSettings, waiting: Reporter) -> None:
        """`waiting` is told of each wait that the Hub asks for."""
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
            self.pipeline = info.pipeline_tag
            self.commit = info.sha or source.revision
            # Only this call of huggingface_hub's waits for the rate limit by itself.
            tree = self._api.list_repo_tree(self.name, recursive=True, revision=self.commit)
            self.files = {
                item.path: item
                for item in tree
                if isinstance(item, RepoFile) and _stays_inside(item.path)
            }

    def download(self, targets: Mapping[str, Path], progress: Reporter | None = None) -> None:
        """Download each named file to its path, resuming any earlier attempt."""
        wanted = {path: self.files[name] for name, path in targets.items()}
        total = sum(file.size for file in wanted.values())

        for path in wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
        # A file that fails its checksum is replaced only once a better one has arrived.
        missing = [path for path, file in wanted.items() if not self._is_here(file, path)]

        def done() -> int:
            return total - sum(wanted[path].size - size_of(partial_path(path)) for path in missing)

        def report() -> None:
            if progress is not None:
                progress(DownloadProgress(done(), total))

        report()
        while missing:
            path = missing[0]
            require_space(path.parent, total - done())
            with self._explained():
                self._transfer(wanted[path], partial_path(path), report)
            _verify(wanted[path], partial_path(path))
            publish(partial_path(path), missing.pop(0))
            report()

    def download_headers(self, targets: Mapping[str, Path]) -> None:
        """Write a sparse file for each named GGUF, with its header and its full length."""
        with self._explained(), ThreadPoolExecutor(_PARALLEL_HEADERS) as threads:
            list(threads.map(self._download_header, targets, targets.values()))

    def _download_header(self, name: str, path: Path) -> None:
        file = self.files[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        # An earlier preview may have left a link to the user's own file.
        path.unlink(missing_ok=True)
        with path.open("x+b") as output:
            pass_header(_Arriving(output, file, self._range), file.size)
            output.truncate(file.size)

    def _range(self, file: RepoFile, start: int, end: int) -> bytes:
        def attempt() -> bytes:
            with self._get(file, f"{start}-{end - 1}") as response:
                if response.status_code != HTTPStatus.PARTIAL_CONTENT and end - start < file.size:
                    raise SourceError(
                        f"{self._api.endpoint} does not send byte ranges, so a header cannot be "
                        f"read without its file. Run `corral pull {self._source}` first."
                    )
                if len(content := response.read()) != end - start:
                    raise httpx2.ReadError("it sent another range than was asked for")
                return content

        for delay in _RETRY_DELAYS:
            try:
                return _patiently(attempt)
            except httpx2.HTTPError as error:
                if not _is_transient(error):
                    raise
            time.sleep(delay)
        return _patiently(attempt)

    def _is_here(self, file: RepoFile, path: Path) -> bool:
        """Whether the path has the file, if need be as a link into Hugging Face's own cache."""
        if _is_intact(file, path):
            return True
        checksum = file.lfs.sha256 if file.lfs else file.blob_id
        for copy in hf_cache.copies(self.name, file.path, checksum):
            with suppress(OSError):
                if _is_intact(file, copy):
                    hf_cache.link(copy, path)
                    return True
        return False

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
        offset, end, limit = size_of(partial), file.size, constants.MAX_HTTP_DOWNLOAD_SIZE
        wanted = f"{offset}-" if offset else None
        if file.size > limit:
            end = min(offset + limit // _RANGES_PER_LIMIT, file.size)
            wanted = f"{offset}-{end - 1}"
        with self._get(file, wanted) as response:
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
    def _get(self, file: RepoFile, byte_range: str | None) -> Iterator[httpx2.Response]:
        url = hf_hub_url(self.name, file.path, revision=self.commit, endpoint=self._api.endpoint)
        headers = build_hf_headers(token=self._api.token) | {"Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range}"
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            hf_raise_for_status(response)
            yield response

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
        self._waiting(Waiting(seconds))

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


AnyRepository = Repository | hf_cache.CachedRepository


def open_repository(source: HubSource, settings: HubSettings, waiting: Reporter) -> AnyRepository:
    """Hugging Face's own cache answers for the Hub, if it can and the Hub may not or does not."""
    cached = hf_cache.find(source.repository, source.selector, source.revision)
    if cached and settings.offline:
        return cached
    if settings.offline:
        raise SourceError(f"{source} has gone from Hugging Face's cache, and Corral is offline.")
    try:
        return Repository(source, settings, waiting)
    except SourceError:
        if cached:
            return cached
        raise


def safetensors_of(repository: AnyRepository) -> tuple[str, ...]:
    """The files to convert, for a repository with no GGUF that suits."""
    try:
        return selection.safetensors(list(repository.files), repository.name)
    except SourceError:
        refuse_audio(repository.name, {}, repository.pipeline)
        raise


class _Arriving:
    """A file that is downloaded only as far as it is read, and a little further."""

    def __init__(
        self, output: BinaryIO, file: RepoFile, get: Callable[[RepoFile, int, int], bytes]
    ) -> None:
        self.seek, self.tell = output.seek, output.tell
        self._output, self._file, self._get = output, file, get
        self._arrived, self._limit = 0, min(file.size, _LONGEST_HEADER)

    def read(self, size: int) -> bytes:
        position = self.tell()
        if self._arrived < position + size and max(position, self._arrived) < self._limit:
            # Larger steps take fewer requests, but the last one's excess is wasted.
            step = max(min(self._file.size // 400, 2**21), self._arrived // 8, 2**11)
            end = min(max(position + size, self._arrived + step), self._limit)
            self.seek(self._arrived)
            self._output.write(self._get(self._file, self._arrived, end))
            self._arrived = end
            self.seek(position)
        return self._output.read(size)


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


def requested_wait(response: httpx2.Response) -> float | None:
    """Seconds, from `RateLimit` or `Retry-After`. None if the response does not ask for a wait."""
    if response.status_code not in _BUSY:
        return None
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    try:
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    except ValueError:
        return None
