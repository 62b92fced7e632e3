"""Real workers whose files change, and the commands that change a running server."""

import json
import os
import shutil
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.e2e.server import CORRAL, ROOT, clean_environment, serve
from tests.fakes.hub import mock_hub
from tests.fakes.tiny_models import write_tiny_model

# As `sitecustomize`, it renames a file over the model once the worker has the old weights mapped.
REPLACE_WHILE_LOADING = """
import os, sys

def replace(event, arguments):
    if event == "open" and str(arguments[0]) == {path!r} and "app.worker.worker" in sys.modules:
        if os.path.exists({newer!r}):
            os.replace({newer!r}, {path!r})

sys.addaudithook(replace)
"""


def complete(server, model="m", key=None):
    body = {"model": model, "prompt": "far " * 100, "max_tokens": 4, "temperature": 0}
    headers = {"x-api-key": key} if key else {}
    return server.http.post("/v1/completions", json={**body, "logprobs": 1}, headers=headers)


def cached(reply):
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def logprobs(reply):
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"]


def test_a_file_replaced_while_it_loads_gets_no_state_of_the_old_weights(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf")
    newer = write_tiny_model(tmp_path / "newer.gguf", seed=1)
    reference = shutil.copy(newer, tmp_path / "reference.gguf")
    hook = REPLACE_WHILE_LOADING.format(path=str(path), newer=str(newer))
    (tmp_path / "sitecustomize.py").write_text(hook)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    with serve({"m": path, "reference": reference}, env=env) as server:
        first = complete(server)
        assert not newer.exists()
        server.http.post("/admin/models/unload", json={"model": "m"}).raise_for_status()
        restored = complete(server)
        assert (cached(first), cached(restored) > 0) == (0, True)
        expected = pytest.approx(logprobs(complete(server, "reference")), abs=0.01)
        assert logprobs(restored) == expected
        assert logprobs(first) == expected
        assert "m.gguf changed while it was being loaded" in server.log


def test_an_unnamed_key_keeps_only_its_own_prefixes_when_the_list_changes(tiny_model, tmp_path):
    def hits(api_keys, *senders):
        sections = {"server": {"api_keys": api_keys}, "pool": {"spill_dir": tmp_path}}
        with serve({"m": tiny_model}, **sections) as server:
            return [cached(complete(server, key=key)) > 0 for key in senders]

    assert hits(["ka", "kb", "kc"], "ka", "kc") == [False, False]
    assert hits(["kb", "kc"], "kb", "kc") == [False, True]


def test_a_truncated_file_is_named_and_the_model_returns_once_it_is_whole(tiny_model, tmp_path):
    path = shutil.copy(tiny_model, tmp_path / "m.gguf")
    with serve({"m": {"source": path, "preload": True}}) as server:
        before = complete(server).json()["choices"]
        os.truncate(path, tiny_model.stat().st_size // 2)
        assert "m.gguf is truncated" in complete(server).text
        assert "m.gguf was overwritten in place" in server.log
        ready = server.http.get("/ready")
        assert ready.status_code == 503
        assert "truncated" in ready.json()["cause"]
        shutil.copy(tiny_model, path)
        server.wait_until(lambda: server.http.get("/ready").is_success)
        assert complete(server).json()["choices"] == before
        assert server.metric("corral_worker_crashes_total") == 0


def test_pull_and_rm_act_on_a_server(tiny_model, tmp_path):
    with mock_hub() as remote:
        remote.publish("o/r", {"r-F16.gguf": tiny_model.read_bytes()})
        hub = {"endpoint": remote.url, "cache_dir": tmp_path}
        options = {"key": "k", "server": {"admin_key": "k"}, "env": {"HF_HUB_OFFLINE": "0"}}
        with serve({"m": tiny_model}, hub=hub, **options) as server:

            def corral(command):
                environment = clean_environment({"CORRAL_ADMIN_KEY": "k"})
                arguments = [*CORRAL, command, "o/r", "--url", server.url]
                return subprocess.check_output(arguments, cwd=ROOT, env=environment, text=True)

            assert corral("pull") == "o/r\n"
            assert server.model("o/r")["state"] == "unloaded"
            assert corral("rm") == "Removed o/r\n"
            assert not list(tmp_path.rglob("*.gguf"))

            # A client that hangs up cancels its pull, whether or not it asked for a stream.
            remote.cut_after, remote.stall = 100, True
            front = psutil.Process(server.process.pid)
            for stream in (True, False):
                asked = len(remote.downloads)
                with closing(server.connect()) as connection:
                    body = json.dumps({"model": "o/r", "stream": stream})
                    connection.request("POST", "/admin/models/pull", body, {"x-api-key": "k"})
                    server.wait_until(lambda asked=asked: remote.downloads[asked:])
                server.wait_until(lambda: not front.children(), "the download to stop")
            assert complete(server, "o/r").status_code == 404
            assert "Traceback" not in server.log
