"""The interface of the store to which the KV cache spills prefixes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from app.core.jobs import Generate


class SavedPrefix(NamedTuple):
    """A slot's whole state, and its checkpoints by length."""

    tokens: list[int]
    state: memoryview
    checkpoints: Mapping[int, memoryview]


def namespace_of(job: Generate) -> str:
    """Only jobs with equal namespaces share prefixes."""
    return f"{job.cache_owner}\n{(job.adapter, job.cache_salt)!r}"


def split_namespace(namespace: str) -> tuple[str, str]:
    """The owner, and the rest, which is all that tells stored prefixes apart."""
    owner, _, rest = namespace.rpartition("\n")
    return owner, rest


class PrefixStore(Protocol):
    """Prefixes that were spilled, so that they outlive eviction and the worker itself."""

    def coverage(self, namespace: str, tokens: list[int]) -> int:
        """How many of these tokens the best entry would give."""

    def common_prefix(self, namespace: str, tokens: list[int]) -> int:
        """How many of these tokens any entry has, whether or not it could give them."""

    def prefetch(self, namespace: str, tokens: list[int]) -> bool:
        """Start reading the best entry. True once `take` would not have to wait."""

    def cancel_prefetch(self) -> None:
        """Let go of whatever `prefetch` has read."""

    def take(self, namespace: str, tokens: list[int]) -> SavedPrefix | None:
        """The best entry, unless it turns out to be gone or damaged."""

    def drop_last_taken(self) -> None: ...

    def put(
        self, namespace: str, size: int, last_use: int, save: Callable[[], SavedPrefix]
    ) -> None:
        """Call `save` if there is room for `size` bytes. `last_use` is from `time.time_ns`."""
