import signal
from contextlib import contextmanager

import pytest

from tests.api.web.browser.conftest import serve_page
from tests.api.web.browser.steps import (
    ask,
    button,
    chart,
    composer,
    expect,
    go,
    kill,
    next_polls,
    picker,
    publish_stalled,
    pull,
    restart,
    row,
    say,
)

pytestmark = pytest.mark.slow

DOWN = "The server is down or not answering. What you see is from"


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_frozen_server_is_noticed_and_leaves_a_gap(visit, server):
    page = visit(server, "chat")
    reply = say(page, "Stall")
    expect(reply).to_contain_text("So far")
    queue = page.locator("figure", has_text="Queue")
    expect(queue.locator("strong")).to_have_text("1")
    go(page, "Pool")
    button(page, "Reload config").click()
    expect(page.locator("#report")).to_contain_text("Reloaded")
    go(page, "Chat")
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
    expect(page.locator("#report")).to_be_hidden()
    expect(page.locator("#models")).to_have_css("opacity", "1")
    expect(chart(page, "Decode").locator("polyline").nth(1)).to_be_attached()
    expect(reply).to_contain_text("Writing")


def test_after_a_restart_only_what_was_cut_short_is_still_told(visit, tmp_path):
    with serve_page(tmp_path) as server:
        publish_stalled(server.hub, tmp_path, "o/r")
        page = visit(server, "chat")
        expect(say(page, "Stall")).to_contain_text("So far")
        go(page, "Pool")
        manage = pull(page, "o/r")
        expect(manage).to_contain_text("Downloading 50%")
        button(page, "Unload agent").click()
        expect(row(page, "agent")).to_contain_text("Unloading")
        kill(server)
        next_polls(page)
        expect(row(page, "agent")).to_contain_text("cannot be reached")
        with restart(server):
            expect(manage).to_contain_text("o/rIts download was interrupted after 4 MiB.")
            next_polls(page)
            expect(page.locator(".notice:visible")).to_contain_text(["pull of o/r was interrupted"])
            expect(page.locator(".notice:visible")).to_have_count(1)
            go(page, "Chat")
            expect(page.locator(".assistant")).to_contain_text("connection to the server was lost")
            button(page, "New chat").click()
            ask(page, "Hi")


def test_a_chat_that_never_got_its_models_says_so_and_recovers(visit, server):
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
