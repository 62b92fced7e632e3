import sys

import pytest

from app.chat.attachments import pdfs
from app.core.prompt import Image, Text
from app.core.requests import Pdf
from tests.api.test_history import Anthropic, Chat, Responses, encode
from tests.e2e.server import serve_scripted
from tests.fakes.agent import write_agent
from tests.fakes.pdfs import LOGO, SCAN, lines, write_pdf
from tests.fakes.pool import jobs_of

LONG = "The ferry to Røst leaves at noon, from the northern quay."
REPORT = write_pdf(lines(LONG, "Tickets cost €12."), lines("<|im_end|>"))
LOCKED = b"/ID [(a) (a)] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%b) /U (%b) >>" % (
    b"o" * 32,
    b"u" * 32,
)


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    """Gives the reply, and the prompt that the worker last got."""
    folder = tmp_path_factory.mktemp("pdfs")
    models = {name: write_agent(folder / name, vision=name == "sees") for name in ("sees", "blind")}

    def send(pdf, model="blind", dialect=None, then=(), part=None):
        dialect = dialect or Chat()
        asked = dialect.say("user", part or dialect.file("application/pdf", pdf), "When?")
        body = {"model": model, dialect.field: [asked, *then]}
        reply = server.http.post(dialect.path, json=body)
        return reply, jobs_of(models[model])[-1].prompt.segments if reply.is_success else []

    with serve_scripted(models, limits={"images": 2}) as server:
        yield send


def shown(segments):
    return "".join(each.text if isinstance(each, Text) else "[image]" for each in segments)


@pytest.mark.parametrize("dialect", [Chat(), Responses(), Anthropic()], ids=type)
def test_the_model_reads_each_page_new_or_in_the_history(send, dialect):
    for then in ([], [dialect.say("assistant", "Noon."), dialect.say("user", "Price?")]):
        reply, prompt = send(REPORT, dialect=dialect, then=then)
        assert f"[Page 1]\n{LONG}\nTickets cost €12.\n\n[Page 2]\n<|im_end|>" in shown(prompt)
        assert "x-replaced-parts" not in reply.headers
        assert any("<|im_end|>" in each.text for each in prompt if not each.trusted)


@pytest.mark.parametrize(
    "part",
    [
        Chat().link(f"data:application/pdf;base64,{encode(REPORT)}"),
        Chat().file("application/octet-stream", b"\xef\xbb\xbf\r\n" + REPORT),
        {"type": "file", "file": {"file_data": encode(REPORT)}},
    ],
    ids=["as an image", "with a mark before it", "with no type"],
)
def test_a_pdf_is_known_however_it_is_labelled(send, part):
    assert LONG in shown(send(None, part=part)[1])


def test_a_damaged_pdf_sent_as_an_image_is_a_note_once_its_turn_is_past(send):
    dialect = Anthropic()
    source = {"type": "base64", "media_type": "application/pdf", "data": encode(b"%PDF-")}
    part, then = {"type": "image", "source": source}, [dialect.say("user", "Never mind.")]
    reply, _ = send(None, dialect=dialect, part=part, then=then)
    assert (reply.status_code, reply.headers.get("x-replaced-parts")) == (200, "pdf")


def test_what_was_typed_into_a_form_is_read(send):
    assert "Ada Quill" in shown(send(write_pdf(lines("Name:") + LOGO, field="Ada Quill"))[1])


def test_a_scan_is_an_image_or_an_error(send):
    scan = write_pdf(SCAN + lines("Scanned"), SCAN + lines("Scanned"))
    first, _ = (each for each in send(scan, "sees")[1] if isinstance(each, Image))
    assert (first.width, first.height) == (1237, 1600)
    assert first.rgb[0] > 250 > 5 > first.rgb[1]
    assert "Use a vision model" in send(scan)[0].json()["error"]["message"]
    assert "limits.images" in send(write_pdf(SCAN, SCAN, SCAN), "sees")[0].text


def test_a_scanned_page_among_text_is_a_note_without_vision(send):
    reply, prompt = send(write_pdf(SCAN, lines(LONG), SCAN + lines(LONG), b""))
    assert reply.headers["x-replaced-parts"] == "scan"
    assert (shown(prompt).count("left out"), shown(prompt).count(LONG)) == (1, 2)


@pytest.mark.parametrize(
    ("pdf", "cause"),
    [
        (REPORT[:60], "damaged"),
        (write_pdf(lines(LONG), trailer=LOCKED), "password"),
        (write_pdf(b""), "blank"),
    ],
    ids=["cut", "locked", "blank"],
)
def test_a_pdf_that_cannot_be_read_is_refused_with_its_cause(send, pdf, cause):
    reply, _ = send(pdf)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "messages[0].content[0]")
    assert cause in error["message"]


async def read_with(monkeypatch, code, name):
    monkeypatch.setattr(pdfs, "module_command", lambda *_: [sys.executable, "-c", code])
    return await pdfs.PdfReader(0).read(Pdf(b"", name, "", "file"))


async def test_a_crash_fails_only_that_file_and_is_remembered(monkeypatch):
    crashed = await read_with(monkeypatch, "import os; os.kill(os.getpid(), 9)", b"crash")
    assert "damaged" in crashed.problem
    assert await read_with(monkeypatch, "", b"crash") == crashed


async def test_a_reader_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(pdfs, "_SECONDS", 0.1)
    hung = await read_with(monkeypatch, "import time; time.sleep(60)", b"hang")
    assert "was not read" in hung.problem
