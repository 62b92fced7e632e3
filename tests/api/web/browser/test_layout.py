"""Screenshots are left in build/screenshots."""

import pytest

from tests.api.batches.helpers import line, submit
from tests.api.web.browser.steps import ask, button, expect, go
from tests.e2e.server import ROOT

pytestmark = pytest.mark.slow

# Code and tables scroll by themselves. Everything else must lie within the screen.
STICKING_OUT = """() => [...document.querySelectorAll("body *:not(pre *, .table *, svg *)")]
    .filter((node) => {
        const box = node.getBoundingClientRect();
        return box.width && (box.left < 0 || box.right > innerWidth);
    }).map((node) => node.cloneNode().outerHTML)"""
SCROLLING = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"


@pytest.mark.parametrize(("theme", "width"), [("light", 1200), ("dark", 320)])
def test_everything_fits_and_follows_the_theme(visit, server, theme, width):
    def check(name):
        page.screenshot(path=ROOT / "build" / "screenshots" / f"{name}-{theme}-{width}.png")
        assert page.evaluate(STICKING_OUT) == []
        assert page.eval_on_selector_all("html, #pool, #scroller", SCROLLING) == 0

    page = visit(server, "chat")
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=theme)
    ask(page, "Hi " * 50)
    button(page, "New chat").click()
    expect(ask(page, "Format " + "w" * 90).get_by_role("cell", name="Q8_0")).to_be_visible()
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (theme == "dark")
    assert page.locator(".bar").bounding_box()["height"] < 64
    check("chat")
    for name in ("Edit", "Settings", "History", "API key"):
        button(page, name).click()
        check(name.lower().replace(" ", "-"))
        page.keyboard.press("Escape")
    submit(server, [line(1, model="agent")])
    go(page, "Pool")
    for content in (".device", ".batch", "#usage tr", ".request"):
        expect(page.locator(content).first).to_be_visible()
    check("pool")


def test_the_interactive_docs_need_no_other_host(visit, server):
    page = visit(server, "chat")
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/chat/completions", exact=True).first).to_be_visible()
