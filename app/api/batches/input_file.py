"""Reads a batch's requests one at a time, and finds the order in which they are cheapest."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import webencodings
from msgspec import Raw, Struct

from app.api.bodies import as_batch
from app.api.middleware.json_body import check_shape
from app.api.routing import decode_json
from app.config.settings import Limits
from app.core.errors import CorralError, InvalidRequestError, TooLargeError

MOST_REQUESTS = 50_000
# Empty lines count too, or a file of nothing else would take minutes to read.
_MOST_LINES = 4 * MOST_REQUESTS
_LONGEST_NAME = 512
# The room that a line has beside its body.
_ENVELOPE_BYTES = 8192
# A body of this size takes about as much of the front's memory as one open sequence does.
_BYTES_PER_SEQUENCE = 32_768
# What a prompt is made of, in the order that templates write it.
_PROMPT_FIELDS = ("cache_salt", "tools", "instructions", "messages", "input", "prompt")
_BLOCK_BYTES = 64
_NULL = Raw(b"null")
_NAME = msgspec.json.Decoder(str | int)


class Line(NamedTuple):
    """What is kept of a request until its turn comes."""

    number: int
    position: int
    model: str | None
    # Its choices or inputs, or more if its body is large.
    sequences: int
    # An earlier line has its `custom_id`.
    is_repeat: bool


class LineRequest(NamedTuple):
    """A line as it was read. If it has an error, it has no body."""

    custom_id: str | int | None
    body: bytes = b""
    model: str | None = None
    error: CorralError | None = None


# Neither builds what it does not need, since a line's shape has not been checked yet.
class _Envelope(Struct):
    custom_id: Raw = _NULL
    method: str = "POST"
    url: str | None = None
    body: Raw = _NULL


class _Heading(Struct):
    model: Raw = _NULL
    stream: Raw = _NULL


class InputFile:
    """A file of JSON lines, as any system saves it. Its methods block."""

    def __init__(self, path: Path, endpoint: str, limits: Limits) -> None:
        # Lines are read out of order, so only the file's start can go through the decoder.
        with path.open("rb") as file:
            _, encoding = webencodings.decode(file.read(4), webencodings.UTF8)
        # Bytes that are not UTF-8 must reach their line, so that it fails alone.
        self._file = path.open(encoding=encoding.name, errors="surrogateescape")
        self._endpoint = endpoint
        self._limits = limits
        # A read that was cancelled goes on in its thread.
        self._reading = threading.Lock()

    def close(self) -> None:
        self._file.close()

    def survey(self) -> tuple[int, set[str | None]]:
        """Counts the requests and names their models, or refuses the whole file."""
        total, models = 0, set()
        try:
            for _, _, request in self.requests():
                total += 1
                if not request.error:
                    models.add(request.model)
                if total > MOST_REQUESTS:
                    raise _too_long(MOST_REQUESTS, "requests")
        except UnicodeError:
            raise _refusal("The input file is not text. Upload JSON lines, as UTF-8.") from None
        if not total:
            raise _refusal("The input file is empty. Write one request on each line.", "empty_file")
        return total, models

    def plan(self) -> list[Line]:
        """Every request, with those whose prompts begin alike next to each other."""
        keyed, ids = [], set()
        for number, position, request in self.requests():
            prefix, sequences = self._measure(request.body)
            mark = hash(repr(request.custom_id))
            keyed.append((prefix, Line(number, position, request.model, sequences, mark in ids)))
            ids.add(mark)
        return [line for _, line in sorted(keyed, key=itemgetter(0))]

    def read(self, line: Line) -> LineRequest:
        with self._reading:
            self._file.seek(line.position)
            request = self._parse(self._next_line())
        if line.is_repeat and not request.error:
            message = "An earlier line has the same 'custom_id'. Give each its own."
            return _bad(request.custom_id, message, "duplicate_custom_id", "custom_id")
        return request

    def requests(self) -> Iterator[tuple[int, int, LineRequest]]:
        """Each with its line's number and position, in the order of the file."""
        for number in count(1):
            position = self._file.tell()
            if not (text := self._next_line()):
                return
            if number > _MOST_LINES:
                raise _too_long(_MOST_LINES, "lines, empty ones included")
            if text.strip("\ufeff \t\n"):
                yield number, position, self._parse(text)

    def _next_line(self) -> str:
        """A line that is too long is cut to just past the limit."""
        rest = text = self._file.readline(self._limits.body_size + _ENVELOPE_BYTES + 1)
        while rest and not rest.endswith("\n"):
            rest = self._file.readline(2**20)
        return text

    def _parse(self, text: str) -> LineRequest:
        if len(text) > (limit := self._limits.body_size) + _ENVELOPE_BYTES:
            error = TooLargeError(f"It is larger than {limit:,} bytes (limits.body_size).")
            return LineRequest(None, error=error)
        try:
            # Files that were joined each bring their byte-order mark.
            line = decode_json(text.lstrip("\ufeff").encode(errors="surrogateescape"), _Envelope)
            return self._check(line)
        except InvalidRequestError as error:
            return _bad(None, error.message, "invalid_json_line")
        except (UnicodeError, RecursionError):
            return _bad(None, "It is not UTF-8, or is nested too deeply.", "invalid_json_line")

    def _check(self, line: _Envelope) -> LineRequest:
        if (custom_id := _name(line.custom_id)) is None:
            message = f"It needs a 'custom_id', of at most {_LONGEST_NAME} characters."
            return _bad(None, message, "invalid_custom_id", "custom_id")
        if line.method.upper() != "POST":
            return _bad(custom_id, "Its 'method' must be POST.", "invalid_method", "method")
        if line.url not in (None, self._endpoint, self._endpoint.removeprefix("/v1")):
            message = f"Its 'url' must be the batch's endpoint, {self._endpoint}."
            return _bad(custom_id, message, "invalid_url", "url")
        if not (body := bytes(line.body)).startswith(b"{"):
            return _bad(custom_id, "It needs a 'body' that is an object.", "invalid_body", "body")
        heading = decode_json(body, _Heading)
        if bytes(heading.stream) not in (b"null", b"false"):
            message = "'stream' is not supported in a batch. Leave it out."
            return _bad(custom_id, message, "unsupported_parameter", "stream")
        model = _name(heading.model)
        return LineRequest(custom_id, body, None if model is None else str(model))

    def _measure(self, body: bytes) -> tuple[bytes, int]:
        """A key that sorts like the body's prompt, and its `Line.sequences`.

        The key has one byte for each block of the prompt, so that all the keys fit in memory.
        """
        fields: dict[str, Any] = {}
        # A body that cannot be read is for its route to refuse.
        with suppress(CorralError, UnicodeError):
            check_shape(body, self._limits)
            fields = decode_json(body)
        prompt = msgspec.json.encode([fields.get(name) for name in _PROMPT_FIELDS], order="sorted")
        blocks = (prompt[at : at + _BLOCK_BYTES] for at in range(0, len(prompt), _BLOCK_BYTES))
        inputs = fields.get("input" if self._endpoint == "/v1/embeddings" else "prompt")
        sequences = len(as_batch(inputs)) if isinstance(inputs, list) else 1
        if isinstance(choices := fields.get("n"), int):
            sequences *= choices
        key = bytes(zlib.crc32(block) & 0xFF for block in blocks)
        return key, max(sequences, len(body) // _BYTES_PER_SEQUENCE, 1)


def _name(raw: Raw) -> str | int | None:
    with suppress(msgspec.DecodeError, UnicodeError):
        given: str | int = _NAME.decode(raw)
        return given if 0 < len(str(given)) <= _LONGEST_NAME else None
    return None


def _bad(
    custom_id: str | int | None, message: str, code: str, param: str | None = None
) -> LineRequest:
    return LineRequest(custom_id, error=InvalidRequestError(message, param=param, code=code))


def _refusal(message: str, code: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(message, param="input_file_id", code=code)


def _too_long(limit: int, what: str) -> InvalidRequestError:
    message = f"The input file has more than {limit:,} {what}. Split it into several batches."
    return _refusal(message, "limit_exceeded")
