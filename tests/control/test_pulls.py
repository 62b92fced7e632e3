import json
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest

from app.config.settings import HubSettings
from app.hub.store import Hub
from tests.fakes.hub import mock_hub
from tests.fakes.ollama_store import add_model, blob_of
from tests.fakes.pool import Reply, write_script
from tests.pool.harness import until

PULL, DELETE = "/admin/models/pull", "/admin/models/delete"


@pytest.fixture
def models(tmp_path):
    return {"own": {"source": write_script(tmp_path / "own.json")}}


@pytest.fixture
def remote(live, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with mock_hub() as hub:

        def publish(text):
            script = write_script(tmp_path / "published", replies=[Reply(pieces=[text])])
            hub.publish("o/r", {"r-Q4_0.gguf": Path(script).read_bytes()})

        hub.say = publish
        publish("First")
        live.hub["endpoint"] = hub.url
        yield hub


def cached(tmp_path):
    return list((tmp_path / "cache").rglob("*.gguf"))


async def test_a_model_is_pulled_kept_updated_and_deleted(live, remote, models, tmp_path):
    await live.start(models=models)
    reply = await live.post(PULL, model="https://huggingface.co/o/r", stream=True)
    *events, done = [line[6:] for line in reply.text.splitlines() if line]
    first, *_, downloaded, last = map(json.loads, events)
    assert (first["status"], last["status"], done) == ("starting", "success", "[DONE]")
    assert downloaded["completed"] == downloaded["total"] == cached(tmp_path)[0].stat().st_size

    await live.start(models=models)
    assert (await live.reload()).is_success
    assert (await live.complete("o/r")).json()["choices"][0]["text"] == "First"
    remote.say("Second")
    assert (await live.post(PULL, model="o/r")).json()["status"] == "success"
    assert (await live.complete("o/r")).json()["choices"][0]["text"] == "Second"

    assert (await live.post(DELETE, model="o/r")).json() == {"deleted": ["o/r:Q4_0"]}
    assert (await live.listed(), cached(tmp_path)) == (["own"], [])
    await live.start(models=models)
    assert await live.listed() == ["own"]


async def test_only_pulled_files_that_nothing_else_uses_are_deleted(live, remote, models, tmp_path):
    await live.start(models=models | {"shares": {"source": "o/r:Q4_0"}})
    await live.post(PULL, model="o/r")
    assert (await live.post(DELETE, model="o/r")).json() == {"deleted": []}
    for name, status in (("own", 400), ("shares", 400), (models["own"]["source"], 404)):
        assert (await live.post(DELETE, model=name)).status_code == status
    assert cached(tmp_path)
    assert (tmp_path / "own.json").exists()

    await live.post(PULL, model="o/r")
    hub = Hub(HubSettings(**live.hub))
    hub.remove("o/r")
    assert hub.pulled.sources() == []


async def test_a_path_is_never_pulled(live, remote, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("here/too", "hf"):
        (tmp_path / folder).mkdir(parents=True)
        write_script(tmp_path / folder / "m.gguf")
    await live.start(models=models)
    for path in (models["own"]["source"], "./here/too", "hf/m.gguf", "~/m", "../o/r", ""):
        assert "never a path" in (await live.post(PULL, model=path)).text
    assert not remote.requests
    reply = await live.post(PULL, model="here/too")
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "pull_failed")
    assert "was not found on the Hub" in reply.text
    assert await live.listed() == ["own"]


async def test_they_are_off_beyond_loopback_with_no_admin_key(live, models):
    server = {"host": "0.0.0.0", "api_key": "k"}
    await live.start(models=models, server=server)
    # The socket stays where it is, whatever the file now says.
    await live.reload("k", models=models, server=server | {"host": "127.0.0.1"})
    for route in (PULL, DELETE):
        reply = await live.post(route, "k", model="own")
        assert reply.status_code == 403
        assert "server.admin_key" in reply.text
    await live.reload("k", models=models, server=server | {"admin_key": "root"})
    assert [(await live.post(PULL, k, model="own")).status_code for k in ("k", "root")] == [
        403,
        400,
    ]


async def test_a_cancelled_pull_adds_nothing_and_the_next_resumes(live, remote, models, tmp_path):
    await live.start(models=models)
    before = psutil.Process().children()
    remote.cut_after, remote.stall = 100, True
    async with aclosing(live.state.pulls.pull("o/r")) as progress:
        await anext(progress)
        await anext(progress)
        await until(lambda: any(p.stat().st_size for p in tmp_path.rglob("*.gguf.partial")))
    await until(lambda: psutil.Process().children() == before)
    assert (await live.listed(), cached(tmp_path)) == (["own"], [])
    remote.cut_after, remote.stall = None, False
    assert (await live.post(PULL, model="o/r")).is_success
    assert remote.downloads[-1] == ("r-Q4_0.gguf", 100)


async def test_a_model_that_the_disk_cannot_hold_adds_nothing(live, remote, models, monkeypatch):
    listing = {"type": "file", "size": 2**60, "oid": "0"}
    monkeypatch.setattr("tests.fakes.hub._describe", lambda name, _: listing | {"path": name})
    await live.start(models=models)
    assert "The disk is too full" in (await live.post(PULL, model="o/r", stream=True)).text
    assert await live.listed() == ["own"]
    assert Hub(HubSettings(**live.hub)).cache.entries() == []


async def test_ollamas_routes_pull_and_delete(live, remote, models, tmp_path):
    await live.start(models=models)
    reply = await live.post("/api/pull", model="hf.co/o/r:latest")
    *_, downloaded, last = map(json.loads, reply.text.splitlines())
    assert last == {"status": "success"}
    assert downloaded["completed"] == downloaded["total"] == cached(tmp_path)[0].stat().st_size
    reply = await live.post("/api/generate", model="hf.co/o/r", prompt="Hi", stream=False)
    assert reply.json()["response"] == "First"
    for route in ("/api/tags", "/api/ps"):
        assert (await live.http.get(route)).json()["models"][-1]["name"] == "hf.co/o/r:latest"
    assert (await live.complete("hf.co/o/r:latest")).is_success
    reply = await live.post("/api/pull", model="hf.co/o/absent")
    assert list(json.loads(reply.text.splitlines()[-1])) == ["error"]

    deleted = await live.http.request("DELETE", "/api/delete", json={"model": "hf.co/o/r"})
    assert (deleted.status_code, await live.listed(), cached(tmp_path)) == (200, ["own"], [])


async def test_ollamas_pull_updates_a_model_in_any_letter_case(live, remote, models):
    await live.start(models=models)
    await live.post("/api/pull", model="hf.co/o/r:Q4_0")
    remote.say("Second")
    await live.post("/api/pull", model="hf.co/O/R:q4_0")
    assert await live.listed() == ["own", "o/r:Q4_0"]
    assert (await live.complete("o/r:Q4_0")).json()["choices"][0]["text"] == "Second"


@pytest.mark.parametrize("name", ["llama3:8b", "hf.co/o/r:Q4_0"])
async def test_ollamas_pull_only_checks_a_stored_model(live, remote, models, tmp_path, name):
    add_model(store := tmp_path / "store", name, Path(models["own"]["source"]), system="Hi.")
    await live.start(store)
    assert (await live.post("/api/pull", model=name)).json() == {"status": "success"}
    (blob := blob_of(store, "Hi.")).unlink()
    assert str(blob) in (await live.post("/api/pull", model=name)).json()["error"]
    assert (remote.requests, await live.listed()) == (0, [name])
