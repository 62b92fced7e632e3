import pytest

from tests.api.web.browser.steps import RICH, ask, button, expect, pieces, say
from tests.fakes.agent import MARKUP, write_agent
from tests.fakes.pool import Reply

pytestmark = pytest.mark.slow


@pytest.fixture
def answering(visit, start, tmp_path):
    """Opens a chat with a model that gives these pieces."""

    def answering(pieces, **fields):
        server = start()
        write_agent(tmp_path / "agent.json", replies=[Reply(pieces=pieces, **fields)])
        return visit(server, "chat")

    return answering


def test_a_reply_reads_as_markdown_before_and_after_a_reload(visit, server):
    page = visit(server, "chat")
    reply = ask(page, "Format")
    for _ in range(2):
        expect(reply.get_by_role("cell", name="Q8_0")).to_be_visible()
        expect(reply.get_by_role("cell", name="135")).to_have_css("text-align", "right")
        expect(reply.get_by_role("heading", name="Plan")).to_be_visible()
        expect(reply.locator("em")).to_have_text("italics")
        expect(reply.locator("blockquote")).to_have_text("A quotation")
        expect(reply.locator("ol ul li")).to_have_text("nested")
        expect(reply.locator("ol li pre")).to_contain_text("def double(x):")
        expect(reply.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
        page.reload()


def test_html_and_scripts_stay_text_and_images_are_not_fetched(answering):
    script = "[a](javascript:alert(3))"
    page = answering([MARKUP, f"\n\n{script} ![cat](https://a.example/c.png)\n```\n<b>\n```"])
    reply = ask(page, "Hi")
    expect(reply.locator("pre")).to_have_text("<b>")
    expect(reply).to_contain_text(MARKUP)
    expect(reply).to_contain_text(script)
    expect(reply.get_by_role("link")).to_have_text("Image: cat")
    expect(reply.locator("img, script, b")).to_have_count(0)


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_a_reply_and_its_code_can_be_copied(visit, server, has_clipboard):
    page = visit(server, "chat")
    page.evaluate("() => { window.reader = navigator.clipboard }")
    if not has_clipboard:
        page.evaluate("delete Navigator.prototype.clipboard")
    reply = ask(page, "Format")
    expect(reply.get_by_role("cell", name="Q8_0")).to_be_visible()
    for label, start in (("Copy reply", RICH.strip()), ("Copy code", "def double(x):\n    return")):
        button(reply, label).click()
        expect(button(reply, label)).to_have_text("Copied")
        assert page.evaluate("reader.readText()").startswith(start)


def test_text_shows_without_waiting_for_the_parser(answering):
    page = answering(["Some ", "*words*"], then="wait")
    page.route("**/page/markdown", lambda route: route.abort())
    reply = say(page, "Hi")
    expect(reply.locator(".answer")).to_have_text("Some *words*")
    page.unroute("**/page/markdown")
    expect(reply.locator("em")).to_have_text("words")


@pytest.mark.parametrize(("opening", "gap"), [("", "\n\n"), ("```\n", "\n")], ids=["prose", "code"])
def test_a_long_reply_is_whole_and_stays_in_view_at_a_linear_cost(answering, opening, gap):
    text = opening + ("Words 😀" + " and more" * 10 + gap) * 800 + "The end"
    page, sizes = answering(pieces(text, 50)), []
    page.on(
        "request", lambda r: "markdown" in r.url and sizes.append(len(r.post_data_json["text"]))
    )
    reply = ask(page, "Hi")
    expect(reply.locator(".unparsed")).to_have_count(0)
    assert reply.text_content().count("Words 😀") == 800
    expect(reply.locator("footer")).to_be_in_viewport()
    assert sum(sizes) < (34 if opening else 2) * len(text)
