"""Reads the form of `POST /v1/files` straight into the state folder, so in flat memory."""

import asyncio
import os
from collections.abc import Callable
from typing import IO

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.api.middleware.json_body import body_parts
from app.config.settings import Limits
from app.core.errors import InvalidRequestError, TooLargeError

# The room for all of a form but its file.
_FORM_BYTES = 2**16
_HOW = "Send multipart/form-data with one 'file' and its 'purpose', as `curl -F` does."


class Upload:
    """A form's fields, and the name and size of its file, which is written to `target`."""

    def __init__(self, target: IO[bytes]) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None
        self.size = 0
        self._target = target
        self._header = self._disposition = b""
        self._field = ""
        self._is_whole = False

    async def read(self, request: Request, limits: Limits, charge: Callable[[int], None]) -> None:
        """`charge` is told the size of each part of the file."""
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequestError(f"The body is not a form. {_HOW}")
        too_large = f"The file is larger than {limits.file_size:,} bytes (limits.file_size)."
        parts = body_parts(request, limits.file_size + _FORM_BYTES, too_large, limits)
        received = 0
        try:
            parser = self._parser(options[b"boundary"])
            async for part in parts:
                before, received = self.size, received + len(part)
                await asyncio.to_thread(parser.write, part)
                if self.size > limits.file_size:
                    raise TooLargeError(too_large)
                if received - self.size > _FORM_BYTES:
                    raise TooLargeError(f"The form's other fields are too large. {_HOW}")
                charge(self.size - before)
        except FormParserError:
            self._is_whole = False
        if not self._is_whole:
            raise InvalidRequestError(f"The form is malformed, or was cut short. {_HOW}")
        if self.filename is None:
            raise InvalidRequestError(f"The form has no file. {_HOW}", param="file")
        self._target.flush()
        await asyncio.to_thread(os.fsync, self._target.fileno())

    def _parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = self._header[len(name) :]
        self._header = b""

    def _on_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._field = options.get(b"name", b"").decode(errors="replace")
        if self._field != "file":
            self.fields[self._field] = b""
        elif self.filename is not None:
            raise InvalidRequestError(f"The form has several files. {_HOW}", param="file")
        elif b"filename" in options:
            self.filename = options[b"filename"].decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._field != "file":
            self.fields[self._field] += data[start:end]
        elif self.filename is not None:
            self.size += self._target.write(data[start:end])

    def _on_end(self) -> None:
        self._is_whole = True
