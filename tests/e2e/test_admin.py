"""The admin routes, `corral ps` and the pool's worst cases, on scripted workers."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import psutil
import pytest

from tests.e2e.server import CORRAL, ROOT, clean_environment, serve_scripted, wait_until
from tests.fakes.pool import Reply, write_script


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    models = {
        "chat": {"source": write_script(folder / "chat.json"), "aliases": ["gpt"]},
        "broken": write_script(folder / "broken.json", load="fail"),
    }
    with serve_scripted(models) as server:
        yield server


def control(server, action, model):
    return server.http.post(f"/admin/models/{action}", json={"model": model})


def test_load_and_unload(server):
    loaded = control(server, "load", "gpt").json()
    assert loaded == server.model("chat")
    assert (loaded["state"], loaded["context"], loaded["devices"]) == ("ready", 4096, ["CPU"])
    assert loaded["memory"] == [{"device": "CPU", "kind": "weights", "bytes": 1000}]
    assert psutil.Process(loaded["pid"]).ppid() == server.process.pid

    for _ in range(2):
        unloaded = control(server, "unload", "chat").json()
        assert (unloaded["state"], unloaded["pid"], unloaded["memory"]) == ("unloaded", None, [])
    assert not psutil.pid_exists(loaded["pid"])
    assert "chat" in {model.id for model in server.openai.models.list()}
    assert server.model("chat")["state"] == "unloaded"


@pytest.mark.parametrize("action", ["load", "unload"])
@pytest.mark.parametrize(("model", "status"), [("nope", 404), ("", 404), (None, 400), (3, 400)])
def test_only_a_configured_model_can_be_named(server, action, model, status):
    response = control(server, action, model)
    assert (response.status_code, response.json()["error"]["param"]) == (status, "model")


def test_ps_shows_each_model_and_why_one_failed(server):
    control(server, "load", "chat")
    assert "The script says no." in control(server, "load", "broken").json()["error"]["message"]
    command = [*CORRAL, "ps", "--url", server.url]
    lines = subprocess.check_output(command, cwd=ROOT, env=clean_environment(), text=True)
    _, chat, broken, note = lines.splitlines()
    assert chat.split()[:7] == ["chat", "ready", "scripted", "1M", "F16", "4096", "0/3"]
    assert broken.split()[:2] == ["broken", "failed"]
    assert "The script says no." in note


def test_a_hung_worker_does_not_outlive_a_killed_front(tmp_path):
    source = write_script(tmp_path / "chat.json", replies=[Reply(then="hang")])
    with serve_scripted({"chat": source}, env={"TMPDIR": str(tmp_path)}) as server:
        worker = psutil.Process(control(server, "load", "chat").json()["pid"])
        with ThreadPoolExecutor() as threads:
            request = threads.submit(server.http.post, "/v1/completions", json={"prompt": "hi"})
            server.wait_until(lambda: server.metric("corral_generated_tokens_total") == 3)
            os.kill(server.process.pid, signal.SIGKILL)
            assert isinstance(request.exception(), httpx2.TransportError)

        def gone():
            with suppress(psutil.NoSuchProcess):
                return worker.status() == psutil.STATUS_ZOMBIE
            return True

        wait_until(gone, "the worker's end", timeout=60)


def test_a_client_that_stops_reading_blocks_neither_its_model_nor_another(tmp_path):
    flood = Reply(pieces=["x" * 10_000], endless=True)
    models = {
        "a": write_script(tmp_path / "a.json", replies=[flood]),
        "b": write_script(tmp_path / "b.json"),
    }
    body = {"model": "a", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    with (
        serve_scripted(models, pool={"max_models": 1}, limits={"reader_buffer": "1MiB"}) as server,
        server.http.stream("POST", "/v1/chat/completions", json=body) as stalled,
    ):
        server.wait_until(lambda: server.metric("corral_requests_total", outcome="cancelled"))
        assert control(server, "load", "b").json()["state"] == "ready"
        assert b"limits.reader_buffer" in stalled.read()[-1000:]
