"""One client's connection: Uvicorn's fastest protocol, with what it leaves unbounded or undone."""

import asyncio
import time
from email.utils import formatdate
from functools import lru_cache

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LONGEST_HEAD = 2**16
_INVALID = "Invalid HTTP request received."


@lru_cache(maxsize=1)
def _date_header(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]


class Connection(HttpToolsProtocol):
    # What has arrived of an unfinished head, beyond the read in which it began.
    _head_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        try:
            self._feed(data)
        except httptools.HttpParserError:
            self._refuse(_INVALID)
        if (self._head_bytes or 0) > _LONGEST_HEAD:
            self._refuse(f"The request's headers are larger than {_LONGEST_HEAD:,} bytes.")
        self._close_if_silent()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        # Uvicorn keeps the date fresh from a timer, which would wake an idle server.
        self.server_state.default_headers = _date_header(int(time.time()))
        super().on_headers_complete()

    def _should_upgrade(self) -> bool:
        """Makes Uvicorn's callbacks skip a request that offers an upgrade, for `_feed` to retry."""
        return True

    def _feed(self, data: bytes) -> None:
        """Java's client and `curl --http2` offer an upgrade, and the parser then drops the body."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse(_INVALID)
                    return
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                # The old one may hold that the connection ends with the request that it has seen.
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        headers = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join([start, *headers, b"", b""])

    def _close_if_silent(self) -> None:
        """Uvicorn times only the silence straight after a reply, not that within a head."""
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if not is_answering and not self.transport.is_closing():
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _refuse(self, reason: str) -> None:
        self._head_bytes = None
        self.logger.warning(reason)
        self.send_400_response(reason)
