"""Stored keys, limits and usage, through whole apps in this process, on scripted workers."""

import asyncio
import os
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from datetime import timedelta

import httpx2
import pytest

from app.config.settings import Settings
from app.core.errors import BudgetSpentError, ConfigError, UnauthorizedError
from app.core.requests import CompletionRequest
from app.main import create_app
from app.state import usage
from tests.fakes.pool import Reply, scripted_pool, write_script
from tests.noon import NOON

ROOT = {"authorization": "Bearer root"}
MESSAGES = [{"role": "user", "content": "Hi"}]
# Every route that takes a model's name, with the rest of a valid body.
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
    "/classify": {"input": "Hi"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": MESSAGES},
    "/api/chat": {"messages": MESSAGES},
    "/api/generate": {"prompt": "Hi"},
    "/api/embed": {"input": "Hi"},
    "/api/embeddings": {"prompt": "Hi"},
}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Client(httpx2.AsyncClient):
    """It is the admin, unless a request is given a key."""

    async def add(self, name, **limits):
        reply = await self.post("/admin/keys", json={"name": name, **limits})
        return reply.raise_for_status().json()["key"]

    async def status(self, key, path="/v1/models"):
        return (await self.get(path, headers=bearer(key))).status_code

    async def complete(self, key, prompt="1234567", **fields):
        """By default it costs 10 tokens."""
        body = {"prompt": prompt, **fields}
        return await self.post("/v1/completions", json=body, headers=bearer(key))

    async def usage(self, key="root", **query):
        reply = await self.get("/admin/usage", params=query, headers=bearer(key))
        return reply.raise_for_status().json()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def serving(tmp_path, folder):
    replies = [Reply(when="Forever", endless=True), Reply()]
    chat = write_script(tmp_path / "chat", replies=replies, cached_tokens=2, context=256)
    (lora := tmp_path / "lora.gguf").touch()
    models = {
        "secret": {"source": chat, "aliases": ["hidden"]},
        "chat": {"source": chat, "aliases": ["gpt-4o"]},
        "tuned": {"source": chat, "adapters": {"law": {"path": lora}}},
        "embed": {"source": write_script(tmp_path / "embed", task="embed")},
    }

    @asynccontextmanager
    async def serving(**server):
        server = {"admin_key": "root", "state_dir": folder, **server}
        app = create_app(Settings(server=server, models=models), make_pool=scripted_pool)
        transport = httpx2.ASGITransport(app)
        async with (
            app.router.lifespan_context(app),
            Client(transport=transport, base_url="http://127.0.0.1", headers=ROOT) as client,
        ):
            client.state = app.state
            yield client

    return serving


@pytest.fixture
async def start(serving):
    async with AsyncExitStack() as stack:
        yield lambda **server: stack.enter_async_context(serving(**server))


async def test_a_key_works_until_it_is_revoked_and_its_secret_is_nowhere(start, folder):
    server = await start()
    key = await server.add("ann")
    assert [await server.status(each) for each in (key, key + "x", "")] == [200, 401, 401]
    assert await server.status(key, "/admin/keys") == 403
    assert key not in (await server.get("/admin/keys")).text
    assert not any(key.encode() in path.read_bytes() for path in folder.iterdir())
    assert 'key="ann"' in (await server.get("/metrics")).text

    await server.post("/admin/keys/revoke", json={"name": "ann"})
    refusal = await server.get("/v1/models", headers=bearer(key))
    assert (refusal.status_code, "revoked" in refusal.text) == (401, True)
    assert 'key="ann"' not in (await server.get("/metrics")).text
    assert await (await start()).status("") == 401, "Revoking the last key opened the server"
    assert await server.status(await server.add("ann")) == 200


async def test_a_bad_key_is_refused_by_name_and_changes_nothing(start):
    server = await start(api_keys={"bob": "bob-key"})
    await server.add("ann")
    for fields, named in [
        *(({"name": name}, "name") for name in ("ann", "bob", "admin", "key-1", "a b", "")),
        ({"models": []}, "models"),
        ({"models": ["chta"]}, "chta"),
        ({"daily_tokens": 0}, "daily_tokens"),
        ({"daily_token": 5}, "daily_token"),
        *(({"expires": at}, "expires") for at in ("2001-01-01", "soon", "30", 30, "9999999999d")),
    ]:
        reply = await server.post("/admin/keys", json={"name": "new", **fields})
        assert (reply.is_client_error, named in reply.text) == (True, True), fields
    assert "config" in (await server.post("/admin/keys/revoke", json={"name": "bob"})).text
    assert (await server.post("/admin/keys/revoke", json={"name": "cy"})).status_code == 404
    listed = (await server.get("/admin/keys")).json()["data"]
    assert {key["name"] for key in listed} == {"ann", "bob", "admin"}


async def test_the_first_key_locks_nobody_out_by_surprise(start):
    keyless = await start(admin_key=None)
    assert "CORRAL_ADMIN_KEY" in (await keyless.post("/admin/keys", json={"name": "ann"})).text
    await keyless.complete("")
    await keyless.usage()

    lone = await start(admin_key=None, api_key="root")
    refusal = (await lone.post("/admin/keys", json={"name": "ann"})).text
    assert ["--force" in refusal, "state_dir" in refusal] == [True, True]
    assert "allow_anonymous" not in refusal, "that advice would open this server"
    assert await keyless.status("") == 200
    key = await lone.add("ann", force=True)
    assert await lone.status("root", "/admin/keys") == 200
    assert [await keyless.status("", path) for path in ("/v1/models", "/metrics")] == [401, 401]
    assert await keyless.status(key, "/admin/keys") == 403
    assert "needs the admin key" in (await lone.get("/admin/keys", headers=bearer(key))).text
    assert await (await start(allow_anonymous=True)).status("") == 200


async def test_a_lone_key_with_limits_cannot_make_itself_another(start):
    limits = {"ann": {"daily_tokens": 5}}
    server = await start(admin_key=None, api_keys={"ann": "k"}, key_limits=limits)
    assert await server.status("k", "/admin/keys") == 403


async def test_limits_for_a_misspelt_name_are_refused_but_do_not_stop_a_revocation(start):
    limits = {"ann": {"background": True}}
    with pytest.raises(ConfigError, match='"ann"'):
        await start(api_keys={"anne": "a"}, key_limits=limits)
    server = await start(api_keys={"ann": "a", "bob": "b"}, key_limits=limits)
    without = Settings(server={"api_keys": {"bob": "b"}, "key_limits": limits})
    server.state.keyring.update(without.server)
    assert await server.status("a") == 401


async def test_a_key_sees_and_uses_only_its_models(start):
    server = await start()
    await server.post("/admin/models/load", json={"model": "secret"})
    ann = bearer(await server.add("ann", models=["gpt-4o", "tuned:law"]))

    listed = (await server.get("/v1/models", headers=ann)).json()["data"]
    assert {model["id"] for model in listed} == {"chat", "gpt-4o", "tuned:law"}
    lists = ("/api/tags", "/api/ps", "/codex/models", "/page/status", "/page/chat-models")
    for path in (*lists, "/v1/models/none"):
        assert "secret" in (await server.get(path)).text
        assert "secret" not in (await server.get(path, headers=ann)).text, path

    for name in ("secret", "hidden", "secret:latest", "tuned"):
        for path, body in {**ROUTES, "/api/show": {}}.items():
            reply = await server.post(path, json={"model": name, **body}, headers=ann)
            assert (reply.status_code, "gpt-4o" in reply.text) == (403, True), (path, name)
        assert (await server.get(f"/v1/models/{name}", headers=ann)).status_code == 403
    respelt = await server.post("/api/generate", json={"model": "SECRET"}, headers=ann)
    assert respelt.status_code == 403

    default = await server.post("/v1/completions", json={"prompt": "Hi"}, headers=ann)
    assert default.json()["model"] == "chat"
    vectors = await server.post("/v1/embeddings", json={"input": "Hi"}, headers=ann)
    assert vectors.status_code == 404


async def test_a_spent_budget_holds_on_every_route_until_midnight(serving, monkeypatch):
    limited = {"api_keys": {"ann": "k"}, "key_limits": {"ann": {"daily_tokens": 15}}}
    async with serving(**limited) as server:
        assert [(await server.complete("k")).status_code for _ in range(3)] == [200, 200, 429]
    async with serving(**limited) as server:
        tomorrow = NOON.date() + timedelta(days=1)
        for path, body in ROUTES.items():
            reply = await server.post(path, json={"model": "chat", **body}, headers=bearer("k"))
            assert reply.status_code == 429, path
            assert "used 20 of its daily budget of 15" in reply.text
            assert f"lifts at {tomorrow} 00:00 UTC" in reply.text
        lifts = NOON + timedelta(seconds=int(reply.headers["retry-after"]))
        assert (lifts.date(), lifts.hour, lifts.minute) == (tomorrow, 0, 0)
        assert reply.headers["x-should-retry"] == "false"
        assert {model.state for model in server.state.pool.statuses()} == {"unloaded"}

        monkeypatch.setattr(usage, "today", lambda: tomorrow)
        assert (await server.complete("k")).status_code == 200


async def test_neither_a_burst_nor_an_endless_reply_outruns_a_budget(start):
    server = await start()
    for name, send in {
        "texts": lambda key: server.complete(key, "x" * 97),
        "vectors": lambda key: server.post(
            "/v1/embeddings", json={"model": "embed", "input": "x" * 400}, headers=bearer(key)
        ),
    }.items():
        key = await server.add(name, daily_tokens=250)
        statuses = [r.status_code for r in await asyncio.gather(*(send(key) for _ in range(20)))]
        assert set(statuses) == {200, 429}
        assert statuses.count(200) == (await server.usage(key))["totals"]["requests"] <= 3

    key = await server.add("endless", daily_tokens=50)
    assert (await server.complete(key, "Forever", max_tokens=-1)).status_code == 429
    assert (await server.usage(key))["totals"]["completion_tokens"] >= 50 + 256 - len("Forever")


async def test_work_with_no_request_follows_its_key(start):
    server, other = await start(), await start()
    await server.add("job", background=True, daily_tokens=5, expires="1h")
    (tenant,) = (tenant for tenant, name in server.state.keyring.names.items() if name == "job")

    async def run_a_line():
        caller = await other.state.keyring.caller(tenant)
        assert caller.background
        request = CompletionRequest(prompts=["1234567"])
        return [event async for event in other.state.service.complete(request, caller)]

    assert await run_a_line()
    with pytest.raises(BudgetSpentError):
        await run_a_line()
    await server.post("/admin/keys/revoke", json={"name": "job"})
    with pytest.raises(UnauthorizedError, match="revoked"):
        await run_a_line()


async def test_an_expired_key_is_told_when_it_expired(start):
    limits = {"old": {"expires": "2020-05-01T02:00+02:00"}, "new": {"expires": "2999-01-01"}}
    server = await start(api_keys={"old": "o", "new": "n"}, key_limits=limits)
    refusal = await server.get("/v1/models", headers=bearer("o"))
    assert (refusal.status_code, "2020-05-01 00:00 UTC" in refusal.text) == (401, True)
    assert [await server.status("o", "/health"), await server.status("n")] == [200, 200]


async def test_usage_is_by_key_model_and_user_and_private(start, folder, monkeypatch):
    monkeypatch.setattr(usage, "USERS_PER_DAY", 2)
    server = await start()
    ann, bob = await server.add("ann"), await server.add("bob")
    for user in ("u1", "u1", "u2", "u3", "u4", {"not": "text"}):
        await server.complete(ann, "private", model="gpt-4o", user=user)
    message = {**ROUTES["/v1/messages"], "metadata": {"user_id": "u'; --"}}
    await server.post("/v1/messages", json=message, headers=bearer(bob))
    await server.post("/tokenize", json=ROUTES["/tokenize"], headers=bearer(bob))

    own = await server.usage(ann)
    assert [(r["key"], r["model"], r["user"], r["requests"]) for r in own["data"]] == [
        ("ann", "chat", user, n) for user, n in [("", 1), ("(others)", 2), ("u1", 2), ("u2", 1)]
    ]
    totals = {"requests": 6, "prompt_tokens": 42, "cached_tokens": 12, "completion_tokens": 18}
    assert own["totals"] == totals
    assert [(r["user"], r["requests"]) for r in (await server.usage(bob))["data"]] == [
        ("u'; --", 1)
    ]
    assert b"private" not in (folder / "corral.db").read_bytes()

    await server.post("/admin/keys/revoke", json={"name": "ann"})
    assert (await server.usage(await server.add("ann")))["data"] == []
    assert (await server.usage(by="key"))["data"][0] == {"key": "ann", **totals}
    assert (await server.usage(since="2999-01-01"))["data"] == []
    assert await server.usage(by="key,model") == await server.usage(by=["key", "model"])
    for query in ("since=lately", "since=7", "by=tenant"):
        assert query.partition("=")[0] in (await server.get(f"/admin/usage?{query}")).text


async def test_two_servers_share_keys_revocations_and_budgets(start, monkeypatch):
    monkeypatch.setattr(usage, "_SYNC_SECONDS", 0.05)
    first, second = await start(), await start(api_keys={"ann": "another-ann"})
    key = await first.add("ann", daily_tokens=15)
    assert [(await each.complete(key)).status_code for each in (first, second)] == [200, 200]
    async with asyncio.timeout(60):
        while (await first.usage(key))["totals"]["requests"] < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    # A report syncs before it reads, so only the next sync is sure to have seen both requests.
    await first.usage(key)
    assert (await first.complete(key)).status_code == 429
    await second.post("/admin/keys/revoke", json={"name": "stored:ann"})
    assert [await first.status(key), await second.status("another-ann")] == [401, 200]


async def test_a_locked_database_delays_no_reply_and_loses_no_usage(start, folder):
    server = await start()
    key = await server.add("ann")
    with closing(sqlite3.connect(folder / "corral.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert [(await server.complete(key)).status_code for _ in range(3)] == [200] * 3
    assert (await server.usage(key))["totals"]["requests"] == 3


async def test_a_server_with_no_state_folder_serves_and_says_what_is_off(start, folder, caplog):
    folder.touch()
    server = await start(api_keys={"ann": "k"}, key_limits={"ann": {"daily_tokens": 5}})
    assert [(await server.complete("k")).status_code for _ in range(2)] == [200, 429]
    for reply in (
        await server.post("/admin/keys", json={"name": "bob"}),
        await server.get("/admin/usage"),
        await server.get("/admin/keys"),
    ):
        assert "server.state_dir" in reply.text
    assert "server.state_dir" in caplog.text
    assert await (await start(admin_key=None)).status("") == 200

    folder.unlink()
    assert (await server.usage())["totals"]["requests"] == 1
    assert await server.status(await server.add("bob")) == 200


@pytest.mark.parametrize("damage", ["garbage", "one page", "emptied", "deleted", "private"])
async def test_damage_never_opens_a_server_that_had_keys(serving, folder, damage):
    if damage == "private" and os.geteuid() == 0:
        pytest.skip("root can read any folder")
    async with serving() as server:
        key = await server.add("ann")
    path = folder / "corral.db"
    sound = path.read_bytes()
    {
        "garbage": lambda: path.write_bytes(b"garbage" * 1000),
        "one page": lambda: path.write_bytes(sound[:4096] + b"\xff" * 4096 + sound[8192:]),
        "emptied": lambda: path.write_bytes(b""),
        "deleted": path.unlink,
        "private": lambda: folder.chmod(0),
    }[damage]()
    damaged = path.read_bytes() if damage in ("garbage", "one page") else None
    async with serving() as server:
        stored = 401 if damage in ("emptied", "deleted") else 503
        assert [await server.status(each) for each in ("", key)] == [401, stored]
        assert (await server.complete("root")).is_success
    folder.chmod(0o700)
    assert damaged is None or path.read_bytes() == damaged


async def test_damage_does_not_close_a_server_that_had_none(start, folder):
    folder.mkdir()
    (folder / "corral.db").write_bytes(b"garbage" * 1000)
    server = await start(admin_key=None)
    assert await server.status("") == 200
    assert "damaged" in (await server.get("/admin/usage")).text
