"""How batches are counted, and what one key or one stalled pipe can do to the others."""

import json
import re
import signal
import subprocess
from contextlib import closing

import httpx2
import psutil
import pytest

from app.pool.workers.client import _SPILL_SECONDS
from tests.e2e.server import PATIENCE, ROOT, SCRIPTED_CORRAL, serve, serve_scripted
from tests.fakes.pool import Reply, write_script
from tests.fakes.tiny_models import write_tiny_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("fairness") / "m.gguf")
    with serve({"m": {"source": path, "context": 64}}) as server:
        yield server


def counted(server, path, **body):
    def counts():
        outcomes = ("success", "invalid", "cancelled")
        requests = [server.metric("corral_requests_total", outcome=each) for each in outcomes]
        return [*requests, server.metric("corral_key_prompt_tokens_total")]

    before = counts()
    reply = server.http.post(path, json=body)
    return reply, [after - each for each, after in zip(before, counts(), strict=True)]


@pytest.mark.parametrize("good", [1, 300])
def test_a_batch_with_a_bad_prompt_is_one_refusal_and_costs_nothing(server, good):
    reply, counts = counted(server, "/v1/completions", prompt=["abc"] * good + ["x" * 99])
    assert (reply.status_code, counts) == (400, [0, 1, 0, 0])
    assert f"'prompt[{good}]'" in reply.json()["error"]["message"]


@pytest.mark.parametrize("size", [3, 300])
def test_a_batch_is_one_request(server, size):
    reply, counts = counted(server, "/v1/completions", prompt=["abc"] * size, max_tokens=1)
    assert (len(reply.json()["choices"]), counts) == (size, [1, 0, 0, 3 * size])


def test_classifying_with_labels_is_one_request(server):
    reply, counts = counted(server, "/v1/classify", input=["ab", "cd"], labels=[" x", " y"])
    assert (reply.status_code, counts[:3]) == (200, [1, 0, 0])


def test_a_keys_sequences_are_limited_unless_it_has_one_request(tmp_path):
    script = write_script(tmp_path / "m", replies=[Reply(when="wait", then="wait"), Reply()])
    options = {"server": {"api_keys": ["ka", "kb"]}, "limits": {"sequences_per_key": 4}}
    with serve_scripted({"m": script}, key="ka", **options) as server:

        def complete(key):
            headers = {"authorization": f"Bearer {key}"}
            return server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)

        with closing(server.connect()) as held:
            body = json.dumps({"prompt": ["wait"] * 3, "n": 2})
            held.request("POST", "/v1/completions", body, {"authorization": "Bearer ka"})
            server.wait_until(lambda: server.metric("corral_requests_running") == 3)
            refused = complete("ka")
            assert (refused.status_code, complete("kb").status_code) == (429, 200)
            assert "limits.sequences_per_key" in refused.text
            assert server.metric("corral_requests_rejected_total", reason="overloaded") == 1
            assert server.http.post("/tokenize", json={"prompt": "a"}).is_success
        server.wait_until(lambda: complete("ka").is_success)


@pytest.mark.unforked
def test_a_slow_spill_is_announced_and_another_signal_ends_it(tmp_path):
    models = {"m": {"source": write_script(tmp_path / "m"), "preload": True}}
    with serve_scripted(models, pool={"spill_dir": tmp_path / "spill"}) as server:
        psutil.Process(server.model("m")["pid"]).suspend()
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("Waiting for the models to save")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert "Stopping the models at once" in server.log


@pytest.mark.unforked
def test_another_signal_also_ends_the_spill_of_a_model_that_was_removed(tmp_path):
    script = write_script(tmp_path / "m")
    models = {"gone": {"source": script, "preload": True}, "m": script}
    with serve_scripted(models, pool={"spill_dir": tmp_path / "spill"}) as server:
        worker = psutil.Process(server.model("gone")["pid"])
        worker.suspend()
        server.config_path.write_text(f'[models.m]\nsource = "{script}"\n')
        assert server.http.post("/admin/reload").json()["models"]["removed"] == ["gone"]
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("Waiting for the models to save")
        server.process.send_signal(signal.SIGTERM)
        # Left alone, the worker would be killed only when its time to spill ran out.
        assert server.process.wait(_SPILL_SECONDS / 2) == 0
        assert not worker.is_running()


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit(tmp_path):
    config = tmp_path / "corral.toml"
    config.write_text(f'[models.m]\nsource = "{write_script(tmp_path / "m")}"\n')
    command = [*SCRIPTED_CORRAL, "serve", "--port", "0", "--config", config]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            url = next(found[0] for x in process.stderr if (found := re.search(r"http://\S+", x)))
            with httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                for _ in range(300):
                    assert http.get("/" + "x" * 200).status_code == 404
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
