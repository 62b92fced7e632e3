"""A minimal HTTP/1.1 client, which exists because a general one would distort the results.

The load generator often shares its cores with the server, so its CPU time is taken from the thing
being measured. With 32 concurrent requests to a loopback mock, this client took 16 µs of CPU time
for each streamed chunk and 14 µs for each small request. httpx2 2.18 took 77 µs and 580 µs, which
at 4,000 chunks a second is 31% of a core instead of 6%.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import httptools
import httpx2
import msgspec

from app.core.errors import ConfigError, CorralError


class BenchError(CorralError):
    """A server refused, failed or broke off a request."""


class Form(NamedTuple):
    """A body that is sent as multipart/form-data."""

    fields: dict[str, str]
    file: bytes


def _encode(body: object) -> tuple[str, bytes]:
    """A body's content type and bytes."""
    if not isinstance(body, Form):
        return "application/json", b"" if body is None else msgspec.json.encode(body)
    form = httpx2.Request("POST", "/", data=body.fields, files={"file": ("file", body.file)})
    return form.headers["content-type"], form.read()


class _Connection(asyncio.Protocol):
    """One connection, with one request at a time. The `on_*` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self.reusable = True
        self._parser = httptools.HttpResponseParser(self)
        # Resolves to the reason why the exchange failed, or to None.
        self._done: asyncio.Future[str | None] = asyncio.Future()
        self._status = 0

    async def exchange(self, request: bytes, consume: Callable[[bytes], None]) -> None:
        self._consume = consume
        self._status = 0
        self._refusal = b""
        self._ends_at_close = True
        self._done = asyncio.Future()
        self._transport.write(request)
        if failure := await self._done:
            raise BenchError(failure)
        if self._status != 200:
            reason = self._refusal[:300].decode(errors="replace")
            raise BenchError(f"HTTP {self._status}: {reason}")

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.reusable = False
            # The parser wraps what a callback raised.
            self._finish(f"Bad reply: {error.__context__ or error}")

    def connection_lost(self, error: Exception | None) -> None:
        self.reusable = False
        complete = self._status and self._ends_at_close
        self._finish(None if complete else "The server closed the connection.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_at_close = False

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._status == 200:
            self._consume(data)
        else:
            self._refusal += data

    def on_message_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()
        self._finish(None)

    def _finish(self, failure: str | None) -> None:
        if not self._done.done():
            self._done.set_result(failure)


class Http:
    """A pool of connections to one server, which are kept alive until `close`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._tls = parts.scheme == "https"
            self._address = parts.hostname or "", parts.port or (443 if self._tls else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except ValueError:
            raise ConfigError(f"{url} is not a URL such as http://127.0.0.1:8000.") from None
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = f"Host: {parts.netloc}\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._idle: list[_Connection] = []

    async def fetch(self, path: str, body: object = None) -> bytes:
        chunks: list[bytes] = []
        await self.stream(path, body, chunks.append)
        return b"".join(chunks)

    async def json(self, path: str, body: object = None) -> Any:
        """This keeps no connection, since a server may drop an idle one just as it is reused."""
        with closing(self):
            return msgspec.json.decode(await self.fetch(path, body))

    async def stream(self, path: str, body: object, consume: Callable[[bytes], None]) -> None:
        """POST `body`, or GET if it is None. Cancelling the call closes the connection."""
        method, (kind, payload) = "GET" if body is None else "POST", _encode(body)
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}Content-Type: {kind}\r\n"
        request = f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload
        connection = await self._connect()
        try:
            await connection.exchange(request, consume)
        except BaseException:
            connection.close()
            raise
        if connection.reusable:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> _Connection:
        while self._idle:
            if (connection := self._idle.pop()).reusable:
                return connection
        loop = asyncio.get_running_loop()
        try:
            _, connection = await loop.create_connection(
                _Connection, *self._address, ssl=self._tls or None
            )
        except OSError as error:
            raise BenchError(f"Cannot reach {self.url}: {error}") from None
        return connection
