"""The interface of the store to which the KV cache spills prefixes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol


class SavedPrefix(NamedTuple):
    """A slot's whole state, and its checkpoints by length."""

    tokens: list[int]
    state: memoryview
    checkpoints: Mapping[int, memoryview]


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
