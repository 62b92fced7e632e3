import json

import pytest
from typer.testing import CliRunner

from app.bench.benchmark import Benchmark
from app.bench.models import GRANITE, GRANITE_MOE
from app.cli.main import app
from app.core.errors import CorralError
from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, write_script


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    models = {
        "chat": write_script(folder / "c.json", context=2**15, replies=[Reply(endless=True)]),
        "embed": write_script(folder / "e.json", task="embed"),
        "stuck": write_script(folder / "s.json", replies=[Reply(when="ten."), Reply(then="wait")]),
    }
    with serve_scripted(models) as server:
        yield server.url


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_it_compares_servers_and_saves_every_format(url, tmp_path):
    options = ["-w", "Crowd, stall", "-w", "embed", "--embedding-model", "embed", "-n", 1]
    run = bench(url, f"{url}/v1", *options, "-o", tmp_path)
    assert "worst gap" in run.stdout
    assert "warning" not in run.stderr
    saved = json.loads((tmp_path / "results.json").read_text())
    tokens = [(m["workload"], m["generated_tokens"]) for m in saved["measurements"]]
    assert tokens == 2 * [("crowd", 16 * 64)] + 2 * [("stall", 16)] + 2 * [("embed", 0)]
    assert all(list(score["ratios"]) == [f"{url}/v1"] for score in saved["scores"])
    assert "| crowd | throughput |" in (tmp_path / "tables.md").read_text()
    assert "stall" in (tmp_path / "chart.svg").read_text()

    merged = bench(url, f"{url}/v1", "-w", "single", "-n", 1, "-o", tmp_path, "--merge", "--json")
    workloads = {m["workload"] for m in json.loads(merged.stdout)["measurements"]}
    assert workloads == {"crowd", "stall", "embed", "single"}


def test_a_reply_that_breaks_the_schema_is_a_failure(url):
    with pytest.raises(CorralError, match="without errors"):
        bench(url, "-w", "schema", "-n", 1)


def test_the_time_limit_ends_a_run_that_would_not(url):
    with pytest.raises(CorralError, match="No run was completed"):
        bench(url, "-m", "stuck", "-w", "single", "--time-limit", "500ms")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-w", "croud"], "no workload croud"),
        (["-w", ","], "names no workload"),
        (["-w", "embed"], "need --embedding-model"),
        (["-w", "replay"], "`replay-attention` needs --peer"),
        (["-m", "absent"], "HTTP 404"),
        (["--merge"], "needs --output"),
        (["--threads", "2"], "needs --peer"),
        (["--peer", "llama-server"], "takes no URL"),
        (["--random-model", "8b"], "needs --peer"),
        (["--time-limit", "soon"], "not a duration"),
    ],
)
def test_mistakes_are_named(url, arguments, message):
    with pytest.raises(CorralError, match=message):
        bench(url, *arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["7b"], "Choose from small, 1b, 8b"),
        (["small", "-m", "chat"], "takes the place of --model"),
        (["small", "-w", "single,schema"], "`schema` needs a trained model"),
        (["small", "-w", "lone"], "`lone` has a model of its own"),
    ],
)
def test_mistakes_with_a_random_model_are_named(arguments, message):
    with pytest.raises(CorralError, match=message):
        bench("--peer", "true", "--random-model", *arguments)


def test_without_granite_its_workloads_are_skipped_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_HUB__CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ran = []
    monkeypatch.setattr(Benchmark, "run", lambda self, *_: ran.extend(self.workloads))
    run = bench("--peer", "true", "-w", "lone,agent,experts,replay-window")
    assert ran == ["replay-window"]
    assert "HF_HUB_OFFLINE is set" in run.stderr
    assert f"Skipping lone, agent, for want of {GRANITE}." in run.stderr
    assert f"Skipping experts, for want of {GRANITE_MOE}." in run.stderr
    with pytest.raises(CorralError, match="Skipping deep"):
        bench("--peer", "true", "-w", "deep")
