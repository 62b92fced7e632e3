"""Accepts HTTP connections and reads their requests, where Uvicorn's own ways fall short."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_BURST = 256
_RETRY_SECONDS = 1.0
_LONGEST_HEAD = 2**16
_INVALID = "Invalid HTTP request received."
_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%b"
)


class Acceptor:
    """Gives each of a listening socket's connections a protocol, until it is closed.

    It accepts in bursts. libuv accepts one connection in each iteration of the loop, so on a busy
    server a probe would wait for one iteration for every connection ahead of it.
    """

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


class Connection(asyncio.Protocol):
    """Parses one client's requests, and forwards them to Uvicorn without any Upgrade header.

    Uvicorn's fastest protocol accepts headers of any size, never closes a connection that is silent
    before a reply, and drops the body of a request that offers an upgrade, as Java's client and
    `curl --http2` do. Its h11 protocol has the second fault too, and is written in pure Python.

    The `on_*` methods are httptools' callbacks. Replies go from Uvicorn straight to the transport.
    The app must be wrapped in `connection_middleware`, which reports when a request has ended.
    """

    def __init__(self, config: Config, app_state: dict[str, Any], **others: Any) -> None:
        self._uvicorn = HttpToolsProtocol(
            config, app_state=app_state | {"connection": self}, **others
        )
        self._timeout = config.timeout_keep_alive
        self._timer: asyncio.TimerHandle | None = None
        self._open_requests = 0
        # How much of an unfinished head has arrived after the read in which it began.
        self._head_bytes: int | None = None
        self._reset_parser()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._uvicorn.connection_made(self._transport)
        self._restart_timer()

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._uvicorn.connection_lost(error)
        # Both refer back to this object, and the cycles would keep buffers until a collection.
        del self._uvicorn, self._parser

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse(_INVALID)
        if (self._head_bytes or 0) > _LONGEST_HEAD:
            self._refuse(f"The request's headers are larger than {_LONGEST_HEAD:,} bytes.")
        self._restart_timer()

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        self._url = b""
        self._headers: list[bytes] = []
        self._is_chunked = False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() != b"upgrade":
            self._headers.append(b"%b: %b" % (name, value))

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self._parser.should_upgrade():
            self._open_requests += 1
            self._forward(self._head())

    def on_chunk_header(self) -> None:
        self._is_chunked = True

    def on_body(self, body: bytes) -> None:
        self._forward(b"%x\r\n%b\r\n" % (len(body), body) if self._is_chunked else body)

    def on_message_complete(self) -> None:
        if self._is_chunked:
            self._forward(b"0\r\n\r\n")

    def request_ended(self) -> None:
        self._open_requests -= 1
        self._restart_timer()

    def _parse(self, data: bytes) -> None:
        """The parser stops at an offer to upgrade, so that request is parsed again without it."""
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self._parser.get_method() == b"CONNECT":
                    self._refuse(_INVALID)
                    return
                data = self._head() + data[upgrade.args[0] :]
                # After `Connection: close`, the old parser would ignore the repeated request.
                self._reset_parser()

    def _reset_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head(self) -> bytes:
        version = self._parser.get_http_version().encode()
        start = b"%b %b HTTP/%b" % (self._parser.get_method(), self._url, version)
        return b"\r\n".join([start, *self._headers, b"", b""])

    def _forward(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._uvicorn.data_received(data)

    def _restart_timer(self) -> None:
        """Close the connection after a silence, unless the client is waiting for a reply."""
        if self._timer:
            self._timer.cancel()
        if not self._open_requests and not self._transport.is_closing():
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._timeout, self._transport.close)

    def _refuse(self, reason: str) -> None:
        self._head_bytes = None
        if not self._transport.is_closing():
            logger.warning(reason)
            self._transport.write(_REFUSAL % (len(reason), reason.encode()))
            self._transport.close()


def connection_middleware(app: ASGIApp) -> ASGIApp:
    """Tell each `Connection` when its requests end, and give replies a Date header.

    Uvicorn refreshes its own Date header from a timer, which would wake an idle server.
    """

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        def send_dated(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                headers = [(b"date", _date(int(time.time()))), *message.get("headers", ())]
                message = {**message, "headers": headers}
            return send(message)

        connection: Connection | None = scope["state"].pop("connection", None)
        try:
            await app(scope, receive, send_dated)
        finally:
            if connection:
                connection.request_ended()

    return call


@lru_cache(maxsize=1)
def _date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()
