import re

import pytest

from tests.api.web.browser.steps import (
    HALF,
    ask,
    button,
    composer,
    expect,
    go,
    let_through,
    next_polls,
    picker,
    publish_stalled,
    row,
    say,
    serve_too,
)
from tests.api.wire import CHAT, user
from tests.fakes.agent import png, write_agent
from tests.fakes.pool import write_script

pytestmark = pytest.mark.slow


@pytest.fixture
def page(visit, server):
    return visit(server, "chat")


def configure(page, **fields):
    button(page, "Settings").click()
    for label, value in fields.items():
        page.get_by_label(label.replace("_", " ")).fill(value)
    page.keyboard.press("Escape")


def attach(page, content):
    with page.expect_file_chooser() as chooser:
        button(page, "Add image").press("Enter")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": content})
    expect(button(page, "Remove image")).to_be_visible()


def sent(server):
    """The text of each message in the last prompt."""
    return re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", server.last_prompt(), re.DOTALL)


def test_a_chat_has_history_settings_and_timings(page, server):
    configure(page, System_prompt="Be brief.", Temperature="0.25")
    expect(ask(page, "Hi").locator("footer")).to_contain_text("3 tokens")
    expect(ask(page, "More").locator("footer")).to_contain_text("tokens/s")
    assert server.last_job().sampling.temperature == 0.25
    assert sent(server) == ["Be brief.", "Hi", "Hello there.", "More"]
    button(page, "New chat").click()
    ask(page, "Again")
    assert sent(server) == ["Be brief.", "Again"]


def test_reasoning_is_folded_away_and_sent_back(page, server):
    reply = ask(page, "Ponder")
    expect(reply.get_by_text("Four.")).to_be_visible()
    expect(reply.get_by_text("Two and two.")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Two and two.")).to_be_visible()
    ask(page, "Why?")
    assert sent(server)[1] == "<think>Two and two.</think>Four."


def test_an_image_reaches_the_model(page, server):
    attach(page, png())
    ask(page, "Look")
    expect(page.get_by_role("img", name="Your image")).to_be_visible()
    assert "[image]" in server.last_prompt()


def test_a_reload_keeps_the_conversation_its_settings_and_the_draft(visit, server, tmp_path):
    serve_too(server, {"other": write_agent(tmp_path / "other.json")})
    page = visit(server, "chat")
    configure(page, System_prompt="Be brief.", Temperature="0.25")
    attach(page, png())
    ask(page, "Look")
    expect(say(page, "Stall")).to_contain_text("So far")
    picker(page).select_option("other")
    composer(page).fill("Half a thought")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Hello there.", "So far"])
    expect(page.locator("footer")).to_contain_text(["3 tokens", "Stopped"])
    expect(composer(page)).to_have_value("Half a thought")
    expect(picker(page)).to_have_value("other")

    picker(page).select_option("agent")
    expect(say(page, "Next")).to_contain_text("So far")
    assert server.last_job().sampling.temperature == 0.25
    assert sent(server) == ["Be brief.", "[image]Look", "Hello there.", "Stall", "So far", "Next"]


def test_an_image_too_large_to_keep_costs_only_itself(page, server):
    large = png() + bytes(6 * 2**20)
    for text, image in (("Small", png()), ("Large", large)):
        attach(page, image)
        ask(page, text)
    attach(page, large)
    page.reload()
    expect(page.locator(".user").last).to_contain_text("too large to keep")
    expect(page.get_by_role("alert")).to_contain_text("had not sent were too large to keep")
    ask(page, "Next")
    assert sent(server) == ["[image]Small", "Hello there.", "Large", "Hello there.", "Next"]


def test_a_double_click_sends_once_and_stops_once(page, server):
    expect(picker(page)).to_have_value("agent")
    composer(page).fill("Stall")
    button(page, "Send").dblclick(delay=60)
    expect(page.locator(".assistant")).to_contain_text("So far")
    expect(button(page, "Stop")).to_be_visible()
    composer(page).fill("Not yet")
    button(page, "Stop").dblclick(delay=60)
    next_polls(page)
    expect(page.locator(".assistant")).to_contain_text(["Stopped"])
    expect(composer(page)).to_have_value("Not yet")
    expect(composer(page)).to_be_focused()
    server.wait_until(lambda: server.model("agent")["running"] == 0)


def test_a_message_stopped_before_its_reply_is_still_sent(page, server):
    expect(say(page, "Queue")).to_contain_text("Queued")
    composer(page).fill("Never mind")
    button(page, "Stop").click()
    ask(page, "Never mind")
    expect(page.locator(".bubble")).to_have_text(["Queue", "Never mind"])
    assert sent(server) == ["Queue", "Never mind"]


def test_a_refused_message_comes_back_and_a_broken_reply_says_why(page):
    say(page, "x" * 5000)
    expect(page.get_by_role("alert")).to_contain_text("The context is full. Start a new chat")
    expect(composer(page)).to_have_value("x" * 5000)
    expect(page.locator(".turn")).to_have_count(0)
    expect(say(page, "Break")).to_contain_text("The step failed.")


def test_the_token_limit_is_named(page):
    configure(page, Max_tokens="2")
    expect(ask(page, "Hi")).to_contain_text("Cut off at “Max tokens”")


def test_the_last_exchange_can_be_regenerated_and_edited(page, server):
    ask(page, "One")
    ask(page, "Two")
    configure(page, Max_tokens="1")
    button(page, "Regenerate").click()
    expect(page.locator(".answer")).to_have_text(["Hello there.", "Hello"])
    assert sent(server) == ["One", "Hello there.", "Two"]

    editor = page.get_by_label("Edited text")
    button(page, "Edit").click()
    editor.fill("Dropped")
    editor.press("Escape")
    button(page, "Edit").click()
    expect(editor).to_have_value("Two")
    editor.fill("x" * 5000)
    editor.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("context is full")
    expect(editor).to_have_value("x" * 5000)
    expect(page.locator(".answer")).to_have_text(["Hello there.", "Hello"])

    configure(page, Max_tokens="")
    editor.fill("Three")
    button(page, "Resend").click()
    expect(page.locator(".answer")).to_have_text(["Hello there.", "Hello there."])
    expect(page.locator(".bubble")).to_have_text(["One", "Three"])
    assert sent(server) == ["One", "Hello there.", "Three"]


def test_only_models_that_may_chat_are_offered(visit, server, tmp_path):
    models = {
        "embed": write_script(tmp_path / "embed", task="embed"),
        "far": "owner/repo",
        "rerank": write_script(tmp_path / "rerank", task="rerank"),
    }
    serve_too(server, models)
    page = visit(server, "pool")
    go(page, "Chat")
    expect(picker(page).locator("option")).to_have_text(["agent", "far"])
    expect(picker(page).locator("optgroup")).to_have_text("far")
    expect(picker(page)).to_have_value("agent")


def test_a_message_shows_its_models_download_and_load(visit, server, tmp_path):
    gate = tmp_path / "gate"
    slow = write_agent(tmp_path / "slow.json", load="gate", gate=str(gate))
    publish_stalled(server.hub, tmp_path, "o/chat")
    serve_too(server, {"far": "o/chat", "slow": {"source": slow, "aliases": ["nickname"]}})
    page = visit(server, "chat")
    for model, stage, release in (
        ("far", "Downloading the model… 50%", lambda: let_through(server.hub)),
        ("nickname", "Loading the model… 50%", gate.touch),
    ):
        picker(page).select_option(model)
        reply = say(page, "Hi")
        expect(reply).to_contain_text(stage)
        expect(reply.get_by_role("progressbar")).to_have_attribute("value", HALF)
        release()
        expect(reply).to_contain_text("3 tokens")
        expect(reply.get_by_role("progressbar")).to_have_count(0)


def test_a_load_that_waits_for_an_eviction_says_so(visit, server, tmp_path):
    serve_too(server, {"next": write_agent(tmp_path / "next.json")}, pool={"max_models": 1})
    page = visit(server, "chat")
    waiting = "Waiting for another model to finish its work and make room"
    body = {"model": "agent", "messages": user("Stall"), "stream": True}
    with server.http.stream("POST", CHAT, json=body):
        picker(page).select_option("next")
        reply = say(page, "Hi")
        expect(reply).to_contain_text(waiting)
        go(page, "Pool")
        expect(row(page, "next")).to_contain_text(waiting)
        expect(row(page, "next").locator(".state")).to_have_text("Waiting")
    expect(reply).to_contain_text("3 tokens")
    expect(row(page, "next").locator(".notice:visible")).to_have_count(0)


def test_a_removed_model_is_not_replaced_in_silence(visit, server, tmp_path):
    other = {"other": write_agent(tmp_path / "other.json")}
    serve_too(server, other)
    page = visit(server, "chat")
    picker(page).select_option("other")
    serve_too(server, {})
    expect(page.get_by_role("status")).to_contain_text("other is no longer available")
    composer(page).fill("Hi")
    composer(page).press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not sent, because no model is chosen")
    expect(composer(page)).to_have_value("Hi")
    next_polls(page)
    serve_too(server, other)
    expect(picker(page)).to_have_value("other")
    expect(page.locator(".notice:visible")).to_have_count(0)


@pytest.mark.parametrize("heartbeat", [15, 0.01], ids=["in the headers", "after the headers"])
def test_a_model_that_cannot_see_an_earlier_image_says_so(visit, server, tmp_path, heartbeat):
    text = write_agent(tmp_path / "text.json", vision=False)
    serve_too(server, {"text": text}, server={"heartbeat": heartbeat})
    page = visit(server, "chat")
    picker(page).select_option("agent")
    attach(page, png())
    expect(ask(page, "Look")).not_to_contain_text("cannot see")
    picker(page).select_option("text")
    reply = ask(page, "And now?")
    expect(reply).to_contain_text("cannot see the earlier images")
    page.reload()
    expect(reply).to_contain_text("cannot see the earlier images")


def test_stopping_before_the_first_token_keeps_the_old_reply_and_the_edit(page, server):
    server.gate.touch()
    ask(page, "Gated")
    button(page, "Regenerate").click()
    expect(page.locator(".answer")).to_have_text([""])
    button(page, "Stop").click()
    expect(page.locator(".answer")).to_have_text(["Hello there."])

    button(page, "Edit").click()
    editor = page.get_by_label("Edited text")
    editor.fill("Gated again")
    page.reload()
    expect(editor).to_have_value("Gated again")
    expect(picker(page)).to_have_value("agent")
    editor.press("Enter")
    expect(page.locator(".bubble")).to_have_text(["Gated again"])
    page.keyboard.press("Escape")
    expect(editor).to_have_value("Gated again")
    expect(page.locator(".answer")).to_have_text(["Hello there."])
    expect(button(page, "History")).to_be_hidden()


def test_whatever_is_replaced_can_be_had_back(page, server):
    def reopen(text):
        button(page, "History").click()
        page.get_by_role("group", name="History").get_by_role("button", name=text).click()

    ask(page, "Ponder")
    button(page, "Edit").click()
    page.get_by_label("Edited text").fill("Stall")
    button(page, "Resend").click()
    expect(page.locator(".answer")).to_have_text(["So far"])
    page.keyboard.press("Escape")
    expect(page.locator("footer")).to_have_text("Stopped")
    button(page, "New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.reload()
    reopen("So far")
    expect(page.locator(".bubble")).to_have_text(["Stall"])
    reopen("Four.")
    ask(page, "Why?")
    assert sent(server) == ["Ponder", "<think>Two and two.</think>Four.", "Why?"]
    reopen("So far")
    expect(page.locator(".answer")).to_have_text(["So far"])


@pytest.mark.parametrize("has_headers", [True, False])
def test_the_reason_for_a_cut_stream_stays(page, has_headers):
    page.route(
        "**/chat/completions",
        lambda route: route.fulfill(body=": ping\n\n") if has_headers else route.abort(),
    )
    say(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server failed")
    next_polls(page)
    assert page.get_by_role("alert").is_visible()
    expect(composer(page)).to_have_value("Hi")
