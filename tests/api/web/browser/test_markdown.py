import pytest

from tests.api.web.browser.steps import RICH, ask, button, expect, parses, say
from tests.e2e.server import wait_until
from tests.fakes.agent import MARKUP

pytestmark = pytest.mark.slow

NOTE_TEXTS = """node => {
    const texts = [];
    new MutationObserver(() => texts.push(node.textContent)).observe(node, {childList: true});
    return texts;
}"""


@pytest.fixture
def page(visit, server):
    return visit(server, "chat")


def answer_to_click(control):
    """What a button says next, which it does too briefly for `expect` to be sure of seeing."""
    texts = control.evaluate_handle(NOTE_TEXTS)
    control.click()
    return wait_until(texts.json_value, "the button's answer")[0]


def test_a_reply_reads_as_markdown_before_and_after_a_reload(page):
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


def test_html_and_scripts_stay_text_and_images_are_not_fetched(page):
    script = "[a](javascript:alert(3))"
    reply = ask(page, "Markup")
    expect(reply.locator("pre")).to_have_text("<b>")
    expect(reply).to_contain_text(MARKUP)
    expect(reply).to_contain_text(script)
    expect(reply.get_by_role("link")).to_have_text("Image: cat")
    expect(reply.locator("img, script, b")).to_have_count(0)


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_a_reply_and_its_code_can_be_copied(page, has_clipboard):
    page.evaluate("() => { window.reader = navigator.clipboard }")
    if not has_clipboard:
        page.evaluate("delete Navigator.prototype.clipboard")
    reply = ask(page, "Format")
    expect(reply.get_by_role("cell", name="Q8_0")).to_be_visible()
    for label, start in (("Copy reply", RICH.strip()), ("Copy code", "def double(x):\n    return")):
        assert answer_to_click(button(reply, label)) == "Copied"
        assert page.evaluate("reader.readText()").startswith(start)


def test_text_shows_without_waiting_for_the_parser(page):
    page.route("**/page/markdown", lambda route: route.abort())
    reply = say(page, "Words")
    expect(reply.locator(".answer")).to_have_text("Some *words*")
    page.unroute("**/page/markdown")
    expect(reply.locator("em")).to_have_text("words")


@pytest.mark.parametrize(("kind", "cost"), [("prose", 2), ("code", 34)])
def test_a_long_reply_is_whole_and_stays_in_view_at_a_linear_cost(page, kind, cost):
    with parses(page) as requests:
        reply = ask(page, f"Long {kind}")
        expect(reply.locator(".unparsed")).to_have_count(0)
    text = reply.text_content()
    assert text.count("Words 😀") == 800
    expect(reply.locator("footer")).to_be_in_viewport()
    assert sum(len(request.post_data_json["text"]) for request in requests) < cost * len(text)


def test_formulas_and_names_stay_as_they_were_written(page):
    reply = ask(page, "Maths")
    expect(reply.locator(".unparsed")).to_have_count(0)
    expect(reply.locator(".answer")).to_have_text(r"So 2*3*4, __init__.py and \( x \)")


def test_a_code_block_stays_put_while_it_streams(page, server):
    reply = say(page, "Code")
    code = reply.locator("pre")
    expect(code).to_contain_text("wide")
    copy = button(reply, "Copy code").element_handle()
    code.focus()
    code.evaluate("""pre => {
        pre.scrollLeft = 200;
        const text = pre.querySelector(".lines").firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 5);
    }""")
    server.gate.touch()
    expect(code.locator(".lines")).to_have_count(2)
    expect(code).to_contain_text("last")
    expect(code).to_be_focused()
    assert code.evaluate("pre => [pre.scrollLeft, String(getSelection())]") == [200, "first"]
    expect(button(reply, "Copy code")).to_be_in_viewport()
    assert answer_to_click(copy) == "Copied"
    assert page.evaluate("navigator.clipboard.readText()").count("more") == 60
