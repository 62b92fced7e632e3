"""The work in progress: each key's share of it, and its end when the server stops."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from app.core.errors import OverloadedError, UnavailableError


class Traffic:
    def __init__(self, requests_per_key: int) -> None:
        self.draining = False
        self._limit = requests_per_key
        self._open: Counter[str] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def open_requests(self) -> int:
        return self._open.total()

    @contextmanager
    def admit(self, caller: str) -> Iterator[None]:
        if self.draining:
            raise UnavailableError("The server is shutting down. Send the request again.")
        if self._open[caller] >= self._limit:
            raise OverloadedError(
                f"This key already has {self._limit} requests open (limits.requests_per_key). "
                "Send the request again when one has ended."
            )
        self._open[caller] += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._open[caller] -= 1
            if not self.open_requests:
                self._idle.set()

    async def drain(self) -> None:
        """Refuses new work, and returns when the last open request has ended."""
        self.draining = True
        await self._idle.wait()
