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
    picker,
    publish_stalled,
    pull,
    row,
    say,
    serve_too,
    write_config,
)
from tests.api.wire import CHAT, post, user
from tests.fakes.agent import write_agent
from tests.fakes.pool import Reply, write_script

pytestmark = pytest.mark.slow


def test_loading_shows_progress_and_memory_and_keeps_the_focus(visit, server, tmp_path):
    gate = tmp_path / "gate"
    source = write_agent(tmp_path / "slow", load="gate", gate=str(gate), memory={"CPU": 2**38})
    serve_too(server, {"slow": source})
    page = visit(server, "pool")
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


def test_a_download_shows_progress_and_can_be_abandoned(visit, server, tmp_path):
    publish_stalled(server.hub, tmp_path, "o/far")
    serve_too(server, {"far": "o/far"})
    page = visit(server, "pool")
    far = row(page, "far")
    button(far, "Load far").click()
    expect(far).to_contain_text("Downloading 50%")
    button(far, "Unload far").click()
    expect(far).to_contain_text("Unloaded")
    expect(far.get_by_role("status")).to_have_count(0)
    button(page, "Delete the unfinished o/far").click()
    expect(page.locator("#report")).to_have_text("Deleted the unfinished download of o/far.")
    expect(page.locator(".download", has_text="o/far")).to_have_count(0)
    assert not list(server.folder.glob("cache/models/o--far"))

    server.hub.rate_limits["file"].append({"Retry-After": "600"})
    button(far, "Load far").click()
    expect(far).to_contain_text("the Hub has asked for a pause")
    button(far, "Unload far").click()
    expect(far.locator(".notice:visible")).to_have_count(0)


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


def test_a_failed_load_gives_its_reason_once_and_names_stay_text(visit, server, tmp_path):
    serve_too(server, {"<b>bad</b>": write_script(tmp_path / "bad", load="fail")})
    page = visit(server, "pool")
    broken = row(page, "<b>bad</b>")
    broken.get_by_role("button").click()
    expect(broken).to_contain_text("Failed")
    expect(broken.get_by_role("status")).to_contain_text("The script says no.")


def test_a_short_reply_is_a_brief_spike(visit, server):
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


def test_requests_are_listed_as_they_run_and_end(visit, server):
    page = visit(server, "pool")
    body = {"model": "agent", "messages": user("Stall"), "stream": True}
    with server.http.stream("POST", CHAT, json=body):
        server.http.post(CHAT, json={"model": "agent", "messages": user("x" * 5000)})
        running, failed = (page.locator(".request").nth(index) for index in range(2))
        expect(running).to_contain_text(re.compile(r"Decoding\d+ in.*1 out.*decode \d"))
        expect(failed).to_contain_text("FailedThe prompt did not fit into the context.")
        expect(chart(page, "Queue").locator("strong")).to_have_text("1")
    expect(page.locator(".request").nth(1)).to_contain_text("Cancelled")
    server.http.post(CHAT, json={"model": "agent"})
    expect(page.locator(".request").first).to_contain_text("It was not valid.")


def test_a_pull_can_wait_be_cancelled_be_resumed_and_be_deleted(visit, server, tmp_path):
    publish_stalled(server.hub, tmp_path, "o/r")
    page = visit(server, "pool")
    manage = pull(page, "/a/path.gguf")
    expect(page.get_by_role("alert")).to_contain_text("never a path")

    # The Hub goes on asking until the wait has been seen, since a single one is easily missed.
    server.hub.rate_limits["file"] += [{"Retry-After": "1"}] * 5
    page.get_by_label("Model to pull").fill("o/r")
    button(page, "Pull").dblclick(delay=60)
    expect(manage).to_contain_text("The Hub asks for a wait of 1 s.")
    server.hub.rate_limits["file"].clear()
    expect(manage).to_contain_text("Downloading 50% of 8 MiB")
    expect(page.get_by_label("Progress of the pull")).to_have_attribute("value", HALF)
    next_polls(page)
    expect(page.locator(".download", has_text="o/r")).to_have_count(0)
    button(page, "Cancel").click()
    expect(manage).to_contain_text("Cancelled")
    expect(button(page, "Delete the unfinished o/r")).to_be_visible()
    expect(row(page, "o/r")).to_have_count(0)

    let_through(server.hub)
    button(page, "Pull").click()
    expect(row(page, "o/r")).to_contain_text("Unloaded")
    expect(page.locator("#report")).to_have_text("Pulled o/r.")
    assert server.hub.downloads[-1][1] > 0
    next_polls(page)
    serve_too(server, {})
    expect(page.locator("#report")).to_be_hidden()

    button(page, "Delete o/r").click()
    expect(page.locator("#report")).to_have_text("Deleted o/r.")
    expect(row(page, "o/r")).to_have_count(0)
    expect(page.locator(".download", has_text="o/r")).to_have_count(0)
    assert not list(server.folder.glob("cache/models/o--r/**/*.gguf*"))


def test_a_reload_shows_its_changes_or_its_error_whoever_asked(visit, server):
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
    expect(page.locator("#report")).to_be_hidden()


def test_a_late_reading_of_the_old_error_does_not_hide_a_reload(visit, server):
    held = []

    def hold_the_first(route):
        if held:
            route.continue_()
        else:
            held.append((route, route.fetch()))

    page = visit(server, "pool")
    server.config_path.write_text("[broken")
    button(page, "Reload config").click()
    expect(page.get_by_role("alert")).to_contain_text("changed nothing")
    page.route("**/admin/reload", hold_the_first)
    while not held:
        next_polls(page)
    write_config(server)
    button(page, "Reload config").click()
    expect(page.locator("#report")).to_contain_text("Reloaded")
    ((route, old_error),) = held
    route.fulfill(response=old_error)
    next_polls(page)
    expect(page.get_by_role("alert")).to_have_count(0)
    assert page.locator("#report").is_visible()


def test_a_long_prefill_shows_its_progress_and_its_true_rate(visit, server, tmp_path):
    slow = [Reply(passes=[(100, 2.0), (300, 6.0)])]
    gate = tmp_path / "gate"
    serve_too(server, {"slow": write_agent(tmp_path / "slow.json", replies=slow, gate=str(gate))})
    page = visit(server, "chat")
    picker(page).select_option("slow")
    prefill = page.locator("figure", has_text="Prefill")
    reply = say(page, "x" * 350)
    expect(reply).to_contain_text("Prefilling 400 tokens")
    expect(reply.get_by_role("progressbar")).to_be_visible()
    expect(prefill).to_contain_text("timing the first pass")
    expect(page.locator("figure", has_text="Queue").locator("strong")).to_have_text("1")
    gate.touch()
    expect(reply.get_by_role("progressbar")).to_have_attribute("value", "0.25")
    expect(page.locator(".request .state").first).to_have_text("Prefilling 25%")
    next_polls(page)
    expect(prefill.locator("strong")).to_have_text("50")
    gate.touch()
    expect(prefill.locator("strong")).to_have_text("0")
    expect(prefill).to_contain_text("peak 50")
    expect(reply.locator("footer")).to_contain_text("3 tokens")
    expect(say(page, "More")).to_contain_text(re.compile(r"Prefilling.*about \d+%"))
    button(page, "Stop").click()
