import pytest

from tests.api.batches.helpers import jsonl, line
from tests.api.web.browser.conftest import serve_page
from tests.api.web.browser.steps import (
    ask,
    button,
    enter_key,
    expect,
    go,
    kill,
    next_polls,
    parses,
    restart,
    row,
    serve_too,
    write_config,
)
from tests.api.wire import CHAT, user

pytestmark = pytest.mark.slow


def use_key(page, key):
    button(page, "API key").click()
    enter_key(page, key)


def holding(name):
    return {"authorization": f"Bearer {name}-key"}


def chat_as(server, name):
    body = {"model": "agent", "messages": user("Hi")}
    return server.http.post(CHAT, json=body, headers=holding(name)).raise_for_status()


def submit_as(server, name, *texts):
    content = jsonl(line(index, text, model="agent") for index, text in enumerate(texts))
    form = {"files": {"file": ("in.jsonl", content)}, "data": {"purpose": "batch"}}
    file = server.http.post("/v1/files", headers=holding(name), **form).json()
    body = {"input_file_id": file["id"], "endpoint": CHAT}
    return server.http.post("/v1/batches", json=body, headers=holding(name)).json()["id"]


def test_it_asks_again_for_a_wrong_key_and_can_be_dismissed(visit, keyed):
    page = visit(keyed, "pool")
    enter_key(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("refused that key")
    next_polls(page)
    assert not page.get_by_role("dialog").is_visible()
    use_key(page, "admin-key")
    expect(row(page, "agent").get_by_role("button")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_replies_are_not_sent_for_parsing_while_the_key_is_refused(visit, keyed):
    page = visit(keyed, "chat")
    enter_key(page, "ann-key")
    reply = ask(page, "Hi")
    use_key(page, "wrong")
    with page.expect_response("**/page/markdown"):
        page.reload()
    expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    with parses(page) as requests:
        page.wait_for_event("request", lambda request: "page/status" in request.url)
        enter_key(page, "ann-key")
        expect(reply.locator(".answer p")).to_have_text("Hello there.")
    assert [request.headers["authorization"] for request in requests] == ["Bearer ann-key"]


def test_a_users_key_is_told_what_it_can_do_and_sees_only_its_own(visit, keyed):
    for name in ("ann", "bob"):
        chat_as(keyed, name)
    page = visit(keyed, "pool")
    enter_key(page, "admin-key")
    expect(page.locator(".request").first).to_contain_text("bob")
    expect(page.locator("#usage th")).to_have_text(["ann", "bob"])
    totals = keyed.http.get("/admin/usage", headers=holding("bob")).json()["totals"]
    expect(page.locator("#usage tr").last.locator("td")).to_have_text(
        [f"{count:,}" for count in totals.values()]
    )

    use_key(page, "ann-key")
    expect(page.locator("#access")).to_contain_text("The key “ann” can chat and see its own")
    expect(page.locator(".request").first).to_contain_text("ann")
    expect(page.locator("#usage th")).to_have_text(["ann"])
    expect(row(page, "agent")).to_contain_text("Ready")
    assert "bob" not in page.content()
    for role in ("figure", "alert", "button"):
        expect(page.locator("#pool").get_by_role(role)).to_have_count(0)


@pytest.mark.parametrize("how", ["cleared", "revoked"])
def test_the_admins_data_goes_with_its_key(visit, keyed, how):
    chat_as(keyed, "bob")
    page = visit(keyed, "pool")
    enter_key(page, "admin-key")
    button(page, "Reload config").click()
    data = ("bob", "agent", "KV cache", "Reloaded")
    for each in data:
        expect(page.locator("#pool")).to_contain_text(each)
    expect(page.locator("polyline").first).to_be_attached()
    if how == "cleared":
        use_key(page, "")
    else:
        serve_too(keyed, {}, server={"admin_key": "new-key"})
    try:
        expect(page.get_by_role("dialog")).to_contain_text("kept until")
        expect(page.locator("#banner")).to_contain_text("Enter one")
        assert [each for each in (*data, "polyline") if each in page.content()] == []
    finally:
        write_config(keyed)
        keyed.http.post("/admin/reload", headers=holding("new"))


def test_a_reload_names_the_keys_and_limits_that_changed(visit, keyed):
    page = visit(keyed, "pool")
    enter_key(page, "admin-key")
    keys = {"ann": "ann-key", "bob": "bob-key", "eve": "eve-key"}
    server = {"api_keys": keys, "key_limits": {"bob": {"daily_tokens": 9}}}
    write_config(keyed, server=server, limits={"images": 3})
    button(page, "Reload config").click()
    expect(page.locator("#report")).to_have_text(
        "Reloaded: added the key eve; changed the key bob; "
        "changed server.api_keys, server.key_limits, limits.images."
    )


def test_a_key_cancels_its_own_batches_and_an_admin_anyones(visit, keyed):
    anns, bobs = (submit_as(keyed, name, "Hi", "Stall", "Hi") for name in ("ann", "bob"))
    page = visit(keyed, "pool")
    enter_key(page, "ann-key")
    batches = page.locator(".batch")
    expect(batches).to_contain_text(["2 of 3 answered"])
    expect(batches).to_contain_text([anns])
    assert bobs not in page.content()
    button(page, f"Cancel {anns}").click()
    expect(batches).to_contain_text(["Cancelled2 of 3 answered · 1 in the error file"])

    use_key(page, "admin-key")
    page.confirms = False
    button(page, f"Cancel {bobs}").click()
    next_polls(page)
    expect(batches.first).to_contain_text("bob · agentRunning")
    page.confirms = True
    button(page, f"Cancel {bobs}").click()
    expect(batches.locator(".state")).to_have_text(["Cancelled"] * 2)
    expect(batches.get_by_role("button")).to_have_count(0)


def test_the_page_follows_a_server_that_gains_keys_and_restarts_without(visit, tmp_path):
    with serve_page(tmp_path, key="admin-key", admin_key="admin-key") as server:
        page = visit(server, "chat")
        ask(page, "Hi")
        go(page, "Pool")
        expect(page.locator("#access")).to_contain_text("You can chat without a key.")
        next_polls(page)
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert "status=40" not in server.log
        use_key(page, "wrong")
        expect(page.locator("#access")).to_contain_text("does not know the key")

        serve_too(server, {}, server={"api_keys": ["secret"]})
        button(page.get_by_role("dialog"), "Cancel").click()
        kill(server)
        del server.config["server"]["admin_key"]
        write_config(server)
        with restart(server):
            expect(button(page, "Load agent")).to_be_visible()
            expect(page.locator(".notice:visible")).to_have_count(0)
            go(page, "Chat")
            expect(ask(page, "Format").get_by_role("heading", name="Plan")).to_be_visible()
