"""Decides whether a request reaches its route. Its body is read only after that."""

import asyncio
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.errors import drop_tracebacks, error_response_to, record_error, shutdown_error
from app.api.middleware.json_body import read_json_body
from app.api.middleware.keys import PROBES, Keyring
from app.api.middleware.limiter import RequestLimiter
from app.api.middleware.origins import OriginPolicy
from app.api.middleware.paths import route_path
from app.api.middleware.start_queue import Pacer
from app.api.refused import refuse_unserved
from app.config.settings import Settings
from app.core.errors import CorralError
from app.core.fair_executor import current_tenant
from app.metrics.registry import Metrics


class AdmissionMiddleware:
    """Checks a request's origin, its key and the key's limits, then reads its body."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        keyring: Keyring,
        limiter: RequestLimiter,
        metrics: Metrics,
    ) -> None:
        self._app = app
        self._keyring = keyring
        self._limiter = limiter
        self._metrics = metrics
        self._pacer = Pacer()
        self._origins = OriginPolicy(settings.server)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            await self._pass(scope, receive, send)
        except asyncio.CancelledError:
            # Shutdown cancels what stopping the workers did not end: uploads and stalled readers.
            if not self._limiter.draining:
                raise
            cut = shutdown_error()
            if scope["state"]["caller"].record.status is None:
                await self._refuse(cut, scope, receive, send)
            else:
                record_error(scope, cut)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as admission:
            try:
                caller = await self._identify_in_turn(scope)
                admission.callback(current_tenant.reset, current_tenant.set(caller))
                refuse_unserved(scope["method"], route_path(scope))
                if _brings_work(scope):
                    charge = admission.enter_context(self._limiter.admit(caller))
                    # A file is not JSON, and its route writes it to disk as it arrives.
                    if route_path(scope) != "/v1/files":
                        receive = await read_json_body(scope, receive, self._limiter.limits, charge)
            except ClientDisconnect:
                return
            except CorralError as error:
                await self._refuse(error, scope, receive, send)
            else:
                await self._app(scope, receive, send)

    async def _refuse(self, error: CorralError, scope: Scope, receive: Receive, send: Send) -> None:
        drop_tracebacks(error)
        record_error(scope, error)
        self._metrics.rejected(None, error.code or "invalid")
        await error_response_to(scope, error)(scope, receive, send)

    async def _identify_in_turn(self, scope: Scope) -> str:
        """Refusals wait their turn as well, or clients that retry at once would fill the loop."""
        try:
            name = await self._identify(scope)
        except CorralError:
            await self._pacer.wait("refused", 0)
            raise
        if scope["method"] == "POST":
            await self._pacer.wait(
                f"POST {name}", int(Headers(scope=scope).get("content-length", 0))
            )
        elif route_path(scope) not in PROBES:
            await self._pacer.wait(f"GET {name}", 0)
        return name

    async def _identify(self, scope: Scope) -> str:
        path, headers = route_path(scope), Headers(scope=scope)
        # Public paths are public only for reading, or anyone could make the server hold a body.
        only_reads = scope["method"] in ("GET", "HEAD")
        is_probe = only_reads and path in PROBES
        caller = await self._keyring.identify(
            scope["state"]["caller"], headers, may_wait=not is_probe
        )
        if not self._keyring.requires_key and not is_probe:
            self._origins.check(headers)
        self._keyring.authorize(caller, path, headers, only_reads=only_reads)
        scope["state"]["caller"] = caller
        return caller.name


def _brings_work(scope: Scope) -> bool:
    """Only these have their bodies read and limited, so scrapes outlast floods and drains."""
    return scope["method"] == "POST" or route_path(scope) == "/api/delete"
