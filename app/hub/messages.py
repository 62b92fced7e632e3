"""What the fetching child is asked, and what it reports: one line of JSON each."""

from msgspec import Struct

from app.core.loading import ModelFiles


class Order(Struct, frozen=True):
    source: str
    cache_dir: str
    endpoint: str | None
    token: str | None
    refresh: bool
    offline: bool


class Downloaded(Struct, frozen=True, tag=True):
    done: int
    total: int


class Converting(Struct, frozen=True, tag=True):
    pass


class Fetched(Struct, frozen=True, tag=True):
    files: ModelFiles


class Refused(Struct, frozen=True, tag=True):
    message: str


Report = Downloaded | Converting | Fetched | Refused
