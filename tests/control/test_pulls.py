import asyncio
import errno
import fcntl
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest

from app.config.settings import HubSettings
from app.core.errors import SourceError
from app.hub import child
from app.hub.messages import DownloadProgress
from app.hub.sources import parse
from app.hub.store import Hub
from tests.control.conftest import Live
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
            content = Path(script).read_bytes()
            hub.publish("o/r", {"r-Q4_0.gguf": content, "r-Q8_0.gguf": content.ljust(2000)})

        hub.say = publish
        publish("First")
        live.hub["endpoint"] = hub.url
        yield hub


@pytest.fixture(autouse=True)
def fetching_here(request, monkeypatch):
    """Does the fetching child's work in this process, which saves a second a pull."""

    def fetch(asked, cancelled, report=None):
        return child._serve(asked, report or (lambda event: None))

    if "real_child" not in request.fixturenames:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("app.hub.store._fetch_in_child", fetch)


@pytest.fixture
def real_child():
    """For the tests of what crosses its pipe: progress, a result, each error and a cancel."""


def cached(tmp_path):
    return list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.usefixtures("real_child")
async def test_a_model_is_pulled_kept_updated_and_deleted(live, remote, models, tmp_path):
    await live.start(models=models)
    reply = await live.post(PULL, model="https://huggingface.co/o/r", stream=True)
    *events, done = [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]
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
    with pytest.raises(SourceError, match="served by a running server"):
        hub.remove("o/r")
    await live.stack.aclose()
    hub.remove("o/r")
    assert hub.pulled.sources() == []


@pytest.mark.usefixtures("real_child")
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


@pytest.mark.usefixtures("real_child")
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


@pytest.mark.parametrize("path", [PULL, "/api/pull"])
async def test_a_client_that_leaves_cancels_its_pull_quietly(live, remote, models, tmp_path, path):
    await live.start(models=models)
    before = psutil.Process().children()
    remote.cut_after, remote.stall = 100, True
    body = json.dumps({"model": "hf.co/o/r", "stream": True}).encode()
    unread = [{"type": "http.request", "body": body}]

    async def receive():
        if unread:
            return unread.pop()
        await until(lambda: any(p.stat().st_size for p in tmp_path.rglob("*.gguf.partial")))
        return {"type": "http.disconnect"}

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    scope |= {"headers": [(b"host", b"localhost")], "client": ("127.0.0.1", 1), "scheme": "http"}
    await live.app(scope, receive, asyncio.Queue().put)
    await until(lambda: psutil.Process().children() == before)
    assert (await live.listed(), cached(tmp_path)) == (["own"], [])


async def test_a_slow_reader_is_told_that_the_download_is_whole(live, models, monkeypatch):
    thread, may_end = ThreadPoolExecutor(1), threading.Event()

    def fetch(_, source, *, report, **options):
        report(DownloadProgress(1, 4))
        may_end.wait(100)
        report(DownloadProgress(4, 4))

    await live.start(models=models)
    monkeypatch.setattr(Hub, "fetch", fetch)
    monkeypatch.setattr("app.control.pulls.ThreadPoolExecutor", lambda *_: thread)
    async with aclosing(live.state.pulls._download(parse("o/r"))) as progress:
        assert (await anext(progress)).completed == 1
        may_end.set()
        # The thread takes this up only after the download.
        await asyncio.wrap_future(thread.submit(int))
        assert [each.completed async for each in progress] == [4]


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


async def said(live, model):
    return (await live.complete(model)).raise_for_status().json()["choices"][0]["text"]


@pytest.mark.usefixtures("real_child")
async def test_a_bad_update_fails_and_the_model_answers_on(live, remote, models, tmp_path):
    await live.start(models=models)
    await live.post(PULL, model="o/r")
    before = cached(tmp_path)
    remote.publish("o/r", {"r-Q4_0.gguf": b"<html>"})
    reply = await live.post(PULL, model="o/r")
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "pull_failed")
    assert "no known signature" in reply.text
    assert (await said(live, "o/r"), cached(tmp_path)) == ("First", before)


async def test_a_damaged_file_is_fetched_again_by_a_pull(live, remote, models, tmp_path):
    await live.start(models=models)
    await live.post(PULL, model="o/r")
    with cached(tmp_path)[0].open("r+b") as file:
        file.write(bytes(100))
    assert (await live.complete("o/r")).status_code == 500
    await live.post(PULL, model="o/r")
    assert await said(live, "o/r") == "First"


async def test_every_spelling_of_one_file_is_one_model(live, remote, models, tmp_path):
    spellings = ["o/r", "o/r:Q4_0", "O/R:q4_0", "o/r:r-Q4_0.gguf"]
    models |= {"table": {"source": "o/r:q4_0"}}
    await live.start(models=models)
    for spelling in spellings:
        assert (await live.post(PULL, model=spelling)).json()["model"] == "o/r"
    await live.start(models=models)
    assert await live.listed() == ["own", "table", "o/r"]
    assert {await said(live, name) for name in (*spellings, "table")} == {"First"}
    remote.say("Second")
    await live.post(PULL, model="o/r")
    assert {await said(live, name) for name in (*spellings, "table")} == {"Second"}

    await live.reload(models={"own": models["own"]})
    assert (await live.post(DELETE, model=spellings[2])).json() == {"deleted": ["o/r:Q4_0"]}
    await live.reload()
    assert (await live.listed(), cached(tmp_path)) == (["own"], [])


async def test_a_model_that_is_named_after_its_source_takes_its_spellings(live, remote):
    await live.start("o/r:Q4_0")
    assert (await live.post(PULL, model="o/r")).json()["model"] == "o/r:Q4_0"
    assert (await live.listed(), await said(live, "o/r")) == (["o/r:Q4_0"], "First")


async def test_an_update_that_another_process_pulls_is_served(live, remote):
    await live.start(models={"m": {"source": "o/r"}})
    assert await said(live, "m") == "First"
    remote.say("Second")
    await asyncio.to_thread(Hub(HubSettings(**live.hub)).fetch, "o/r", refresh=True)
    assert await said(live, "m") == "Second"


@pytest.mark.parametrize("locked", ["before", "while its requests end"])
async def test_a_delete_during_a_download_changes_nothing(live, remote, models, tmp_path, locked):
    await live.start(models=models)
    await live.post(PULL, model="o/r:Q4_0")
    hub, pool = Hub(HubSettings(**live.hub)), live.state.pool
    async with pool.lease(pool.resolve("o/r:Q4_0")):
        pid = pool.status("o/r:Q4_0").pid
        if locked != "before":
            request = asyncio.create_task(live.post(DELETE, model="o/r:Q4_0"))
            await until(lambda: "o/r:Q4_0" not in pool.names())
            await live.reload()
            assert await live.listed() == ["own"]
        fetch = hub.cache.repo(parse("o/r:Q8_0")).fetching()
        fetch.__enter__()
    reply = await (live.post(DELETE, model="o/r:Q4_0") if locked == "before" else request)
    fetch.__exit__(None, None, None)
    assert (reply.status_code, "is being fetched" in reply.text) == (400, True)
    assert await said(live, "o/r:Q4_0") == "First"
    assert locked != "before" or pool.status("o/r:Q4_0").pid == pid
    assert (await live.post(DELETE, model="o/r:Q4_0")).json() == {"deleted": ["o/r:Q4_0"]}
    assert cached(tmp_path) == []


@pytest.mark.parametrize("failure", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
async def test_a_delete_works_on_a_full_disk_or_changes_nothing(
    live, remote, models, tmp_path, monkeypatch, failure
):
    await live.start(models=models)
    for model in ("o/r:Q4_0", "o/r:Q8_0"):
        await live.post(PULL, model=model)
    write = Path.write_bytes

    def fail(path, content):
        if failure != errno.EIO or path.name.startswith("index"):
            raise OSError(failure, "The disk says no")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail)
        reply = await live.post(DELETE, model="o/r:Q4_0")
    assert reply.status_code == (400 if failure == errno.EIO else 200)
    left = ["o/r:Q4_0", "o/r:Q8_0"][reply.is_success :]
    assert await live.listed() == ["own", *left]
    await live.start(models=models)
    assert (await live.listed(), len(cached(tmp_path))) == (["own", *left], len(left))
    assert {await said(live, model) for model in left} == {"First"}
    assert len(remote.downloads) == 2


@pytest.mark.parametrize(
    ("old", "new"), [('"}]', '"},]'), ("selector", "selecter"), ("o/r", "o r"), ("[", "")]
)
async def test_a_typo_in_the_list_loses_nothing(live, remote, models, tmp_path, caplog, old, new):
    await live.start(models=models)
    await live.post(PULL, model="o/r:Q4_0")
    path = tmp_path / "cache/pulled.json"
    good = path.read_text()
    path.write_text(bad := good.replace(old, new))
    replies = [
        await live.reload(),
        await live.post(PULL, model="o/r:Q8_0"),
        await live.post(DELETE, model="o/r:Q4_0"),
    ]
    assert {(r.status_code, f"{path} has a mistake" in r.text) for r in replies} == {(400, True)}
    assert await said(live, "o/r:Q4_0") == "First"
    await live.start(models=models)
    assert "No pulled model is served" in caplog.text
    assert path.read_text() == bad
    # As Notepad saves it.
    path.write_text(good + "\r\n", "utf-16")
    await live.reload()
    assert await live.listed() == ["own", "o/r:Q4_0"]


async def test_files_that_another_server_has_configured_are_kept(live, remote, models, tmp_path):
    (tmp_path / "other").mkdir()
    other = Live(tmp_path / "other")
    other.hub = live.hub | {"offline": True}
    await live.start(models=models)
    async with other.stack:
        await other.start(models={"theirs": {"source": "O/r:q4_0"}})
        await live.post(PULL, model="o/r")
        assert (await live.post(DELETE, model="o/r")).json() == {"deleted": []}
        assert await said(other, "theirs") == "First"
    await live.post(PULL, model="o/r")
    assert (await live.post(DELETE, model="o/r")).json() == {"deleted": ["o/r:Q4_0"]}


async def test_a_look_at_unfinished_downloads_does_not_refuse_a_delete(live, models, monkeypatch):
    await live.start(models=models)
    hub = Hub(HubSettings(**live.hub))
    repo = hub.cache.repo(parse("o/r"))
    with repo.fetching():
        (repo.folder / "files").mkdir(parents=True)
        (repo.folder / "files/r.gguf.partial").write_bytes(b"half")
    flock, removed = fcntl.flock, []

    def meanwhile(*arguments):
        flock(*arguments)
        monkeypatch.setattr(fcntl, "flock", flock)
        removed.extend(hub.remove("o/r"))

    monkeypatch.setattr(fcntl, "flock", meanwhile)
    await live.state.pulls.unfinished()
    assert removed == ["o/r"]


async def test_an_unfinished_download_is_deleted_alone(live, remote, models, tmp_path):
    await live.start(models=models)
    await live.post(PULL, model="o/r:Q4_0")
    (whole,) = cached(tmp_path)
    assert "no unfinished" in (await live.post(DELETE, model="o/r", unfinished=True)).text
    (partial := whole.with_name("r-Q8_0.gguf.partial")).write_bytes(b"half")
    assert await live.state.pulls.unfinished() == {"o/r": 4}
    with Hub(HubSettings(**live.hub)).cache.repo(parse("o/r")).fetching():
        assert await live.state.pulls.unfinished() == {}
        assert "being fetched" in (await live.post(DELETE, model="o/r", unfinished=True)).text
    assert (await live.post(DELETE, model="o/r", unfinished=True)).json() == {"deleted": ["o/r"]}
    assert not partial.exists()
    assert (await live.complete("o/r:Q4_0")).is_success
