import re
import signal

import pytest

from tests.api.web.browser.steps import (
    HALF,
    button,
    chart,
    expect,
    let_through,
    next_polls,
    publish_stalled,
    row,
)
from tests.api.wire import CHAT, post, user
from tests.fakes.agent import write_agent
from tests.fakes.pool import write_script

pytestmark = pytest.mark.slow


def test_loading_shows_progress_and_memory_and_keeps_the_focus(visit, start, tmp_path):
    gate = tmp_path / "gate"
    source = write_agent(tmp_path / "slow", load="gate", gate=str(gate), memory={"CPU": 2**38})
    page = visit(start({"slow": source}), "pool")
    slow = row(page, "slow")
    button(slow, "Load slow").press("Enter")
    expect(slow).to_contain_text("Loading 50%")
    expect(slow.get_by_role("progressbar")).to_have_attribute("value", "0.5")
    gate.touch()
    expect(slow).to_contain_text("Ready")
    expect(button(slow, "Unload slow")).to_be_focused()
    expect(page.locator("#devices")).to_contain_text("Weights 256 GiB")
    page.keyboard.press("Enter")
    expect(slow).to_contain_text("Unloaded")


def test_a_download_shows_progress_and_can_be_abandoned(visit, start, tmp_path):
    server = start({"far": "o/r"})
    publish_stalled(server.hub, tmp_path)
    far = row(visit(server, "pool"), "far")
    button(far, "Load far").click()
    expect(far).to_contain_text("Downloading 50%")
    button(far, "Unload far").click()
    expect(far).to_contain_text("Unloaded")
    expect(far.get_by_role("status")).to_have_count(0)


def test_a_double_click_unloads_once(visit, server):
    post(server, "/admin/models/load", model="agent")
    page = visit(server, "pool")
    button(page, "Unload agent").hover()
    page.mouse.down()
    page.mouse.up()
    expect(button(page, "Load agent")).to_be_enabled()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    next_polls(page)
    assert server.model("agent")["state"] == "unloaded"


def test_a_failed_load_gives_its_reason_once_and_names_stay_text(visit, start, tmp_path):
    page = visit(start({"<b>bad</b>": write_script(tmp_path / "bad", load="fail")}), "pool")
    broken = row(page, "<b>bad</b>")
    broken.get_by_role("button").click()
    expect(broken).to_contain_text("Failed")
    expect(broken.get_by_role("status")).to_contain_text("The script says no.")


def test_a_short_reply_is_a_brief_spike(visit, start):
    server = start()
    post(server, "/admin/models/load", model="agent")
    decode = chart(visit(server, "pool"), "Decode")
    expect(decode.locator("strong")).to_have_text("0")
    post(server, CHAT, model="agent", messages=user("Go on"), max_tokens=8)
    expect(decode).not_to_contain_text("peak 0")
    expect(decode.locator("strong")).to_have_text("0")
    points = decode.locator("polyline").evaluate_all(
        "all => all.map(l => l.getAttribute('points'))"
    )
    heights = [point.split(",")[1] for point in " ".join(points).split()]
    # The reply may straddle two readings.
    assert 1 <= sum(height != heights[0] for height in heights) <= 2


def test_requests_are_listed_as_they_run_and_end(visit, start):
    server = start()
    page = visit(server, "pool")
    expect(page.get_by_text("There have been none yet.")).to_be_visible()
    body = {"model": "agent", "messages": user("Stall"), "stream": True}
    with server.http.stream("POST", CHAT, json=body):
        server.http.post(CHAT, json={"model": "agent", "messages": user("x" * 5000)})
        running, failed = (page.locator(".request").nth(index) for index in range(2))
        expect(running).to_contain_text(re.compile(r"Decoding\d+ in.*1 out.*decode \d"))
        expect(failed).to_contain_text("Failedcontext_length_exceeded")
        expect(chart(page, "Queue").locator("strong")).to_have_text("1")
    expect(page.locator(".request .state")).to_have_text(["Failed", "Cancelled"])


def test_a_pull_shows_progress_and_can_be_cancelled_and_resumed(visit, start, tmp_path):
    server = start()
    publish_stalled(server.hub, tmp_path)
    page = visit(server, "pool")
    source = page.get_by_label("Model to pull")
    source.fill("/a/path.gguf")
    source.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("never a path")

    source.fill("o/r")
    button(page, "Pull").dblclick(delay=60)
    expect(page.locator("#manage")).to_contain_text("Downloading 50% of 8 MiB")
    expect(page.get_by_label("Progress of the pull")).to_have_attribute("value", HALF)
    button(page, "Cancel").click()
    expect(page.locator("#manage")).to_contain_text("Cancelled")
    server.wait_for_log(r"models/pull status=200")
    expect(row(page, "o/r")).to_have_count(0)

    let_through(server.hub)
    button(page, "Pull").click()
    expect(row(page, "o/r")).to_contain_text("Unloaded")
    assert server.hub.downloads[-1][1] > 0


def test_a_reload_shows_its_changes_or_its_error_whoever_asked(visit, start):
    server = start()
    page = visit(server, "pool")
    config = server.config_path.read_text()
    server.config_path.write_text(f"{config}limits = {{nonsense = 1}}\n")
    server.process.send_signal(signal.SIGHUP)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("changed nothing.*nonsense"))

    changed = config.replace('"agent" =', '"renamed" =')
    server.config_path.write_text(changed.replace("server = {", "server = {root_path = '/a', "))
    button(page, "Reload config").click()
    expect(page.locator("#manage")).to_contain_text("Reloaded: added renamed; removed agent.")
    expect(page.locator("#manage")).to_contain_text("only after a restart: server.root_path")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator(".model h3")).to_have_text(["renamed"])

    server.config_path.write_text("[broken")
    button(page, "Reload config").click()
    expect(page.get_by_role("alert")).to_contain_text("changed nothing")
    expect(page.locator("#reload-report")).to_be_hidden()
