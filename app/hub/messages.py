"""What the fetching child is asked, and what it reports: one line of JSON each."""

from msgspec import Struct

from app.core.loading import ModelFiles


class FetchRequest(Struct, frozen=True):
    source: str
    refresh: bool
    # The fields of `HubSettings`, with the token in clear.
    settings: dict[str, str | bool | None]


class DownloadProgress(Struct, frozen=True, tag=True):
    done: int
    total: int


class Converting(Struct, frozen=True, tag=True):
    pass


class Fetched(Struct, frozen=True, tag=True):
    files: ModelFiles


class FetchFailed(Struct, frozen=True, tag=True):
    message: str


FetchEvent = DownloadProgress | Converting | Fetched | FetchFailed
