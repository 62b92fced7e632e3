"""The messages between `Hub` and its child process. Each is one line of JSON."""

from msgspec import Struct

from app.core.loading import ModelFiles


class FetchRequest(Struct, frozen=True):
    """The source that the child must fetch."""

    source: str
    refresh: bool
    # The fields of `HubSettings`, with the token in clear.
    settings: dict[str, str | bool | None]
    # Only find out whether the Hub has it.
    looks_only: bool = False


class DownloadProgress(Struct, frozen=True, tag=True):
    """How many of a download's bytes are on disk."""

    done: int
    total: int


class Waiting(Struct, frozen=True, tag=True):
    """The Hub has asked for a pause, after which the fetch goes on."""

    seconds: float


class Converting(Struct, frozen=True, tag=True):
    """The conversion to GGUF has begun."""


class Fetched(Struct, frozen=True, tag=True):
    """The fetch succeeded, and these are its files, unless it only looked."""

    files: ModelFiles | None


class FetchFailed(Struct, frozen=True, tag=True):
    """The fetch failed. The message is meant for the user."""

    message: str
    is_unloadable: bool = False


FetchEvent = DownloadProgress | Waiting | Converting | Fetched | FetchFailed
