import signal
from contextlib import contextmanager

import pytest

from tests.api.web.browser.steps import ask, button, chart, composer, expect, go, picker, row, say
from tests.e2e.server import SCRIPTED_CORRAL, launch

pytestmark = pytest.mark.slow

DOWN = "The server is down or not answering. What you see is from"


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def kill(server):
    server.process.kill()
    server.process.wait()


def restart(server):
    port = server.url.rpartition(":")[2]
    return launch("--config", server.config_path, "--port", port, command=SCRIPTED_CORRAL)


def test_a_frozen_server_is_noticed_and_leaves_a_gap(visit, start):
    server = start()
    page = visit(server, "chat")
    reply = say(page, "Stall")
    expect(reply).to_contain_text("So far")
    queue = page.locator("figure", has_text="Queue")
    expect(queue.locator("strong")).to_have_text("1")
    with frozen(server):
        expect(page.get_by_role("alert")).to_contain_text(DOWN)
        expect(reply).to_contain_text("Waiting for the server")
        go(page, "Pool")
        expect(page.get_by_role("alert")).to_contain_text(DOWN)
        expect(row(page, "agent").locator(".state")).to_have_text("Unknown")
        expect(page.locator("#models")).to_have_css("opacity", "0.5")
        expect(page.locator("figure strong")).to_have_text(["–"] * 3)  # noqa: RUF001
    expect(row(page, "agent")).to_contain_text("Ready")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator("#models")).to_have_css("opacity", "1")
    expect(chart(page, "Decode").locator("polyline").nth(1)).to_be_attached()
    expect(reply).to_contain_text("Writing")


def test_every_notice_of_an_outage_ends_with_it(visit, start):
    server = start()
    page = visit(server, "chat")
    expect(say(page, "Stall")).to_contain_text("So far")
    go(page, "Pool")
    button(page, "Unload agent").click()
    expect(row(page, "agent")).to_contain_text("Unloading")
    kill(server)
    expect(row(page, "agent")).to_contain_text("cannot be reached")
    button(page, "Reload config").click()
    expect(page.locator("#manage")).to_contain_text("cannot be reached")
    go(page, "Chat")
    expect(page.locator(".assistant")).to_contain_text("connection to the server was lost")
    button(page, "New chat").click()
    say(page, "Hi")
    expect(page.locator("#chat-notice")).to_contain_text("cannot be reached")
    expect(composer(page)).to_have_value("Hi")
    with restart(server):
        expect(page.locator(".notice:not([hidden])")).to_have_count(0)
        ask(page, "Hi")


def test_a_chat_that_never_got_its_models_says_so_and_recovers(visit, start):
    server = start()
    page = visit(server, "chat")
    page.route("**/page/**", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("down or not answering")
    composer(page).fill("Hi")
    button(page, "Send").click()
    expect(page.locator("#chat-notice")).to_contain_text("It was not sent")
    page.unroute("**/page/**")
    expect(picker(page)).to_have_value("agent")
    expect(page.get_by_role("alert")).to_have_count(0)
    button(page, "Send").click()
    expect(page.locator(".assistant")).to_contain_text("Hello there.")
