"""Delivers a reply, streamed or whole, and cancels its work as soon as the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, Protocol, TypeVar

import msgspec
from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from app.api.errors import drop_tracebacks, internal_error, record_route_error
from app.core.errors import CorralError, UnavailableError
from app.core.replies import ReplyEvent

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long a stream that is cut at shutdown may take to deliver its last event.
_FAREWELL_SECONDS = 1.0
_encode = msgspec.json.Encoder().encode

# Otherwise sse-starlette cuts every open stream on SIGTERM, instead of letting it drain.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


def frame(data: Any, event: str | None = None) -> bytes:
    line = b"data: %b\n\n" % _encode(data)
    return line if event is None else b"event: %b\n%b" % (event.encode(), line)


class Renderer(Protocol):
    """One stream in one dialect. Each method returns any number of whole frames."""

    def render(self, event: ReplyEvent) -> bytes: ...

    def heartbeat(self) -> bytes:
        """A data event that says nothing. It may come before `Started`."""

    def error(self, error: CorralError) -> bytes: ...


class ReplyStream(EventSourceResponse):
    """Holds its headers until `Started` or the first heartbeat, so that refusals have a status."""

    def __init__(
        self, events: AsyncGenerator[ReplyEvent, None], renderer: Renderer, heartbeat: float
    ) -> None:
        # Looking twice in each period keeps every silence shorter than one period.
        super().__init__((), ping=heartbeat / 2, ping_message_factory=self._beat)  # type: ignore[arg-type]
        self._events = events
        self._renderer = renderer
        self._patience = heartbeat or None
        self._spoke = False
        self._ended = False
        self._is_open = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_track(message: Message) -> None:
            await send(message)
            self._is_open = message.get("more_body", message["type"] == "http.response.start")

        first = asyncio.ensure_future(anext(self._events))
        try:
            await while_connected(receive, asyncio.wait([first], timeout=self._patience))
            if first.done():
                first.result()
            self.body_iterator = self._frames(first, scope)
            await super().__call__(scope, receive, send_and_track)
        except asyncio.CancelledError:
            if self._is_open and not self._ended:
                await self._say_farewell(send)
            raise
        finally:
            first.cancel()
            await asyncio.gather(first, return_exceptions=True)
            await self._events.aclose()
            # This response is part of a cycle, and the renderer holds the request's body.
            del self._renderer

    async def _frames(
        self, first: asyncio.Future[ReplyEvent], scope: Scope
    ) -> AsyncGenerator[bytes, None]:
        render = self._renderer.render
        try:
            if not first.done():
                yield self._renderer.heartbeat()
            yield render(await first)
            async for event in self._events:
                if frames := render(event):
                    self._spoke = True
                    yield frames
            self._ended = True
        except Exception as error:
            if not isinstance(error, CorralError):
                logger.exception("A stream failed")
            failure = error if isinstance(error, CorralError) else internal_error()
            record_route_error(scope, failure)
            drop_tracebacks(error)
            self._ended = True
            yield self._renderer.error(failure)

    def _beat(self) -> bytes:
        spoke, self._spoke = self._spoke, False
        return b"" if spoke or self._ended else self._renderer.heartbeat()

    async def _say_farewell(self, send: Send) -> None:
        """Only shutdown cancels a response from outside."""
        error = UnavailableError("The server shut down before the reply was complete.")
        last = send({"type": "http.response.body", "body": self._renderer.error(error)})
        await asyncio.gather(asyncio.wait_for(last, _FAREWELL_SECONDS), return_exceptions=True)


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
