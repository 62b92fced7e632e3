"""Hands a line's body to the route that serves it over HTTP, so that it gets the same reply."""

import asyncio
import logging
from typing import NamedTuple

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from starlette.datastructures import Headers
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import Message, Scope

from app.api.errors import error_response, internal_error, record_error
from app.api.middleware.access_log import log_request
from app.api.middleware.json_body import read_json_body
from app.core.caller import Caller
from app.core.errors import CorralError

logger = logging.getLogger(__name__)


class Reply(NamedTuple):
    """What a client would have received."""

    status: int
    headers: Headers
    body: bytes


class Dispatcher:
    """The app's routes without its admission, so that a line takes none of its key's places."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._routes = ExceptionMiddleware(
            AsyncExitStackMiddleware(app.router),
            {kind: each for kind, each in app.exception_handlers.items() if kind is not Exception},
        )

    async def post(self, path: str, body: bytes, caller: Caller) -> Reply:
        scope: Scope = {
            "type": "http", "method": "POST", "path": path, "query_string": b"", "headers": [],
            "app": self._app, "state": {"caller": caller, "route": None},
        }  # fmt: skip
        self._app.state.requests.begin(scope)
        try:
            reply = await self._answer(scope, body)
            caller.record.status = reply.status
            return reply
        except asyncio.CancelledError:
            # Its work may have ended, with only its reply left to write.
            caller.record.settle(False)
            raise
        finally:
            self._app.state.requests.end(scope, is_delivered=True)
            log_request(scope)

    async def _answer(self, scope: Scope, body: bytes) -> Reply:
        # Once the body has been taken, a route waits on this queue for a disconnect.
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            limits = self._app.state.settings.limits
            receive = await read_json_body(scope, incoming.get, limits, lambda _: None)
            await self._routes(scope, receive, send)
        except Exception as error:
            if not isinstance(error, CorralError):
                logger.exception("A batch's line failed")
            failure = error if isinstance(error, CorralError) else internal_error()
            record_error(scope, failure)
            response = error_response(failure, scope["path"])
            return Reply(response.status_code, response.headers, bytes(response.body))
        start, *parts = sent
        content = b"".join(part.get("body", b"") for part in parts)
        return Reply(start["status"], Headers(raw=start["headers"]), content)
