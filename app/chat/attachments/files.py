"""Reads data URLs, and tells text files, images and PDFs from files that cannot be read."""

import base64
import hashlib
import re
from urllib.parse import unquote, unquote_to_bytes

from app.core.requests import File, ImageUrl, Pdf, Unreadable
from app.core.text import decode_text

_PDF_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    """Raises `ValueError` for bad base64."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(payload)
    # Senders wrap lines, drop the padding and use the URL-safe alphabet.
    compact = "".join(unquote(payload).split()).rstrip("=")
    return base64.b64decode(compact + "=" * (-len(compact) % 4), b"-_", validate=True)


def read_file(file: File) -> str | ImageUrl | Pdf | Unreadable:
    url = file.data if is_data_url(file.data) else f"data:;base64,{file.data}"
    header = url.partition(",")[0].lower()
    if header.startswith("data:image/") and not header.startswith("data:image/svg"):
        return ImageUrl(url, is_history=file.is_history)

    def unreadable(kind: str, problem: str) -> Unreadable:
        return Unreadable(kind, file.param, problem, is_history=file.is_history)

    try:
        data = read_data_url(url)
    except ValueError:
        return unreadable("file", "does not hold valid base64. Send a data URL")
    if header.startswith("data:application/pdf") or _PDF_START.match(data):
        digest = hashlib.sha256(data).digest()
        return Pdf(data, digest, file.name, file.param, is_history=file.is_history)
    text = decode_text(data, header, errors="replace")
    # Clients label source code with all kinds of types, so the content decides.
    if "\0" in text and not header.startswith("data:text/"):
        return unreadable("file", "is not a text file. Send text, a PDF, or an image with its type")
    return f"File: {file.name}\n{text}" if file.name else text
