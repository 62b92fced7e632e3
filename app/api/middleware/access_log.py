"""Gives each response its id and its caveats, and logs one line when it has ended."""

import logging
import re
import uuid
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.errors import CLIENT_CLOSED
from app.api.middleware.paths import POLLED, is_marked, route_path
from app.api.request_list import RequestList, phase_milliseconds
from app.api.tracing import export
from app.core.caller import Caller, Caveat, RequestRecord

logger = logging.getLogger("corral.access")

# A client's own id is kept, so that a proxy's log and ours can be joined.
_CLIENT_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_LONGEST_PATH = 200


class AccessLog:
    """Creates each request's `Caller`, and later reads the headers and the log line from it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _CLIENT_ID.fullmatch(offered) else f"req_{uuid.uuid4().hex}"
        caller = scope.setdefault("state", {})["caller"] = Caller(request_id=request_id)
        requests: RequestList = scope["app"].state.requests
        is_delivered = False

        async def send_with_headers(message: Message) -> None:
            nonlocal is_delivered
            if message["type"] == "http.response.start":
                caller.record.status = message["status"]
                added = {"x-request-id": request_id, **caller.caveats.headers()}
                if scope["state"]["caller"].background:
                    added["x-service-tier"] = "flex"
                # A retry on the same connection would reach this server again.
                if scope["app"].state.limiter.draining:
                    added["connection"] = "close"
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update(added)
            elif not message.get("more_body"):
                is_delivered = True
            await send(message)

        requests.begin(scope)
        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            requests.end(scope, is_delivered=is_delivered)
            log_request(scope)


def _trace(scope: Scope, status: int) -> str | None:
    """The id of the request's trace, if this server or the client has given it one."""
    provider = scope["app"].state.tracing
    if provider and scope["method"] == "POST" and not is_marked(scope, POLLED):
        return export(provider, scope, status)
    parent = _TRACEPARENT.match(Headers(scope=scope).get("traceparent", ""))
    return parent[1] if parent else None


def log_request(scope: Scope) -> None:
    """Gives a request that has ended its log line and its span."""
    caller: Caller = scope["state"]["caller"]
    status = caller.record.status or CLIENT_CLOSED
    trace_id = _trace(scope, status)
    level = (
        logging.DEBUG if is_marked(scope, POLLED) and status in (200, 304, 503) else logging.INFO
    )
    if not logger.isEnabledFor(level):
        return
    fields = {
        "id": caller.request_id,
        "trace_id": trace_id,
        "method": scope["method"],
        # Never the query, where a client may have put its key.
        "path": route_path(scope)[:_LONGEST_PATH],
        "status": status,
        "client": scope["client"][0] if scope.get("client") else None,
        "caller": caller.name,
        "batch": caller.batch,
        "service_tier": "flex" if caller.background else None,
        "truncated": caller.caveats.headers().get(Caveat.TRUNCATED.header),
        **_describe(caller.record),
    }
    known = {name: value for name, value in fields.items() if value is not None}
    logger.log(level, "request", extra={"fields": known})


def _describe(record: RequestRecord) -> dict[str, Any]:
    usage, times = record.usage, phase_milliseconds(record)
    total = times.pop("total_ms")
    miss = record.cache_miss
    return {
        "model": record.model,
        "error": record.error,
        "finish_reason": record.finish_reason,
        "prompt_tokens": usage and usage.prompt_tokens,
        "cached_tokens": usage and usage.cached_tokens,
        "cache_miss": miss and miss.cause,
        "cache_miss_position": miss and miss.position,
        "cache_miss_message": miss and miss.message,
        "generated_tokens": usage and usage.generated_tokens,
        **(times if record.model else {}),
        "first_token_ms": _milliseconds(record.first_token),
        "total_ms": total,
    }


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
