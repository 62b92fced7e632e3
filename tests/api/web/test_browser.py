"""The page in headless Chromium. Screenshots are left in build/screenshots."""

import shutil

import pytest

from tests.e2e.server import ROOT
from tests.fakes.agent import MARKUP, png, serve_agent, write_agent
from tests.fakes.pool import write_script

pytestmark = pytest.mark.slow

KEY = "secret"
PATIENCE_MS = 60_000
DESKTOP = {"width": 1200, "height": 800}
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("page") / "gate"


@pytest.fixture(scope="module")
def server(gate):
    folder = gate.parent
    others = {
        "slow": write_agent(
            folder / "slow.json", load="gate", gate=str(gate), memory={"CPU": 2**38}
        ),
        "<b>broken</b>": write_script(folder / "broken.json", load="fail"),
        "embed": {"source": write_script(folder / "embed.json", task="embed"), "preload": True},
    }
    with serve_agent(folder, others, key=KEY, server={"api_keys": [KEY]}) as server:
        yield server


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    return expect


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "chromium is not on PATH. Install it with the system's package manager."
    # No name but the server's address resolves, so the browser's own services stay quiet too.
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser, server):
    """Opens the page. Afterwards, it must have raised nothing and asked only the server."""
    problems, urls = [], []
    with browser.new_context(viewport=DESKTOP) as context:
        context.set_default_timeout(PATIENCE_MS)

        def visit(view, key=KEY):
            page = context.new_page()
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on(
                "console", lambda note: "Security Policy" in note.text and problems.append(note)
            )
            page.on("request", lambda request: urls.append(request.url))
            page.goto(f"{server.url}/#{view}")
            page.get_by_label("Key", exact=True).fill(key)
            page.keyboard.press("Enter")
            if view == "chat":
                page.get_by_label("Model", exact=True).select_option("agent")
            return page

        yield visit
    assert not problems
    assert all(url.startswith((server.url, "data:")) for url in urls)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".assistant").last


def row(page, name):
    return page.get_by_role("listitem").filter(
        has=page.get_by_role("heading", name=name, exact=True)
    )


def test_it_asks_again_for_a_wrong_key_and_can_be_dismissed(visit, expect):
    page = visit("pool", key="wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("key")
    page.get_by_role("button", name="API key").click()
    page.keyboard.type(KEY)
    page.keyboard.press("Enter")
    expect(row(page, "embed")).to_contain_text("Ready")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_loading_shows_progress_and_memory_and_keeps_the_focus(visit, expect, gate):
    page = visit("pool")
    slow = row(page, "slow")
    slow.get_by_role("button", name="Load slow").press("Enter")
    expect(slow).to_contain_text("Loading 50%")
    expect(slow.get_by_role("progressbar")).to_have_attribute("value", "0.5")
    gate.touch()
    expect(slow.get_by_role("button", name="Unload slow")).to_be_focused()
    expect(page.locator("#devices")).to_contain_text("Weights 256 GiB")
    page.keyboard.press("Enter")
    expect(slow).to_contain_text("Unloaded")


def test_a_failed_load_gives_its_reason_and_names_stay_text(visit, expect):
    broken = row(visit("pool"), "<b>broken</b>")
    broken.get_by_role("button").click()
    expect(broken).to_contain_text("Failed")
    expect(broken).to_contain_text("The script says no.")


def test_a_chat_has_history_settings_and_timings(visit, expect, server):
    page = visit("chat")
    expect(page.get_by_role("option", name="embed")).to_have_count(0)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.25")
    page.keyboard.press("Escape")
    expect(say(page, "Hi").locator("footer")).to_contain_text("3 tokens")
    reply = say(page, "Ponder")
    expect(reply.locator("footer")).to_contain_text("tokens/s")
    assert server.last_job().sampling.temperature == 0.25
    assert all(text in server.last_prompt() for text in ("Be brief.", "Hi", "Hello there."))

    expect(reply.get_by_text("Four.")).to_be_visible()
    expect(reply.get_by_text("Two and two.")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Two and two.")).to_be_visible()

    page.get_by_role("button", name="New chat").click()
    expect(say(page, "Again").locator("footer")).to_contain_text("3 tokens")
    assert "Ponder" not in server.last_prompt()


def test_model_output_stays_text(visit, expect):
    reply = say(visit("chat"), "Attack")
    expect(reply.locator("pre")).to_have_text("<b>")
    expect(reply).to_contain_text(MARKUP)
    expect(reply.locator("li strong")).to_have_text("bold")
    expect(reply.locator("img, script, b")).to_have_count(0)


def test_the_charts_follow_a_reply_and_stop_cancels_it(visit, expect, server):
    page = visit("chat")
    reply = say(page, "Stall")
    expect(reply).to_contain_text("So far")
    page.get_by_role("link", name="Pool").click()
    queue, decode = (
        page.get_by_role("figure").filter(has_text=name) for name in ("Queue", "Decode")
    )
    expect(queue.locator("strong")).to_have_text("1")
    expect(decode).not_to_contain_text("peak 0")
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Stop").click()
    expect(reply).to_contain_text("Stopped")
    expect(page.get_by_label("Message")).to_be_focused()
    server.wait_until(lambda: server.model("agent")["running"] == 0)


def test_an_image_reaches_the_model(visit, expect, server):
    page = visit("chat")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").press("Enter")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png()})
    expect(page.get_by_role("button", name="Remove image")).to_be_visible()
    expect(say(page, "Look").locator("footer")).to_contain_text("3 tokens")
    assert "[image]" in server.last_prompt()


def test_a_refused_message_comes_back_and_a_broken_reply_says_why(visit, expect):
    page = visit("chat")
    say(page, "x" * 5000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("x" * 5000)
    expect(say(page, "Break")).to_contain_text("The step failed.")


@pytest.mark.parametrize("size", ["desktop", "phone"])
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_both_views_fit_and_follow_the_theme(visit, expect, theme, size):
    page = visit("chat")
    page.set_viewport_size(PHONE if size == "phone" else DESKTOP)
    page.emulate_media(color_scheme=theme)
    expect(say(page, "Ponder " + "w" * 90).locator("footer")).to_contain_text("tokens/s")
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (theme == "dark")

    for view, content in (("Chat", ".assistant"), ("Pool", ".device")):
        page.get_by_role("link", name=view).click()
        expect(page.locator(content).first).to_be_visible()
        too_wide = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
        assert page.eval_on_selector_all("html, #pool, #scroller", too_wide) == 0
        page.screenshot(path=ROOT / "build" / "screenshots" / f"{view}-{theme}-{size}.png".lower())
