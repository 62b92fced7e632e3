"""Reads a request's body within its limits, and hands it on as plain UTF-8 JSON."""

import re
from array import array
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from app.config.settings import Limits
from app.core.errors import InvalidRequestError, TooLargeError
from app.core.text import decode_text

_CHARSET = re.compile(r'charset="?(iso-8859-1|latin-?1|windows-1252)\b', re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
# As signed bytes: one level in, and one level out.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_SCAN_BYTES = 2**16


async def read_json_body(scope: Scope, receive: Receive, limits: Limits) -> Receive:
    """Returns the `receive` that the route should use."""
    request = Request(scope, receive)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidRequestError("Compressed bodies are not supported. Send no Content-Encoding.")
    body = _as_utf8(await _read(request, limits.body_size), request.headers)
    check_shape(body, limits)
    # `curl -d` labels everything as a form. The origin policy has refused real forms by now.
    others = [header for header in scope["headers"] if header[0] != b"content-type"]
    scope["headers"] = [*others, (b"content-type", b"application/json")]
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _read(request: Request, limit: int) -> bytes:
    refusal = f"The request body is larger than {limit:,} bytes (limits.body_size)."
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLargeError(refusal)
    # A chunked body declares no length, so it is measured as it arrives.
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise TooLargeError(refusal)
    return bytes(body)


def _as_utf8(body: bytes, headers: Headers) -> bytes:
    if body.isascii() and b"\0" not in body[:4]:
        return body
    try:
        return decode_text(body).encode()
    except UnicodeError:
        # Windows PowerShell sends this. It is believed only when declared, never guessed.
        if _CHARSET.search(headers.get("content-type", "")):
            return body.decode("cp1252", errors="replace").encode()
        raise InvalidRequestError(
            "The request body is not UTF-8. Save or send it as UTF-8.", code="invalid_json"
        ) from None


def check_shape(body: bytes, limits: Limits) -> None:
    """Runs before parsing, where depth costs stack and two bytes can become a hundred."""
    # With these escapes gone, every quote opens or closes a string.
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth = values = in_string = 0
    for start in range(0, len(marks), _SCAN_BYTES):
        parts = marks[start : start + _SCAN_BYTES].split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        steps = array("b", outside.translate(_STEPS, b","))
        if max(accumulate(steps, initial=depth)) > limits.json_depth:
            raise InvalidRequestError(
                f"The body is nested more than {limits.json_depth} deep (limits.json_depth).",
                code="invalid_json",
            )
        depth += sum(steps)
        # Each value follows a comma or an opening bracket.
        values += outside.count(b",") + steps.count(1)
        if values > limits.json_values:
            raise TooLargeError(
                f"The body has more than {limits.json_values:,} values (limits.json_values). "
                "Send less at once."
            )
        # The document has ended, and the parser refuses whatever follows it.
        if depth <= 0:
            return
