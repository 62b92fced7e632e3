"""Errors as statuses, headers and each dialect's envelope."""

import math
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Scope
from typing_extensions import TypedDict

from app.api.anthropic import errors as anthropic
from app.api.validation import explain
from app.core.errors import (
    CorralError,
    ForbiddenError,
    InvalidRequestError,
    ModelLoadError,
    NotFoundError,
    OverloadedError,
    TooLargeError,
    TransientError,
    UnauthorizedError,
    UnavailableError,
    UploadTimeoutError,
)

_STATUSES: dict[type, int] = {
    InvalidRequestError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    UploadTimeoutError: 408,
    TooLargeError: 413,
    OverloadedError: 429,
    CorralError: 500,
    UnavailableError: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# OpenAI's SDKs give up at once on a longer Retry-After.
_LONGEST_RETRY_SECONDS = 120
# nginx's status for a client that left. Only the log ever sees it.
_CLIENT_CLOSED = 499


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(TypedDict):
    error: ErrorDetail


def status_of(error: CorralError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def envelope(error: CorralError, status: int) -> ErrorEnvelope:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: CorralError, path: str, status: int | None = None) -> Response:
    status = status or status_of(error)
    wrap = anthropic.envelope if "/v1/messages" in path else envelope
    return JSONResponse(wrap(error, status), status, _headers(error))


def _headers(error: CorralError) -> Mapping[str, str]:
    if isinstance(error, TransientError):
        seconds = min(max(math.ceil(error.retry_after), 1), _LONGEST_RETRY_SECONDS)
        return {"retry-after": str(seconds)}
    if isinstance(error, ModelLoadError):
        return {"x-should-retry": "false"}
    if isinstance(error, UnauthorizedError):
        return {"www-authenticate": "Bearer"}
    return {}


def internal_error() -> CorralError:
    return CorralError("The server failed unexpectedly. Its log has the cause.", code="internal")


def record_error(scope: Scope, error: CorralError) -> None:
    """Notes the error's code for the request's log line."""
    scope["state"]["caller"].record.error = error.code or "invalid_request"


def record_route_error(scope: Scope, error: CorralError) -> None:
    record_error(scope, error)
    record = scope["state"]["caller"].record
    # The pool counts its own refusals, and whatever happens once a job exists.
    if record.usage is None and isinstance(error, (InvalidRequestError, NotFoundError)):
        scope["app"].state.metrics.rejected(record.model, error.code)


def install(app: FastAPI) -> None:
    for expected in (CorralError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(expected, _on_expected)
    app.add_exception_handler(Exception, _on_bug)


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames form cycles that keep a whole request in memory until a full collection."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _respond(request: Request, error: CorralError, status: int | None = None) -> Response:
    record_route_error(request.scope, error)
    return error_response(error, request.scope["path"], status)


async def _on_expected(request: Request, error: Exception) -> Response:
    drop_tracebacks(error)
    match error:
        # FastAPI wraps whatever is raised while it reads a body.
        case (CorralError() as ours) | HTTPException(__cause__=CorralError() as ours):
            return _respond(request, ours)
        case RequestValidationError():
            # FastAPI starts each location with "body".
            errors = [{**each, "loc": each["loc"][1:]} for each in error.errors()]
            return _respond(request, explain(errors, error.body))
        case HTTPException():
            return _on_wrong_route(request, error)
    return Response(status_code=_CLIENT_CLOSED)


def _on_wrong_route(request: Request, refusal: HTTPException) -> Response:
    message = f"{refusal.detail}: {request.method} {request.scope['path']}. See /docs for routes."
    kind = NotFoundError if refusal.status_code == 404 else InvalidRequestError
    response = _respond(request, kind(message), refusal.status_code)
    response.headers.update(refusal.headers or {})
    return response


async def _on_bug(request: Request, _error: Exception) -> Response:
    # Starlette raises the error again afterwards, which logs its traceback.
    return error_response(internal_error(), request.scope["path"])
