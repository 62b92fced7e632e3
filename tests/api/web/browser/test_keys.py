import pytest

from tests.api.web.browser.steps import ask, button, enter_key, expect, go, next_polls, row
from tests.api.wire import CHAT, post, user

pytestmark = pytest.mark.slow


def use_key(page, key):
    button(page, "API key").click()
    enter_key(page, key)


def test_it_asks_again_for_a_wrong_key_and_can_be_dismissed(visit, start):
    page = visit(start(key="secret", server={"api_keys": ["secret"]}), "pool")
    enter_key(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("refused that key")
    use_key(page, "secret")
    expect(button(page, "Load agent")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_replies_are_not_sent_for_parsing_while_the_key_is_refused(visit, start):
    page = visit(start(key="secret", server={"api_keys": ["secret"]}), "chat")
    enter_key(page, "secret")
    reply = ask(page, "Hi")
    use_key(page, "wrong")
    page.clock.install()
    with page.expect_response("**/page/markdown"):
        page.reload()
    expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    keys = []
    page.on("request", lambda r: "markdown" in r.url and keys.append(r.headers["authorization"]))
    page.clock.run_for(10_000)
    enter_key(page, "secret")
    expect(reply.locator(".answer p")).to_have_text("Hello there.")
    assert keys == ["Bearer secret"]


def test_a_users_key_is_told_what_it_can_do_and_sees_only_its_own(visit, start):
    keys = {"api_keys": {"ann": "ann-key", "bob": "bob-key"}, "admin_key": "admin-key"}
    server = start(key="bob-key", server=keys)
    post(server, CHAT, model="agent", messages=user("Hi"))
    page = visit(server, "chat")
    enter_key(page, "admin-key")
    go(page, "Pool")
    expect(page.locator(".request")).to_contain_text(["bob"])

    use_key(page, "ann-key")
    expect(page.locator("#access")).to_contain_text("The key “ann” can chat and see its own")
    go(page, "Chat")
    ask(page, "Hi")
    go(page, "Pool")
    expect(page.locator(".request")).to_contain_text(["ann"])
    expect(page.locator(".request")).to_have_count(1)
    expect(row(page, "agent")).to_contain_text("Ready")
    for role in ("figure", "alert", "button"):
        expect(page.locator("#pool").get_by_role(role)).to_have_count(0)


def test_an_admin_key_alone_asks_nothing_of_a_visitor(visit, start):
    server = start(server={"admin_key": "admin-key"})
    page = visit(server, "chat")
    ask(page, "Hi")
    go(page, "Pool")
    expect(page.locator("#access")).to_contain_text("You can chat without a key.")
    next_polls(page)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert "status=401" not in server.log
    use_key(page, "wrong")
    expect(page.locator("#access")).to_contain_text("does not know the key")
    use_key(page, "admin-key")
    expect(button(page, "Unload agent")).to_be_visible()
    expect(page.locator("#access")).to_be_hidden()
