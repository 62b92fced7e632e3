"""The messages between `Hub` and its child process. Each is one line of JSON."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from app.core.loading import ModelFiles
from app.hub.facts import ModelFacts


class FetchRequest(Struct, frozen=True):
    """The source that the child must fetch."""

    source: str
    refresh: bool
    # The fields of `HubSettings`, with the token in clear.
    settings: dict[str, str | bool | None]
    # "look_up" only finds out whether the Hub has it. A preview puts stand-ins in `folder`.
    goal: Literal["pull", "look_up", "preview", "preview_every"] = "pull"
    folder: str = ""


class Variant(Struct, frozen=True):
    """One of a repository's models, as a preview found it. It has one of the last three fields."""

    source: str
    # It is the one that the previewed source would fetch.
    is_default: bool
    # The bytes to download.
    size: int = 0
    # Stand-ins for a GGUF's files, which can be planned but not loaded.
    files: ModelFiles | None = None
    # What is known of safetensors.
    checkpoint: ModelFacts | None = None
    error: str | None = None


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
    """The fetch succeeded. A pull has its files, and a preview its variants."""

    files: ModelFiles | None = None
    variants: list[Variant] = []


class FetchFailed(Struct, frozen=True, tag=True):
    """The fetch failed. The message is meant for the user."""

    message: str
    is_unloadable: bool = False


Progress = DownloadProgress | Waiting | Converting
Reporter = Callable[[Progress], None]
FetchEvent = Progress | Fetched | FetchFailed
