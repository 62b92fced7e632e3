"""Reads one PDF from standard input, and writes its pages or its problem to standard output.

PDFium is native code, and a small file can make it loop or take gigabytes. So it runs in a
process of its own, under limits.
"""

import io
import resource
import sys
from contextlib import suppress
from typing import Any

import msgspec

from app.core.children import die_with_parent
from app.core.jobs import MOST_TOKENIZED_CHARACTERS

CPU_SECONDS = 20
_MEMORY_BYTES = 2**30
# A scanner's stamp or a page number has fewer characters than this.
FEW_CHARACTERS = 40
# About 140 dots to the inch on a sheet of A4, at which small print is legible.
_LONG_SIDE = 1600


class Page(msgspec.Struct):
    """A page's text. A scan has little or none, and has a picture if those were asked for."""

    text: str
    is_scan: bool
    jpeg: bytes = b""


# A string is the rest of an error message, as in `Unreadable.problem`.
Result = list[Page] | str


def read(data: bytes, most_pictures: int) -> Result:
    import pypdfium2 as pdfium

    pages: list[Page] = []
    characters = 0
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()
        for index in range(len(document)):
            pages.append(_read_page(document, index))
            characters += len(pages[-1].text)
            if characters > MOST_TOKENIZED_CHARACTERS:
                return f"is a PDF of over {MOST_TOKENIZED_CHARACTERS:,} characters. Send a part"
        scans = [index for index, page in enumerate(pages) if page.is_scan and most_pictures]
        is_all_scans = len(scans) > len(pages) / 2
        if len(scans) > most_pictures and is_all_scans:
            return (
                f"is a PDF with {len(scans)} scanned pages, and the limit is {most_pictures} "
                "(limits.images). Send fewer pages"
            )
        for index in scans[:most_pictures]:
            pages[index].jpeg = _picture(document[index])
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            return "is a PDF that needs a password. Send a copy without one"
        return "is a damaged PDF. Save it again, or send its text"
    return pages


def _read_page(document: Any, index: int) -> Page:
    from pypdfium2 import raw

    page = document[index]
    # What was typed into a form is no part of the page's text until it is flattened.
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
        page.close()
        page = document[index]
    # PDFium marks a word that was broken at the end of a line with U+0002.
    text = page.get_textpage().get_text_bounded().replace("\r\n", "\n").replace("\x02", "").strip()
    is_scan = len(text) < FEW_CHARACTERS and any(
        # With no text at all, even lines may be letters that were saved as outlines.
        not text or (each.type == raw.FPDF_PAGEOBJ_IMAGE and _covers(each, page))
        for each in page.get_objects()
    )
    page.close()
    return Page(text, is_scan)


def _covers(image: Any, page: Any) -> bool:
    left, bottom, right, top = image.get_bounds()
    return bool((right - left) * (top - bottom) > page.get_width() * page.get_height() / 2)


def _picture(page: Any) -> bytes:
    file = io.BytesIO()
    page.render(scale=_LONG_SIDE / max(page.get_size())).to_pil().save(file, "JPEG", quality=90)
    page.close()
    return file.getvalue()


def main() -> None:
    die_with_parent()
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: CPU_SECONDS,
        resource.RLIMIT_AS: _MEMORY_BYTES,
    }
    for kind, limit in limits.items():
        # macOS takes no limit on memory, and a lower limit may be in force already.
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (limit, limit))
    result = read(sys.stdin.buffer.read(), int(sys.argv[1]))
    sys.stdout.buffer.write(msgspec.msgpack.encode(result))


if __name__ == "__main__":
    main()
