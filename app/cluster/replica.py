"""One ordinary server, whose requests come as Ray calls instead of from a socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from ray import serve
from starlette.types import Message, Scope

from app.cli.logs import configure_logging
from app.config.settings import Settings
from app.main import create_app

_HELD = ("downloading", "loading", "ready")


class Replica:
    """Runs the whole app and its pool inside a Ray actor."""

    # Ray awaits the constructor, and sends no requests until the preloads have ended.
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._lifetime = AsyncExitStack()
        configure_logging(settings.server.log_level, settings.server.log_format)
        # Ray owns the port, so nothing may rely on it being on loopback.
        server = settings.server.model_copy(update={"host": "0.0.0.0"})
        self._app = create_app(settings.model_copy(update={"server": server}))
        await self._lifetime.enter_async_context(self._app.router.lifespan_context(self._app))
        await self._app.state.pool.started()

    async def __del__(self) -> None:
        await self._lifetime.aclose()

    async def record_routing_stats(self) -> dict[str, list[str]]:
        """Ray polls this, and hands the answer to every router."""
        statuses = self._app.state.pool.statuses()
        return {"models": [status.id for status in statuses if status.state in _HELD]}

    async def stream(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Yield the response's ASGI messages.

        Each yield costs a Ray object, so all the messages that are waiting go in one list.
        """
        unread: list[Message] = [{"type": "http.request", "body": body}]
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        gone = asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await gone.wait()
            return {"type": "http.disconnect"}

        handler = asyncio.create_task(self._app(scope, receive, sent.put))
        handler.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while not (handler.done() and sent.empty()):
                waiting = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if messages := [message for message in waiting if message]:
                    yield messages
        finally:
            # The app sees a cancelled call as a client that left, and frees what it held.
            gone.set()
            await handler

    async def fetch(self, scope: Scope) -> tuple[str, int, bytes]:
        """Answer a bodiless request with this replica's name, the status and the whole reply."""
        start, *rest = [message async for batch in self.stream(scope, b"") for message in batch]
        body = b"".join(message.get("body", b"") for message in rest)
        return serve.get_replica_context().replica_id.unique_id, start["status"], body
