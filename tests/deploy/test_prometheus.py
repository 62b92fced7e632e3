"""A real Prometheus scrapes three servers, and answers the dashboard's and the alerts' queries."""

import math
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import pytest
import yaml

from tests.deploy import gpu_server
from tests.deploy.tools import DOCKER, dashboard, find, free_port, panels, read_yaml, rules, run
from tests.e2e.server import PATIENCE, serve, wait_until
from tests.fakes.head_models import write_head_model
from tests.fakes.nvml import FakeNvml
from tests.fakes.pool import write_script
from tests.fakes.rpc import RpcServer
from tests.fakes.sysfs import GIB, write_amd_card

pytestmark = pytest.mark.slow

KEY = "sk-scrape"
# What Grafana puts in place of each variable.
VARIABLES = {"$instance": ".*", "$model": ".*", "$__rate_interval": "10m", "$__range": "1h"}


@pytest.fixture(scope="module")
def busy(tiny_model, tmp_path_factory):
    """It has keys, three kinds of GPU, and room for one of its two models."""
    nvml = FakeNvml(tmp_path_factory.mktemp("nvml"))
    nvml.write_gpu()
    head = write_head_model(tmp_path_factory.mktemp("head") / "m.gguf", layers=16, mixing=0.01)
    models = {
        "chat": {"source": tiny_model, "devices": []},
        "drafting": {"source": head, "devices": [], "cache_tokens": 512, "speculation": True},
    }
    with RpcServer(memory=8 * GIB) as rpc:
        pool = {
            "sysfs": write_amd_card(tmp_path_factory.mktemp("sys")),
            "rpc_servers": [rpc.address],
            "max_models": 1,
            "spill_size": 0,
        }
        keys = {"api_keys": {"unused": "sk-unused"}, "admin_key": KEY}
        with serve(models, key=KEY, env=nvml.env, pool=pool, server=keys) as server:
            yield server


@pytest.fixture(scope="module")
def idle(tiny_model, tmp_path_factory):
    """It is healthy, has no GPU, and is never sent a request."""
    with serve({"chat": tiny_model}, pool={"sysfs": tmp_path_factory.mktemp("sys")}) as server:
        yield server


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Its scripted model shares an imaginary GPU with a desktop."""
    path = tmp_path_factory.mktemp("script") / "m.json"
    script = write_script(path, memory={gpu_server.GPU: gpu_server.WEIGHTS})
    command = (sys.executable, "-m", gpu_server.__name__)
    with serve({"scripted": {"source": script, "preload": True}}, command=command) as server:
        yield server


def write_config(folder, **servers):
    """The shipped config, with this machine's addresses and paths. A keyword names an instance."""
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [
        {"targets": [server.url.removeprefix("http://")], "labels": {"instance": name}}
        for name, server in servers.items()
    ]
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


def swap_twice(server):
    """`drafting` drafts between two turns of `chat`, which so loses its conversation."""
    messages = [{"role": "user", "content": "Tell me about the ponies in the corral."}]
    for model, tokens in ("chat", 8), ("drafting", 100), ("chat", 8):
        body = {"model": model, "messages": messages, "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True}
        server.http.post("/v1/chat/completions", json=body).raise_for_status()


def reload_twice(server):
    """The first reload needs a restart, and the second is refused."""
    path = server.config_path
    path.write_text(path.read_text().replace('"spill_size" = 0', '"spill_size" = 1'))
    server.http.post("/admin/reload").raise_for_status()
    path.write_text("not TOML")
    assert server.http.post("/admin/reload").status_code == 400


@pytest.fixture(scope="module")
def prometheus(busy, idle, on_gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    config = write_config(folder, busy=busy, idle=idle, on_gpu=on_gpu)
    run("promtool", "check", "config", config)
    with start_prometheus(config) as api:
        # A rate needs two samples, and one from before the traffic.
        wait_for(api, "count(count_over_time(corral_pool_requests_running[1h]) > 1) == 3")
        swap_twice(busy)
        reload_twice(busy)
        wait_for(api, "corral_config_last_reload_successful == 0")
        yield api


def results(api, target, **chosen):
    """One query's series, with the dashboard's variables as `chosen`."""
    variables = VARIABLES | {f"${name}": value for name, value in chosen.items()}
    return query(api, re.sub(r"\$[a-z_]+", lambda name: variables[name[0]], target["expr"]))


def shown(api, title, instance="busy", **chosen):
    """A panel's values, by the names that its legend gives them."""
    return {
        legend(target, labels): value
        for target in panels()[title]["targets"]
        for labels, value in results(api, target, instance=instance, **chosen)
    }


def legend(target, labels):
    # Only Ray adds `replica`. Any other label that is missing is a mistake.
    labels = {"replica": "", **labels}
    name = re.sub(r"\{\{(\w+)\}\}", lambda label: labels[label[1]], target["legendFormat"])
    return " ".join(name.split())


def above_zero(values):
    return {name for name, value in values.items() if value > 0}


def test_the_scrape_needs_the_key(busy, prometheus):
    assert busy.http.get("/metrics", headers={"authorization": "Bearer no"}).status_code == 401
    assert shown(prometheus, "Servers up") == {"": 1}


def test_promtool_accepts_the_metrics(busy, prometheus):
    run("promtool", "check", "metrics", input=busy.http.get("/metrics").text)


@pytest.mark.parametrize("title", panels())
def test_every_query_returns_numbers_with_names_of_their_own(prometheus, title):
    panel, names = panels()[title], []
    for target in panel["targets"]:
        series = results(prometheus, target)
        assert series, target["expr"]
        assert all(math.isfinite(value) for _, value in series), series
        names += [legend(target, labels) for labels, _ in series]

    assert len(names) == len(set(names))
    assert {each["matcher"]["options"] for each in panel["fieldConfig"]["overrides"]} <= set(names)


def test_the_pickers_offer_every_server_and_model(prometheus):
    offered = {}
    for variable in dashboard()["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered[label] = {labels[label] for labels, _ in results(prometheus, {"expr": selector})}

    assert offered == {
        "instance": {"busy", "idle", "on_gpu"},
        "model": {"chat", "drafting", "scripted"},
    }


def test_on_an_idle_server_a_panel_shows_numbers_or_says_why_not(prometheus):
    for title, panel in panels().items():
        values = shown(prometheus, title, "idle").values()
        assert all(map(math.isfinite, values)), title
        assert values or "noValue" in panel["fieldConfig"]["defaults"], title


def test_an_idle_server_looks_healthy(prometheus):
    for title in ("Models failed", "Error rate", "Worker crashes", "Awaiting restart"):
        assert shown(prometheus, title, "idle") == {"": 0}, title
    assert shown(prometheus, "Last reload", "idle") == {"": 1}
    assert query(prometheus, 'ALERTS{instance="idle"}') == []


def test_misses_are_shown_by_cause(prometheus):
    assert above_zero(shown(prometheus, "Cache misses by cause")) == {"new", "unloaded"}
    assert shown(prometheus, "Tokens prefilled again").keys() == {"chat: unloaded"}


def test_swaps_are_shown_with_their_cost(busy, prometheus):
    # Each model came in once.
    costs = {
        model: busy.metric("corral_model_swap_seconds_total", model=model)
        for model in ("chat", "drafting")
    }

    assert shown(prometheus, "Swaps") == {"chat": 1, "drafting": 1}
    assert shown(prometheus, "Cost of a swap") == pytest.approx(costs)
    assert above_zero(shown(prometheus, "Time spent swapping", ".*")) == {"busy"}


def test_a_drafters_first_request_is_shown(busy, prometheus):
    accepted = busy.metric("corral_drafter_accepted_tokens_total", drafter="mtp")
    drafted = busy.metric("corral_drafter_drafted_tokens_total", drafter="mtp")

    acceptance = shown(prometheus, "Draft acceptance by drafter")
    assert acceptance["drafting: mtp"] == pytest.approx(accepted / drafted)
    saved = shown(prometheus, "Reply tokens that saved a step", model="drafting")
    assert saved["mtp"] == pytest.approx(accepted / 100, rel=0.01)


def test_tokens_are_shown_by_key_for_the_chosen_model(prometheus):
    assert shown(prometheus, "Tokens by key").keys() == {"admin"}
    assert above_zero(shown(prometheus, "Prompt tokens by key")) == {"admin"}
    chat, both = (
        shown(prometheus, "Generated tokens by key", model=model)["admin"]
        for model in ("chat", ".*")
    )
    assert chat / both == pytest.approx(16 / 116, rel=0.01)


def test_reloads_are_shown_with_what_they_left_undone(prometheus):
    assert above_zero(shown(prometheus, "Config reloads")) == {"success", "invalid_config"}
    assert shown(prometheus, "Last reload", ".*") == {"": 0}
    assert shown(prometheus, "Awaiting restart") == {"": 1}


def test_vram_is_shown_with_a_drivers_sensor_and_without(prometheus):
    assert {name: size / GIB for name, size in shown(prometheus, "VRAM").items()} == {
        "busy nvidia0 used": 6,
        "busy nvidia0 total": 24,
        "busy amdgpu0 used": 4,
        "busy amdgpu0 total": 16,
        "busy RPC0 used": 0,
        "busy RPC0 total": 8,
    }


def test_vram_outside_the_models_is_what_others_hold(prometheus):
    # Choosing one model must not make the others look like strangers.
    outside = shown(prometheus, "VRAM outside the models", ".*", model="chat")

    assert outside["on_gpu CUDA0"] == gpu_server.DESKTOP
    assert outside["busy nvidia0"] == 6 * GIB


def test_every_rule_has_data_to_compare_with_its_threshold(prometheus):
    for rule in rules():
        measure = re.sub(r"> [\d.]+\s*$", "", rule["expr"])
        assert any(math.isfinite(value) for _, value in query(prometheus, measure)), rule["alert"]


@pytest.mark.parametrize(
    "labels",
    [
        'alertname="CorralModelOnCpu", model="chat"',
        'alertname="CorralReloadRefused"',
        'alertname="CorralRestartNeeded", setting="pool.spill_size"',
    ],
)
def test_a_real_fault_raises_its_alert(prometheus, labels):
    wait_for(prometheus, f'ALERTS{{instance="busy", {labels}}}')
