"""What a key owns, and what it may change for others."""

import asyncio

import pytest

from tests.fakes.pool import Reply, jobs_of, write_script
from tests.pool.harness import until


@pytest.fixture
def models(tmp_path):
    replies = [Reply(when="Wait", then="wait"), Reply()]
    chat = write_script(tmp_path / "chat", replies=replies, gate=str(tmp_path / "gate"))
    return {
        "chat": {"source": chat},
        "embed": {"source": write_script(tmp_path / "e", task="embed")},
    }


def config(models, **keys):
    return {"models": models, "server": {"api_keys": keys, "admin_key": "root"}}


async def traces(live, key, response):
    """Whether the key can find that request, by each way that there is."""
    headers, later = {"x-api-key": key}, {"input": "b", "previous_response_id": response["id"]}
    reference = [{"type": "item_reference", "id": response["output"][0]["id"]}]
    listed = (await live.http.get("/page/status", headers=headers)).json()["requests"]
    metrics = (await live.http.get("/metrics", headers=headers)).text.splitlines()
    return {
        any(each["path"] == "/v1/responses" for each in listed),
        any(line.startswith("corral_key_gen") and not line.endswith(" 0.0") for line in metrics),
        any(line.startswith("corral_key_model") and not line.endswith(" 0.0") for line in metrics),
        (await live.http.get(f"/v1/responses/{response['id']}", headers=headers)).is_success,
        (await live.post("/apply-template", key, **later)).is_success,
        (await live.post("/v1/responses/input_tokens", key, input=reference)).is_success,
    }


async def test_data_follows_the_secret_and_goes_when_that_is_revoked(live, models):
    await live.start(**config(models, a="old"))
    response = (await live.post("/v1/responses", "old", input="private")).json()
    await live.reload("root", **config(models, renamed="old", a="new"))
    assert await traces(live, "old", response) == {True}
    assert await traces(live, "new", response) == {False}

    await live.reload("root", **config(models, a="new"))
    await live.reload("root", **config(models, a="old"))
    assert await traces(live, "old", response) == {False}


async def test_a_reply_that_outlives_its_key_leaves_nothing(live, models, tmp_path):
    await live.start(**config(models, a="old"))
    running = asyncio.create_task(live.post("/v1/responses", "old", input="Wait"))
    await until(lambda: live.state.pool.status("chat").running)
    await live.reload("root", **config(models, a="new"))
    assert not (await live.http.get("/page/status", headers={"x-api-key": "new"})).json()[
        "requests"
    ]
    (tmp_path / "gate").touch()
    response = (await running).json()
    assert (response["status"], response["store"]) == ("completed", False)
    await live.reload("root", **config(models, a="old"))
    assert await traces(live, "old", response) == {False}


async def test_a_new_secret_is_another_tenant_to_the_worker(live, models):
    """Drafts from earlier replies, and what is known of cache misses, go by the tenant."""
    await live.start(**config(models, a="old"))
    await live.complete("chat", "old")
    await live.reload("root", **config(models, a="new", b="old"))
    for key in ("new", "old"):
        await live.complete("chat", key)
    first, new, renamed = (job.tenant for job in jobs_of(models["chat"]["source"]))
    assert first == renamed != new


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/generate", {"model": "chat"}),
        ("/api/generate", {"model": "chat", "prompt": "Hi"}),
        ("/api/chat", {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}),
        ("/api/embed", {"model": "embed", "input": "Hi"}),
        ("/api/embeddings", {"model": "embed"}),
    ],
)
async def test_only_an_admins_keep_alive_is_taken(live, models, path, body):
    await live.start(**config(models, a="user"), pool={"idle_timeout": "1h"})
    pool, model = live.state.pool, body["model"]
    await pool.load(model)
    for seconds in (0, -1):
        reply = await live.post(path, "user", **body, keep_alive=seconds)
        assert (reply.status_code, reply.headers["x-skipped-options"]) == (200, "keep_alive")
        assert pool.status(model).state == "ready"
        assert 0 < pool.seconds_until_idle(model) <= 3600
    reply = await live.post(path, "root", **body, keep_alive=-1)
    assert "x-skipped-options" not in reply.headers
    assert pool.seconds_until_idle(model) > 3600
