"""Accepts connections in bursts.

libuv accepts one connection in each iteration of the loop. On a busy server, a probe would wait
for one iteration for every connection ahead of it.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_BURST = 256
_RETRY_SECONDS = 1.0


class Acceptor:
    """Gives each of a listening socket's connections a protocol, until it is closed."""

    def __init__(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._make_protocol = make_protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._watch()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        if self._retry:
            self._retry.cancel()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_BURST):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # Descriptors or memory ran out. The socket stays readable, so the loop would spin.
                logger.warning("Cannot accept connections for now: %s", error.strerror)
                self.close()
                self._retry = self._loop.call_later(_RETRY_SECONDS, self._watch)
                return
            task = self._loop.create_task(self._connect(connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket) -> None:
        # The client may have left, or may fail the TLS handshake.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._make_protocol, connection, ssl=self._tls)
