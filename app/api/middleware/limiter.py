"""Limits each key's open requests, and drains them when the server stops."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from app.config.settings import Limits
from app.core.errors import OverloadedError, UnavailableError


class RequestLimiter:
    """Counts the open requests of each key, and the bytes of their bodies."""

    def __init__(self, limits: Limits) -> None:
        self.draining = False
        self.limits = limits
        self._open: Counter[str] = Counter()
        self._body_bytes: Counter[str] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def open_requests(self) -> int:
        return self._open.total()

    @contextmanager
    def admit(self, caller: str) -> Iterator[Callable[[int], None]]:
        """Yields a function that charges the key for each part of the body as it arrives."""
        self._check_room(caller)
        charged = 0

        def charge(size: int) -> None:
            nonlocal charged
            charged += size
            self._body_bytes[caller] += size
            # A key's only request is limited by `body_size` alone, since retrying cannot help it.
            if self._body_bytes[caller] > max(self.limits.body_size_per_key, charged):
                raise OverloadedError(
                    f"This key's open requests hold more than {self.limits.body_size_per_key:,} "
                    "bytes (limits.body_size_per_key). Send the request again when one has ended."
                )

        self._open[caller] += 1
        self._idle.clear()
        try:
            yield charge
        finally:
            self._body_bytes[caller] -= charged
            self._open[caller] -= 1
            if not self.open_requests:
                self._idle.set()

    def _check_room(self, caller: str) -> None:
        if self.draining:
            raise UnavailableError("The server is shutting down. Send the request again.")
        if self._open[caller] >= (limit := self.limits.requests_per_key):
            raise OverloadedError(
                f"This key already has {limit} requests open (limits.requests_per_key). "
                "Send the request again when one has ended."
            )

    async def drain(self) -> None:
        """Refuses new work, and returns when the last open request has ended."""
        self.draining = True
        await self._idle.wait()
