"""Anthropic's error envelope."""

from typing import Any

from app.core.errors import ContextOverflowError, CorralError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def envelope(error: CorralError, status: int) -> dict[str, Any]:
    message = error.message
    if isinstance(error, ContextOverflowError):
        # Anthropic's errors have no code, so its clients look for this phrase.
        message = f"prompt is too long. {message}"
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
