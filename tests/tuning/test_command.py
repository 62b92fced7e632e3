"""`corral tune`, with the real planner and store. Its workers are simulated, or real and tiny."""

import json
import signal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from app.cli.main import app
from app.config.settings import PoolSettings
from app.core.devices import Device
from app.core.loading import LoadOptions, LoadSpec, ModelFiles
from app.pool.workers.spill_folder import spill_store
from app.tuning import quiet, run, workers
from app.tuning.turn import Turn
from tests.fakes.rpc import RpcServer
from tests.fakes.tiny_models import write_tiny_model
from tests.tuning.card import Card, Costs

# Without K/V rows a step takes half as long, and a small micro-batch speeds up prefill.
COSTS = Costs(
    LoadOptions(),
    0,
    lambda options, tokens, _: tokens * (0.001 if options.micro_batch_size == 128 else 0.002),
    lambda options, *_: 0.01 if options.kv_rows is False else 0.02,
)


@pytest.fixture
def corral(tiny_model, tmp_path, monkeypatch):
    config, card = tmp_path / "corral.toml", Card(COSTS, noise=0.01)
    config.write_text(
        f'server.state_dir = "state"\n[models.chat]\nsource = "{tiny_model}"\naliases = ["c"]\n'
        "devices = []\nthreads = 1\nflash_attention = true\nmax_sequences = 4\ncontext = 4096\n"
    )
    monkeypatch.setattr(quiet, "cpu_share", lambda _: 1.0)
    monkeypatch.setattr(run, "Workers", lambda *_: card)
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}

    def invoke(*arguments):
        card.saved = {}
        return CliRunner().invoke(app, [*map(str, arguments), "--config", str(config)])

    invoke.card, invoke.folder = card, tmp_path / "state"
    yield invoke
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_an_interrupted_run_keeps_what_it_knows_and_the_next_goes_on(corral):
    card = corral.card
    # As in a script's background job.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    card.fault = lambda each: each.micro_batch_size == 256 and signal.raise_signal(signal.SIGTERM)
    first = corral("tune", "c", "--json")
    result = json.loads(first.stdout)
    assert first.exit_code == 130
    assert (result["settings"], result["untimed"]) == ({"kv_rows": False}, ["the micro-batch"])
    assert "Run `corral tune` again to time the micro-batch" in corral("plan", "chat").stdout

    interrupt, card.fault, card.loads = card.fault, lambda _: None, []
    second = corral("tune", "chat")
    assert second.exit_code == 0 and "`micro_batch_size = 128` won by" in second.stdout
    assert all(each.kv_rows is False for each in card.loads[1:])
    assert {(each.threads, each.batch_threads, each.flash_attention) for each in card.loads} == {
        (1, 1, True)
    }

    card.fault = interrupt
    assert "The earlier result stays in use" in corral("tune", "chat").stdout
    (plan,) = json.loads(corral("plan", "chat", "--json").stdout)["models"]
    assert plan["micro_batch_size"] == 128 and "`kv_rows = false` won" in plan["reasons"]["tuning"]

    assert "back on its defaults" in corral("tune", "chat", "--forget").stdout
    assert not list(corral.folder.rglob("*.*"))


def test_a_cache_of_experts_that_wins_is_in_the_next_plan(corral, tmp_path):
    def step(options, *_):
        return 0.01 if options.moe_cache_size and options.moe_cache_cpu_share == 0.5 else 0.05

    corral.card.costs = Costs(LoadOptions(), 0, lambda *_: 0.01, step)
    path = write_tiny_model(tmp_path / "moe.gguf", "moe", layers=6, width=256)
    with RpcServer() as server:

        def plan(budget):
            (tmp_path / "corral.toml").write_text(
                f'pool.rpc_servers = ["{server.address}"]\npool.memory_budget.RPC0 = {budget}\n'
                f'[models.moe]\nsource = "{path}"\ncache_tokens = 512\nbatch_size = 128\n'
                'devices = ["RPC0"]\nthreads = 1\nmax_sequences = 4\n'
            )
            return json.loads(corral("plan", "moe", "--json").stdout)["models"][0]

        whole = sum(use["bytes"] for use in plan(2**30)["memory"] if use["device"] == "RPC0")
        assert plan(whole * 6 // 10)["moe_cache_size"] == 0
        settings = json.loads(corral("tune", "moe", "--json").stdout)["settings"]
        assert settings == {"moe_cache_size": "max", "moe_cache_cpu_share": 0.5}
        tuned = plan(whole * 6 // 10)
        assert tuned["moe_cache_size"] > 0 and tuned["moe_cache_cpu_share"] == 0.5
        assert "is now wholly on the GPU" in plan(2**30)["warnings"][-1]


def test_a_busy_machine_is_refused_before_any_load(corral, monkeypatch):
    monkeypatch.setattr(quiet, "cpu_share", lambda _: 0.4)
    assert "The CPU is busy" in corral("tune", "chat").exception.message
    assert not corral.card.loads and not corral.folder.exists()


def test_a_card_that_others_fill_is_refused():
    devices = SimpleNamespace(list=lambda: [Device(1, "CUDA0", "", "gpu", "CUDA", 2**33, 2**31)])
    run._require_room(devices, ["CUDA1"])
    with pytest.raises(quiet.BusyError, match=r"other programs hold 6\.00 GiB"):
        run._require_room(devices, ["CUDA0"])


def test_bad_input_is_refused_by_name(corral, tmp_path):
    for minutes in "0", "-1", "nan", "inf":
        assert "--minutes" in corral("tune", "chat", "--minutes", minutes).exception.message
    embedder = write_tiny_model(tmp_path / "models/embed.gguf", "bert")
    assert "does not generate text" in corral("tune", embedder).exception.message
    write_tiny_model(tmp_path / "models/other.gguf")
    assert "holds 2 models" in corral("tune", embedder.parent).exception.message
    corral.folder.touch()
    assert "cannot be written" in corral("tune", "chat").exception.message
    assert not corral.card.loads


@pytest.mark.parametrize("kind", ["plain", "sliding_window", "hybrid"])
async def test_real_workers_restore_the_depth_and_compute_the_rest(tmp_path, monkeypatch, kind):
    computed, run_job = [], workers.Session._run

    async def counting(worker, job):
        events = await run_job(worker, job)
        computed.append(events[-1].usage.prompt_tokens - events[-1].usage.cached_tokens)
        return events

    monkeypatch.setattr(workers.Session, "_run", counting)
    # So that only the context limits the sizes, and never the speed that was measured.
    monkeypatch.setattr("app.tuning.turn._AMPLE_SECONDS", 10**6)
    spec = LoadSpec(files=ModelFiles(str(write_tiny_model(tmp_path / "tiny.gguf", kind))))
    options = LoadOptions(context=1024, cache_tokens=2048, max_sequences=8)
    with spill_store(PoolSettings()) as store:
        turn = Turn(workers.Workers("tiny", spec, store, 60).start)
        sizes = await turn.scale(options, 10**6)
        timings = []
        for each in options, replace(options, flash_attention=False):
            timings.append(await turn.time(each))
            # Two conversations are restored. Then come prompts, drafts, steps and two replies.
            expected = [1, 1, *[sizes.prompt_tokens] * sizes.prompts, *[4] * 8, *[1] * 6]
            assert computed[-len(expected) :] == expected
        assert timings[1].agrees_with(timings[0])
        if kind == "plain":
            wrong = await turn.time(replace(options, rope_freq_base=2.0))
            assert not wrong.agrees_with(timings[0])
