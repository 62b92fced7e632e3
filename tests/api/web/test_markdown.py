import asyncio
import threading
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.api.web import markdown
from app.api.web.markdown import LONGEST_PIECE, LONGEST_REST, Parsed, parse
from app.core.fairness import current_tenant, in_thread
from tests.e2e.server import PATIENCE

FRAGMENTS = (
    "\n", "\n", "\n\n", "\r\n", " ", "  ", "    ", "word", "- ", "1. ", "2", ".", "> ", "# ", "#",
    "```", "~~~", "*", "**", "`", "| a | b |\n", "|---|--:|", "|", "---", "===", "[a]", "<b>",
    "(https://a.example)", ": https://a.example", "é😀", "$$", "\\[", "\\]",
)  # fmt: skip


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(markdown, "thread_time", lambda: 0)


def html(nodes):
    """Text is quoted, so that it cannot pass for a tag."""
    return "".join(
        repr(node) if isinstance(node, str) else f"<{node[0]}{node[1] or ''}>{html(node[2])}</>"
        for node in nodes
    )


def whole(text):
    parsed = parse(text)
    return parsed.settled + parsed.open


def streamed(pieces):
    """The blocks as the page would have them, and the length of each text that it sent."""
    settled, rest, sent = [], "", []
    for piece in pieces:
        sent.append(len(rest + piece))
        parsed = parse(rest + piece)
        settled, rest = settled + parsed.settled, parsed.rest
    return settled + parsed.open, sent


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("*a* ~~b~~\n`c`", "<p><em>'a'</>' '<s>'b'</>'\\n'<code>'c'</></>"),
        ("# a\n> b", "<h3>'a'</><blockquote><p>'b'</></>"),
        (
            "3. a\n   - b\n     ```py\n     c\n     ```",
            "<ol{'start': '3'}><li>'a'<ul><li>'b'<pre>'c'</></></></></>",
        ),
        ("| a |\n|--:|", "<table><thead><tr><th{'class': 'right'}>'a'</></></></>"),
        ("**a**(b) _c_", "<p>'**a**(b) '<em>'c'</></>"),
        ("这是**重点**内容", "<p>'这是'<strong>'重点'</>'内容'</>"),
        ("**a**/**b**", "<p><strong>'a'</>'/'<strong>'b'</></>"),
        (r"\$5 or **$6**, \*a\*", "<p>'$5 or '<strong>'$6'</>', *a*'</>"),
        ("$$\na\n$$\n*b*", "<p>'$$\\na\\n$$'</><p><em>'b'</></>"),
        (
            "| a |\n|---|\n| P(A|B) |",
            "<table><thead><tr><th>'a'</></></><tbody><tr><td>'P(A|B)'</></></></>",
        ),
        ("[a]() ![b]()", "<p>'a'' ''b'</>"),
        ("[a](https://a.example)", "<p><a{'href': 'https://a.example'}>'a'</></>"),
        ("![a](https://a.example)", "<p><a{'href': 'https://a.example'}>'Image: a'</></>"),
    ],
)
def test_it_reads_markdown(text, expected):
    assert html(whole(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "a <img src=x onerror=alert(1)>",
        "[a](javascript:alert(1))",
        "[a](JaVaScRiPt:alert(1))",
        "<javascript:alert(1)>",
        "![a](data:image/png;base64,AAAA)",
        "[a](/admin/models)",
        "[a](//a.example)",
        "[1]: https://a.example",
    ],
)
def test_html_and_other_links_stay_text(text):
    assert whole(text) == [("p", {}, [text])]


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4, (a+b)*(c+d)*e and x**2 + y**2",
        "__init__.py and __name__",
        "*args and **kwargs",
        "src/**/*.py, a/*/b/*/c, /* a */ b /* c */",
        r"\( x_1 *a* \_ \), \[ \{a\} \\ b \] and $a *b* c$",
        "\\[\na\n=\n- b\n\\]",
        r"\\host\share, C:\a\.git and \d+\.",
        "&lt; and &amp;",
    ],
)
def test_what_is_not_meant_as_markup_stays_as_it_was_written(text):
    assert whole(text) == [("p", {}, [text])]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=40), st.integers(1, 9))
def test_any_split_gives_what_the_whole_text_gives(fragments, size):
    text = "".join(fragments)
    assert streamed(cut(text, size))[0] == whole(text)


def test_settled_text_is_not_sent_again():
    blocks, sent = streamed(cut("Some *words* here.\n\n- one\n- two\n\n" * 300, 20))
    assert len(blocks) == 600
    assert max(sent) < 100


def test_code_that_outgrows_the_limit_goes_on_as_code():
    code = "# not a heading\n" * 8000
    blocks, sent = streamed(cut(f"```py\n{code}```\n*after*", LONGEST_PIECE))
    assert max(sent) <= LONGEST_REST + LONGEST_PIECE
    assert [tag for tag, *_ in blocks] == ["pre", "pre", "pre", "p"]
    assert "\n".join(text for _, _, [text] in blocks[:3]) == code.removesuffix("\n")


def test_a_table_of_missing_cells_is_given_up_as_text():
    text = "|a" * 250 + "\n" + "|-" * 250 + "\n" + "b\n" * 250
    assert whole(text) == [("p", {}, [text])]


@pytest.mark.parametrize("unit", ["![", "> # a\nb\n", "a\n"])
def test_a_parse_that_takes_too_long_is_given_up_as_text(monkeypatch, unit):
    monkeypatch.setattr(markdown, "thread_time", count(step=0.01).__next__)
    assert parse(unit * 2).rest
    assert parse(unit * 600) == Parsed([("p", {}, [unit * 600])], [], "")


@pytest.mark.parametrize("text", ["*" * 5000 + "a" + "*" * 5000, ">" * 5000 + "a", "- " * 5000])
def test_nesting_is_bounded(scripted, text):
    reply = scripted.http.post("/page/markdown", json={"text": text}).raise_for_status()
    assert reply.text.count("[") < 100


@pytest.mark.parametrize("mark", ["- ", "> ", "> - "])
def test_deep_nesting_loses_no_text(mark):
    shown = html(whole(f"{mark * 20}deep\n\nafter"))
    assert "deep" in shown
    assert shown.endswith("<p>'after'</>")


def test_a_long_text_is_refused(scripted):
    text = "a" * (LONGEST_REST + LONGEST_PIECE)
    assert scripted.http.post("/page/markdown", json={"text": text}).is_success
    refusal = scripted.http.post("/page/markdown", json={"text": text + "a"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "text")


async def test_keys_take_turns_on_a_thread_that_no_chat_waits_for(monkeypatch):
    released, parsed = threading.Event(), []

    async def send(key):
        current_tenant.set(key)
        await markdown.parse_markdown(markdown.MarkdownBody(text=key))

    monkeypatch.setattr(
        markdown, "parse", lambda key: released.wait(PATIENCE) and parsed.append(key)
    )
    sending = asyncio.gather(*map(send, ["", "", "", "", "bob"]))
    await asyncio.sleep(0)
    await in_thread(released.set)
    await sending
    assert parsed == ["", "", "bob", "", ""]
