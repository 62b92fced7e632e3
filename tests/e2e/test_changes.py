"""Real workers whose files change, and the commands that change a running server."""

import json
import os
import shutil
import subprocess
from contextlib import closing

import psutil

from tests.e2e.server import CORRAL, ROOT, clean_environment, serve
from tests.fakes.hub import mock_hub


def complete(server, model="m"):
    body = {"model": model, "prompt": "far " * 100, "max_tokens": 4, "temperature": 0}
    return server.http.post("/v1/completions", json=body)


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
