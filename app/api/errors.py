"""Turns a `CorralError` into a status, headers and the envelope of the route's dialect."""

import math
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Scope
from typing_extensions import TypedDict

from app.api.middleware.paths import route_path
from app.core.errors import (
    BudgetSpentError,
    ContextOverflowError,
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
from app.service.quota import QuotaError

_STATUSES: dict[type, int] = {
    InvalidRequestError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    UploadTimeoutError: 408,
    TooLargeError: 413,
    OverloadedError: 429,
    BudgetSpentError: 429,
    CorralError: 500,
    UnavailableError: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_LLAMA_SERVER_PATHS = (b"/completion", b"/completions", b"/infill")
# OpenAI's SDKs give up at once on a longer Retry-After.
_LONGEST_RETRY_SECONDS = 120
# nginx's status for a client that left. Only the log ever sees it.
CLIENT_CLOSED = 499


class ErrorDetail(TypedDict):
    """What went wrong. `param` names the request field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(TypedDict):
    """The body of an error response."""

    error: ErrorDetail


def status_of(error: CorralError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def openai_envelope(error: CorralError, status: int) -> ErrorEnvelope:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_envelope(error: CorralError, status: int, request_id: str | None) -> dict[str, Any]:
    message = error.message
    if isinstance(error, ContextOverflowError):
        # Anthropic's errors have no code, so its clients look for this phrase.
        message = f"prompt is too long. {message}"
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id}


def ollama_envelope(error: CorralError) -> dict[str, str]:
    return {"error": error.message}


def llama_server_envelope(error: CorralError, status: int) -> dict[str, Any]:
    """OpenAI's, except that llama-server's clients know an overflow by its type."""
    detail: dict[str, Any] = {**openai_envelope(error, status)["error"]}
    if isinstance(error, ContextOverflowError):
        detail["type"] = "exceed_context_size_error"
        detail |= zip(("n_ctx", "n_prompt_tokens"), error.sizes or (), strict=False)
    return {"error": detail}


def error_response(
    error: CorralError,
    path: str,
    status: int | None = None,
    request_id: str | None = None,
    *,
    is_openai: bool = True,
) -> Response:
    status = status or status_of(error)
    if path.startswith("/api/"):
        return JSONResponse(ollama_envelope(error), status, _headers(error))
    if "/v1/messages" in path:
        return JSONResponse(anthropic_envelope(error, status, request_id), status, _headers(error))
    envelope = openai_envelope if is_openai else llama_server_envelope
    return JSONResponse(envelope(error, status), status, _headers(error))


def error_response_to(scope: Scope, error: CorralError, status: int | None = None) -> Response:
    # Only `raw_path` shows whether the client left out `/v1`, as llama-server's do.
    is_openai = (
        not scope.get("raw_path", b"").endswith(_LLAMA_SERVER_PATHS) or b"/v1/" in scope["raw_path"]
    )
    request_id = scope["state"]["caller"].request_id
    return error_response(error, route_path(scope), status, request_id, is_openai=is_openai)


def _headers(error: CorralError) -> Mapping[str, str]:
    if isinstance(error, BudgetSpentError):
        return {"retry-after": str(math.ceil(error.retry_after)), "x-should-retry": "false"}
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


def shutdown_error() -> CorralError:
    return UnavailableError("The server shut down before the reply was complete.")


def record_error(scope: Scope, error: CorralError) -> None:
    """Notes the error's code for the request's log line."""
    scope["state"]["caller"].record.error = error.code or "invalid_request"


def record_route_error(scope: Scope, error: CorralError) -> None:
    """Notes an error for the log, and counts it as a rejection if it never reached a worker."""
    record_error(scope, error)
    record = scope["state"]["caller"].record
    # The pool counts its own refusals, and whatever happens once a job exists.
    refusals = InvalidRequestError, NotFoundError, ForbiddenError, QuotaError, BudgetSpentError
    if record.usage is None and isinstance(error, refusals):
        scope["app"].state.metrics.rejected(record.model, error.code)


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees a failed request's memory now.

    A traceback's frames form cycles, which would keep the whole request until a full collection.
    """
    while error:
        error.__traceback__ = None
        error = error.__context__
