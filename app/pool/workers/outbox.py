"""The commands that wait for room in a worker's socket."""

import asyncio

from app.core.fairness import FairQueue


class Outbox:
    """Holds commands back while the socket is full, and then writes them a tenant at a time.

    In the transport's own buffer, a short prompt would wait behind all of another key's long ones.
    """

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._queue: FairQueue[tuple[str, bytes]] = FairQueue(lambda item: item[0])
        self._is_paused = False

    def put(self, tenant: str, data: bytes) -> None:
        """A tenant's commands keep their order, so a cancel never overtakes its job."""
        self._queue.append((tenant, data))
        self._flush()

    def pause(self) -> None:
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        self._flush()

    def _flush(self) -> None:
        while self._queue and not self._is_paused and not self._transport.is_closing():
            self._transport.write(self._queue.pop()[1])
