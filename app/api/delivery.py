"""Delivers a reply, streamed or whole, and cancels its work as soon as the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, Protocol, TypeVar

import msgspec
from fastapi import Request, Response
from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from app.api.errors import drop_tracebacks, internal_error, record_route_error, shutdown_error
from app.api.routing import json_response
from app.core.errors import CorralError
from app.core.replies import ReplyEnd, ReplyEvent, ReplyEvents

logger = logging.getLogger(__name__)

T = TypeVar("T")
Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
STREAM_DOCS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply. With `stream`, its chunks as events, ending in `[DONE]`.",
        "content": {"text/event-stream": {}},
    }
}
# How long a stream that is cut at shutdown may take to deliver its last event.
_LAST_EVENT_SECONDS = 1.0
# sse-starlette lets data overtake a ping that it has made. So a heartbeat takes this one's place
# only as it is sent, and never follows the last event or breaks the order of sequence numbers.
_PING = b": ping\n\n"
_encode = msgspec.json.Encoder().encode
# Unicode's line breaks that JSON lets a string hold unescaped.
_LINE_BREAKS = [(chr(code).encode(), rb"\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]

# Otherwise sse-starlette cuts every open stream on SIGTERM, instead of letting it drain.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


def json_line(data: Any) -> bytes:
    """JSON that is one line even to `str.splitlines`, by which httpx and others read a stream."""
    line = _encode(data)
    if not line.isascii():
        for raw, escaped in _LINE_BREAKS:
            line = line.replace(raw, escaped)
    return line


def frame(data: Any, event: str | None = None) -> bytes:
    """Encodes one server-sent event."""
    line = b"data: %b\n\n" % json_line(data)
    return line if event is None else b"event: %b\n%b" % (event.encode(), line)


class ReplyWriter(Protocol):
    """Writes one reply in one dialect. The bytes that it returns are always whole frames."""

    async def whole(self, events: ReplyEvents) -> Json:
        """The body of a reply that is not streamed."""

    def render(self, event: ReplyEvent) -> bytes:
        """The frames for the next event of a streamed reply."""

    def heartbeat(self) -> bytes:
        """A data event that only keeps the connection alive. It may come before `Started`."""

    def error(self, error: CorralError) -> bytes:
        """The frames that end a stream which has failed."""


async def respond(
    request: Request, events: ReplyEvents, writer: ReplyWriter, *, stream: bool
) -> Response:
    """Sends a generated reply, as server-sent events or as one JSON body."""
    if stream:
        return ReplyStream(events, writer, request.app.state.settings.server.heartbeat)
    return json_response(await while_connected(request.receive, writer.whole(events)))


class ReplyStream(EventSourceResponse):
    """A streamed reply, with heartbeats whenever it is silent.

    It holds its headers until `Started` or the first heartbeat, so that a refusal gets its own
    status.
    """

    def __init__(self, events: ReplyEvents, writer: ReplyWriter, heartbeat: float) -> None:
        # Looking twice in each period keeps every silence shorter than one period.
        super().__init__((), ping=heartbeat / 2, ping_message_factory=lambda: _PING)  # type: ignore[arg-type, return-value]
        self._events = events
        self._writer = writer
        self._header_wait = heartbeat or None
        self._sent_data = False
        self._ended = False
        self._is_open = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_track(message: Message) -> None:
            if message.get("body") is _PING:
                message["body"] = self._beat()
            await send(message)
            self._is_open = message.get("more_body", message["type"] == "http.response.start")

        first = asyncio.ensure_future(anext(self._events))
        try:
            await while_connected(receive, asyncio.wait([first], timeout=self._header_wait))
            if first.done():
                first.result()
            self.body_iterator = self._frames(first, scope)
            await super().__call__(scope, receive, send_and_track)
        except asyncio.CancelledError:
            if self._is_open and not self._ended:
                await self._send_shutdown_error(send)
            raise
        finally:
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
            await self._events.aclose()
            # This response is part of a reference cycle, and a writer may hold the conversation.
            del self._writer

    async def _frames(
        self, first: asyncio.Future[ReplyEvent], scope: Scope
    ) -> AsyncGenerator[bytes, None]:
        render = self._writer.render
        try:
            if not first.done():
                yield self._writer.heartbeat()
            yield render(await first)
            async for event in self._events:
                if frames := render(event):
                    self._sent_data = True
                    # Nothing may follow the last event, however long its cleanup takes.
                    self._ended = isinstance(event, ReplyEnd)
                    yield frames
            self._ended = True
        except Exception as error:
            if not isinstance(error, CorralError):
                logger.exception("A stream failed")
            failure = error if isinstance(error, CorralError) else internal_error()
            record_route_error(scope, failure)
            drop_tracebacks(error)
            self._ended = True
            yield self._writer.error(failure)

    def _beat(self) -> bytes:
        sent_data, self._sent_data = self._sent_data, False
        return b"" if sent_data or self._ended else self._writer.heartbeat()

    async def _send_shutdown_error(self, send: Send) -> None:
        """Tells the client why its stream ends. Only shutdown cancels a response from outside."""
        last = send({"type": "http.response.body", "body": self._writer.error(shutdown_error())})
        await asyncio.gather(asyncio.wait_for(last, _LAST_EVENT_SECONDS), return_exceptions=True)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Awaits `work`, or cancels it and raises `ClientDisconnect`. The body must have been read."""
    lifetime = asyncio.timeout(None)
    watcher = asyncio.create_task(_expire_on_disconnect(receive, lifetime))
    try:
        async with lifetime:
            return await work
    except TimeoutError:
        if lifetime.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def _expire_on_disconnect(receive: Receive, lifetime: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    lifetime.reschedule(0)
