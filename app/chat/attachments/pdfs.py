"""Turns a PDF into the parts of a message: its text, and its scanned pages as images."""

import asyncio
import base64
import logging
import os
import subprocess
import time
from collections import OrderedDict

import msgspec

from app.chat.attachments.pdf_child import CPU_SECONDS, FEW_CHARACTERS, Page, Result
from app.core.children import CHILD_ENVIRONMENT, module_command
from app.core.fairness import FairExecutor
from app.core.requests import ImageUrl, Part, Pdf, Unreadable

logger = logging.getLogger(__name__)

# The child's own limit is on CPU time, of which a busy machine gives it only a share.
_SECONDS = 3 * CPU_SECONDS
_CACHE_BYTES = 64 * 2**20
_ENTRY_BYTES = 1024
_TOO_HARD = "is a PDF that is damaged, or takes too much time or memory. Send fewer pages, or text"

# Each waits for a child, which may take a gigabyte.
_threads = FairExecutor("pdfs", shared=2, most=4)
# The children's answers, kept because each turn sends its files again. Only the event loop uses it.
_cache: OrderedDict[tuple[bytes, int], bytes] = OrderedDict()


class PdfReader:
    """Reads one request's PDFs, which share a limit on time. `most_images` is 0 without vision."""

    def __init__(self, most_images: int) -> None:
        self._most_images = most_images
        self._seconds_left: float = _SECONDS

    async def read(self, pdf: Pdf) -> list[Part] | Unreadable:
        """A scanned page that cannot be shown comes as an `Unreadable` among the parts."""
        key = pdf.digest, self._most_images
        answer = _cache.get(key) or await self._ask_child(pdf.data)
        if not answer:
            problem = f"is a PDF that was not read in the {_SECONDS} s that a request's PDFs share"
            return _unreadable(pdf, f"{problem}. Send fewer at once")
        _remember(key, answer)
        return await asyncio.to_thread(_to_parts, pdf, answer)

    async def _ask_child(self, data: bytes) -> bytes | None:
        return await _threads.run(lambda: self._run(data)) if self._seconds_left > 0 else None

    def _run(self, data: bytes) -> bytes | None:
        started = time.monotonic()
        try:
            child = subprocess.run(
                module_command("app.chat.attachments.pdf_child", str(self._most_images)),
                input=data,
                capture_output=True,
                timeout=self._seconds_left,
                env=os.environ | CHILD_ENVIRONMENT,
                # Ctrl-C in a terminal is the front's to handle.
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            return None
        finally:
            self._seconds_left -= time.monotonic() - started
        if child.returncode:
            logger.warning(
                "A PDF's reader exited with %d: %r", child.returncode, child.stderr[-200:]
            )
        return msgspec.msgpack.encode(_TOO_HARD) if child.returncode else child.stdout


def _remember(key: tuple[bytes, int], answer: bytes) -> None:
    is_new = key not in _cache
    _cache[key] = answer
    _cache.move_to_end(key)
    excess = is_new and sum(len(each) + _ENTRY_BYTES for each in _cache.values()) - _CACHE_BYTES
    while excess > 0:
        excess -= len(_cache.popitem(last=False)[1]) + _ENTRY_BYTES


def _to_parts(pdf: Pdf, answer: bytes) -> list[Part] | Unreadable:
    pages: list[Page] | str = msgspec.msgpack.decode(answer, type=Result)
    if isinstance(pages, str):
        return _unreadable(pdf, pages)
    unseen = any(page.is_scan and not page.jpeg for page in pages)
    if unseen and sum(map(len, {page.text for page in pages})) < FEW_CHARACTERS:
        return _unreadable(
            pdf,
            "is a scanned PDF with no text, and this model takes no images. "
            "Use a vision model, or add its text with OCR",
        )
    if not any(page.text or page.is_scan for page in pages):
        return _unreadable(pdf, "is a PDF whose pages are all blank or damaged. Check it")
    parts: list[Part] = []
    texts = [f"File: {pdf.name}"] if pdf.name else []
    for number, page in enumerate(pages, 1):
        texts.append(f"[Page {number}]\n{page.text}" if len(pages) > 1 else page.text)
        if page.is_scan:
            parts += ["\n\n".join(filter(None, texts)), _scan(pdf, page)]
            texts = []
    return [part for part in (*parts, "\n\n".join(texts)) if part]


def _scan(pdf: Pdf, page: Page) -> Part:
    if not page.jpeg:
        return Unreadable("scan", pdf.param, "", is_history=True)
    url = f"data:image/jpeg;base64,{base64.b64encode(page.jpeg).decode()}"
    return ImageUrl(url, is_history=pdf.is_history)


def _unreadable(pdf: Pdf, problem: str) -> Unreadable:
    return Unreadable("pdf", pdf.param, problem, is_history=pdf.is_history)
