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
    say,
)
from tests.e2e.server import serve_scripted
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


def test_a_reload_keeps_the_conversation_its_settings_and_the_draft(visit, start, tmp_path):
    server = start({"other": write_agent(tmp_path / "other.json")})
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


def test_only_models_that_may_chat_are_offered(visit, tmp_path):
    models = {
        "embed": write_script(tmp_path / "embed", task="embed"),
        "far": "owner/repo",
        "rerank": write_script(tmp_path / "rerank", task="rerank"),
        "chat": write_script(tmp_path / "chat"),
    }
    with serve_scripted(models, hub={"offline": True, "cache_dir": tmp_path / "cache"}) as server:
        page = visit(server, "pool")
        go(page, "Chat")
        expect(picker(page).locator("option")).to_have_text(["chat", "far"])
        expect(picker(page).locator("optgroup")).to_have_text("far")
        expect(picker(page)).to_have_value("chat")


def test_a_message_shows_its_models_download_and_load(visit, start, tmp_path):
    gate = tmp_path / "gate"
    slow = write_agent(tmp_path / "slow.json", load="gate", gate=str(gate))
    server = start({"far": "o/r", "slow": {"source": slow, "aliases": ["nickname"]}})
    publish_stalled(server.hub, tmp_path)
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
