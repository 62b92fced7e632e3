"""Small PDFs, written by hand so that the reader's library has no part in them."""

import zlib

FONT = b"/Font << /F << /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"
# One red pixel, stretched over the page.
SCAN = b"q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /RGB ID \xff\x00\x00 EI Q\n"
LOGO = SCAN.replace(b"612 0 0 792", b"40 0 0 40")


def lines(*texts):
    shown = b"".join(b"(%b) Tj T* " % text.encode("cp1252") for text in texts)
    return b"BT /F 12 Tf 14 TL 72 720 Td %b ET\n" % shown


def stream(content, keys=b""):
    packed = zlib.compress(content)
    return b"<< %b /Filter /FlateDecode /Length %d >>\nstream\n%b\nendstream" % (
        keys,
        len(packed),
        packed,
    )


def write_pdf(*contents, field=None, trailer=b""):
    """A page for each content stream. `field` is what was typed into a form on the first."""
    kids = b" ".join(b"%d 0 R" % (5 + 2 * page) for page in range(len(contents)))
    form = b"/AcroForm << /Fields [3 0 R] >>" if field else b""
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %b >>" % form,
        b"<< /Type /Pages /Kids [%b] /Count %d >>" % (kids, len(contents)),
        b"<< /Subtype /Widget /FT /Tx /T (a) /Rect [72 600 372 620] /AP << /N 4 0 R >> >>",
        stream(
            b"BT /F 12 Tf 2 4 Td (%b) Tj ET" % (field or "").encode(),
            b"/Subtype /Form /BBox [0 0 300 20] /Resources << %b >>" % FONT,
        ),
    ]
    for content in contents:
        annotations = b"/Annots [3 0 R]" if field and len(objects) == 4 else b""
        page = b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << %b >> " % FONT
        objects += [
            page + b"%b /Contents %d 0 R >>" % (annotations, len(objects) + 2),
            stream(content),
        ]
    data, table = b"%PDF-1.4\n", b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    size = len(objects) + 1
    end = b"trailer\n<< /Size %d /Root 1 0 R %b >>\nstartxref\n%d\n%%%%EOF\n" % (
        size,
        trailer,
        len(data),
    )
    return data + b"xref\n0 %d\n" % size + table + end
