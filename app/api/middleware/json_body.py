"""Reads a request's body within its limits, and hands it on as plain UTF-8 JSON."""

import asyncio
import io
from array import array
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import accumulate

import webencodings
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from app.config.settings import Limits
from app.core.errors import InvalidRequestError, TooLargeError, UploadTimeoutError
from app.core.fairness import in_thread_if
from app.core.text import declared_encoding

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
# As signed bytes: one level in, and one level out.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# Work on a body goes in slices, so that the thread that does it keeps giving up the GIL.
_SCAN_BYTES = 2**16
# Once parsed and validated, an object or an array takes as much memory as this much text does.
_CONTAINER_BYTES = 192


async def read_json_body(
    scope: Scope, receive: Receive, limits: Limits, charge: Callable[[int], None]
) -> Receive:
    """Returns the `receive` that the route should use. `charge` is told each part's size."""
    request = Request(scope, receive)
    raw = await _read(request, limits, charge)
    is_large = len(raw) > _SCAN_BYTES
    body, containers = await in_thread_if(is_large, lambda: _vet(raw, request.headers, limits))
    charge(containers * _CONTAINER_BYTES)
    # `curl -d` labels everything as a form. The origin policy has refused real forms by now.
    others = [header for header in scope["headers"] if header[0] != b"content-type"]
    scope["headers"] = [*others, (b"content-type", b"application/json")]
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _read(request: Request, limits: Limits, charge: Callable[[int], None]) -> bytes:
    refusal = f"The request body is larger than {limits.body_size:,} bytes (limits.body_size)."
    body = io.BytesIO()
    async for part in body_parts(request, limits.body_size, refusal, limits):
        charge(len(part))
        body.write(part)
    return body.getvalue()


async def body_parts(
    request: Request, most: int, refusal: str, limits: Limits
) -> AsyncIterator[bytes]:
    """Any body as it arrives. One of more than `most` bytes is refused with these words."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidRequestError("Compressed bodies are not supported. Send no Content-Encoding.")
    if int(request.headers.get("content-length", 0)) > most:
        raise TooLargeError(refusal)
    # A chunked body declares no length, so it is measured as it arrives.
    size, chunks = 0, request.stream()
    while chunk := await _next_chunk(chunks, limits.upload_timeout):
        if (size := size + len(chunk)) > most:
            raise TooLargeError(refusal)
        yield chunk


async def _next_chunk(chunks: AsyncIterator[bytes], patience: float) -> bytes:
    """The next part of the body, which is empty at its end."""
    try:
        async with asyncio.timeout(patience):
            return await anext(chunks)
    except TimeoutError:
        raise UploadTimeoutError(
            f"The request body stopped arriving for {patience:g} s (limits.upload_timeout). "
            "Check its Content-Length, and send it again."
        ) from None


def _vet(raw: bytes, headers: Headers, limits: Limits) -> tuple[bytes, int]:
    body = _as_utf8(raw, headers)
    return body, check_shape(body, limits)


def _slices(body: bytes) -> Iterator[bytes]:
    return (body[start : start + _SCAN_BYTES] for start in range(0, len(body), _SCAN_BYTES))


def _as_utf8(body: bytes, headers: Headers) -> bytes:
    encoding, output = declared_encoding(headers.get("content-type", "")), io.BytesIO()
    try:
        texts, _ = webencodings.iter_decode(_slices(body), encoding, "strict")
        output.writelines(map(str.encode, texts))
        return output.getvalue()
    except UnicodeError:
        raise InvalidRequestError(
            "The request body is not UTF-8. Save or send it as UTF-8.", code="invalid_json"
        ) from None


def check_shape(body: bytes, limits: Limits) -> int:
    """Limits depth and the number of values before parsing, and counts the objects and arrays.

    In a parser, depth costs stack, and two bytes of input can become a hundred in memory.
    """
    depth = values = containers = in_string = 0
    for marks in _structure(body):
        parts = marks.split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        steps = array("b", outside.translate(_STEPS, b","))
        if max(accumulate(steps, initial=depth)) > limits.json_depth:
            raise InvalidRequestError(
                f"The body is nested more than {limits.json_depth} deep (limits.json_depth).",
                code="invalid_json",
            )
        depth += sum(steps)
        containers += steps.count(1)
        # Each value follows a comma or an opening bracket.
        values += outside.count(b",") + steps.count(1)
        if values > limits.json_values:
            raise TooLargeError(
                f"The body has more than {limits.json_values:,} values (limits.json_values). "
                "Send less at once."
            )
        # The document has ended, and the parser refuses whatever follows it.
        if values and depth <= 0:
            break
    return containers


def _structure(body: bytes) -> Iterator[bytes]:
    """Brackets, commas and the quotes that open or close a string, a slice at a time."""
    open_escape = b""
    for part in _slices(body):
        text = (open_escape + part).replace(b"\\\\", b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        yield text.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
