"""A real Prometheus scrapes a real server that has an API key, traffic and two fake GPUs."""

import math
import re
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest
import yaml

from tests.deploy.tools import DOCKER, find, free_port, panel_queries, read_yaml, rules, run
from tests.e2e.server import PATIENCE, serve, wait_until
from tests.fakes.nvml import FakeNvml
from tests.fakes.sysfs import write_amd_card

pytestmark = pytest.mark.slow

KEY = "sk-scrape"
# What Grafana puts in place of each variable.
VARIABLES = {"$instance": ".*", "$model": ".*", "$__rate_interval": "10m", "$__range": "1h"}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    nvml = FakeNvml(tmp_path_factory.mktemp("nvml"))
    nvml.write_gpu()
    pool = {"sysfs": write_amd_card(tmp_path_factory.mktemp("sys"))}
    keys = {"api_keys": {"ops": KEY}}
    with serve({"chat": tiny_model}, key=KEY, env=nvml.env, pool=pool, server=keys) as server:
        yield server


def write_config(folder, server):
    """The shipped config, with this machine's address and paths."""
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    job["authorization"]["credentials_file"] = str(folder / "key")
    (folder / "key").write_text(KEY)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


@contextmanager
def start_prometheus(config):
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={config.parent / 'data'}"]
    with (
        subprocess.Popen(
            [find("prometheus"), *flags, f"--web.listen-address={address}"]
        ) as process,
        httpx2.Client(
            base_url=f"http://{address}/api/v1", timeout=PATIENCE, trust_env=False
        ) as api,
    ):
        try:
            yield api
        finally:
            process.terminate()


def query(api, expression):
    reply = api.get("/query", params={"query": expression}).raise_for_status()
    return [
        (series["metric"], float(series["value"][1])) for series in reply.json()["data"]["result"]
    ]


def wait_for(api, expression):
    def has_data():
        with suppress(httpx2.HTTPError):
            return query(api, expression)

    wait_until(has_data, expression)


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    config = write_config(tmp_path_factory.mktemp("prometheus"), server)
    run("promtool", "check", "config", config)
    with start_prometheus(config) as api:
        # A rate needs a sample from before the traffic.
        wait_for(api, "corral_requests_total")
        body = {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 8,
            "ignore_eos": True,
        }
        for _ in range(3):
            server.http.post("/v1/chat/completions", json=body).raise_for_status()
        wait_for(api, 'corral_requests_total{outcome="success"} == 3')
        yield api


def has_a_number(api, expression):
    return any(math.isfinite(value) for _, value in query(api, expression))


def test_the_scrape_needs_the_key(server, prometheus):
    assert server.http.get("/metrics", headers={"authorization": "Bearer no"}).status_code == 401
    assert [value for _, value in query(prometheus, "up")] == [1]


def test_promtool_accepts_the_metrics(server, prometheus):
    run("promtool", "check", "metrics", input=server.http.get("/metrics").text)


def test_every_panel_query_returns_data(prometheus):
    def filled(expression):
        return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], expression)

    empty = [each for each in panel_queries() if not has_a_number(prometheus, filled(each[1]))]
    assert empty == []


def test_both_makes_of_gpu_are_seen(prometheus):
    gpus = {labels["gpu"] for labels, _ in query(prometheus, "corral_vram_used_bytes")}
    assert gpus == {"nvidia0", "amdgpu0"}


def test_every_rule_has_data_to_compare_with_its_threshold(prometheus):
    measures = {rule["alert"]: re.sub(r"> [\d.]+\s*$", "", rule["expr"]) for rule in rules()}

    assert [name for name, each in measures.items() if not has_a_number(prometheus, each)] == []


def test_a_model_on_the_cpu_beside_a_gpu_raises_its_alert(prometheus):
    wait_for(prometheus, 'ALERTS{alertname="CorralModelOnCpu", model="chat"}')
