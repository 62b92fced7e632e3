import logging

import pytest

from app.api.request_list import RECENT_REQUESTS
from app.cli.logs import TextFormatter
from tests.api.wire import CHAT


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "corral.access")
    return lambda: [record for record in caplog.records if record.name == "corral.access"]


@pytest.mark.parametrize(
    ("offered", "kept"), [("trace-1", True), ("a b", False), ("a" * 200, False)]
)
async def test_a_clients_id_is_kept_if_it_is_tidy(connect, lines, offered, kept):
    reply = await connect().get("/v1/models", headers={"x-request-id": offered})
    [line] = lines()
    assert reply.headers["x-request-id"] == line.fields["id"]
    assert (line.fields["id"] == offered) == kept


async def test_a_bug_still_gets_an_id_and_a_line(connect, lines):
    client = connect()
    client.app.get("/bug")(lambda: 1 / 0)
    reply = await client.get("/bug")
    [line] = lines()
    assert reply.status_code == line.fields["status"] == 500
    assert reply.headers["x-request-id"] == line.fields["id"]


async def test_polling_is_logged_only_when_refused(connect, lines):
    client = connect(api_key="k")
    await client.get("/health")
    await client.get("/metrics", headers={"x-api-key": "k"})
    await client.get("/metrics")
    assert [(line.fields["path"], line.fields["status"]) for line in lines()] == [("/metrics", 401)]


async def test_a_path_stays_on_its_line_and_a_query_stays_out(connect, lines):
    await connect().get("/a%0Ab%1B?key=secret")
    text = TextFormatter().format(lines()[0])
    assert 'path="/a\\nb\\u001b" status=404' in text
    assert "secret" not in text


async def keys_seen(client, key):
    reply = await client.get("/admin/requests", headers={"x-api-key": key})
    return [request["key"] for request in reply.json()["data"]]


async def test_the_admin_sees_every_key_and_no_stranger(connect):
    client = connect(api_keys={"alice": "a", "bob": "b"}, admin_key="root")
    for key in ("a", "b", "wrong"):
        await client.post(CHAT, json={}, headers={"x-api-key": key})
    assert await keys_seen(client, "root") == ["bob", "alice"]


async def test_the_list_keeps_the_newest(connect):
    client = connect()
    for number in range(RECENT_REQUESTS + 2):
        await client.post(CHAT, json={}, headers={"x-request-id": str(number)})
    ids = [request["id"] for request in (await client.get("/admin/requests")).json()["data"]]
    assert ids == [str(number) for number in range(RECENT_REQUESTS + 1, 1, -1)]
