"""Real offload through a real server: on two RPC devices, and on real GPUs where there are any."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import bytes_by_device
from app.core.loading import LoadOptions, ModelFiles
from app.pool.hardware.devices import Devices
from app.pool.placement.layout import usable_gpus
from app.pool.planning.placer import Placer
from tests.e2e.server import serve
from tests.fakes.rpc import RpcServer
from tests.fakes.tiny_models import write_tiny_model
from tests.llama.bare import load_bare

LAYERS = 9
SIZES = {"cache_tokens": 512, "batch_size": 64}
PROMPT = "The quick brown fox jumps over the lazy dog"


@dataclass
class Hardware:
    gpus: list[str]
    rpc: list[RpcServer]
    source: str

    def __post_init__(self):
        self.rpc_servers = [server.address for server in self.rpc]
        self.whole = self.project(devices=self.gpus[:1])[self.gpus[0]]

    def project(self, **table):
        settings = PoolSettings(rpc_servers=self.rpc_servers)
        model = ModelSettings(source=self.source, **SIZES, **table)
        plan = Placer(Devices(settings), settings).plan(ModelFiles(self.source), model, held={})
        return bytes_by_device(asyncio.run(plan).memory)

    def serve(self, shares, **models):
        """Each GPU's budget is its share of what the model takes whole."""
        if len(shares) > len(self.gpus):
            pytest.skip("Needs two GPUs")
        budget = dict.fromkeys(self.gpus, 0)
        budget |= {
            gpu: int(share * self.whole) for gpu, share in zip(self.gpus, shares, strict=False)
        }
        tables = {name: {"source": self.source, **SIZES, **table} for name, table in models.items()}
        return serve(tables, pool={"rpc_servers": self.rpc_servers, "memory_budget": budget})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("offload") / "model.gguf"
    return str(write_tiny_model(path, layers=LAYERS - 1, width=256))


@pytest.fixture(scope="module")
def rpc(source):
    with pytest.MonkeyPatch.context() as patch, RpcServer() as first, RpcServer() as second:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        hardware = Hardware(["RPC0", "RPC1"], [first, second], source)
        patch.undo()
        yield hardware


@pytest.fixture(scope="module")
def real(source):
    devices = Devices(PoolSettings())
    asyncio.run(devices.discover())
    if not (gpus := usable_gpus(devices.list(), ModelSettings(source=source))):
        pytest.skip("Needs a GPU")
    return Hardware(gpus, [], source)


@pytest.fixture(params=["rpc", pytest.param("real", marks=pytest.mark.gpu)])
def hardware(request, monkeypatch):
    if request.param == "rpc":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.getfixturevalue(request.param)


def ask(server, model):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "echo": True, "logprobs": 0}
    return server.http.post("/v1/completions", json=body | {"temperature": 0})


def scores(server, model):
    """The log-probabilities of the prompt's tokens."""
    (choice,) = ask(server, model).raise_for_status().json()["choices"]
    return choice["logprobs"]["token_logprobs"][1:-1]


def assert_answers_as_on_the_cpu(server, model):
    assert server.model("cpu")["gpu_layers"] == 0
    assert scores(server, model) == pytest.approx(scores(server, "cpu"), abs=0.1)


def taken(server, device, model="chat", **labels):
    return server.metric("corral_model_memory_bytes", model=model, device=device, **labels)


CPU = {"devices": []}


def test_a_model_that_fits_takes_one_gpu(hardware):
    with hardware.serve([1.5, 1.2][: len(hardware.gpus)], chat={}, cpu=CPU) as server:
        assert_answers_as_on_the_cpu(server, "chat")
        state, gpu = server.model("chat"), hardware.gpus[0]
        assert (state["devices"], state["gpu_layers"], state["degraded"]) == ([gpu], LAYERS, False)
        assert taken(server, gpu) == pytest.approx(hardware.whole, 0.1)
        assert gpu in [entry["name"] for entry in server.http.get("/admin/devices").json()["data"]]


def test_a_model_too_large_for_one_gpu_is_split(hardware):
    with hardware.serve([0.75, 0.75], chat={}, cpu=CPU) as server:
        assert_answers_as_on_the_cpu(server, "chat")
        state = server.model("chat")
        assert (state["gpu_layers"], state["degraded"]) == (LAYERS, False)
        for gpu in hardware.gpus[:2]:
            assert taken(server, gpu, kind="weights") and taken(server, gpu, kind="kv_cache")
            assert taken(server, gpu) <= 0.75 * hardware.whole


def test_a_tensor_split_shares_every_layer(hardware):
    split = {"split_mode": "tensor", "devices": hardware.gpus[:2]}
    with hardware.serve([1.5, 1.5], chat=split, cpu=CPU) as server:
        assert_answers_as_on_the_cpu(server, "chat")
        for gpu in hardware.gpus[:2]:
            assert 0.4 * hardware.whole < taken(server, gpu) < 0.75 * hardware.whole


def test_partial_offload_keeps_to_the_budget_and_is_loud(hardware):
    with hardware.serve([0.6], chat={}, cpu=CPU, strict={"require_gpu": True}) as server:
        refused = ask(server, "strict")
        assert refused.is_server_error and "`require_gpu`" in refused.json()["error"]["message"]

        assert_answers_as_on_the_cpu(server, "chat")
        state = server.model("chat")
        assert 0 < state["gpu_layers"] < LAYERS
        assert 0.4 * hardware.whole < taken(server, hardware.gpus[0]) <= 0.6 * hardware.whole
        warning = f"Only {state['gpu_layers']} of {LAYERS} layers fit on the GPU"
        assert warning in state["warnings"][0] and warning in server.log
        assert server.metric("corral_model_gpu_layers", model="chat") == state["gpu_layers"]
        assert server.metric("corral_model_degraded", model="chat") == 1


def test_an_idle_model_is_evicted_to_keep_the_next_on_the_gpu(hardware):
    # The options differ, so that the second cannot be planned from the projections of the first.
    with hardware.serve([1.5], first={}, second={"max_sequences": 8}) as server:
        answers = []
        for wanted, other in [("first", "second"), ("second", "first"), ("first", "second")]:
            answers.append(scores(server, wanted))
            assert server.model(wanted)["gpu_layers"] == LAYERS
            assert server.model(other)["state"] == "unloaded"
        assert answers[2] == pytest.approx(answers[0], abs=0.1)


def test_experts_leave_the_gpu_before_any_layer_does(hardware, tmp_path):
    path = write_tiny_model(tmp_path / "moe.gguf", "moe", layers=LAYERS - 1, width=256)
    hardware = Hardware(hardware.gpus, hardware.rpc, str(path))
    with hardware.serve([0.6], chat={}, cpu=CPU) as server:
        assert_answers_as_on_the_cpu(server, "chat")
        state, gpu = server.model("chat"), hardware.gpus[0]
        assert state["gpu_layers"] == LAYERS and "cpu_moe_layers" in state["warnings"][0]
        assert [use["device"] for use in state["memory"] if use["kind"] == "kv_cache"] == [gpu]
        assert 0.5 * hardware.whole < taken(server, gpu) <= 0.6 * hardware.whole


def test_a_cache_of_experts_takes_their_room_as_planned(hardware, tmp_path):
    path = write_tiny_model(tmp_path / "moe.gguf", "moe", layers=LAYERS - 1, width=256)
    hardware = Hardware(hardware.gpus, hardware.rpc, str(path))
    cached = {"moe_cache_size": "max", "moe_cache_cpu_share": 0.5, "pin_experts": True}
    with hardware.serve([0.6], chat=cached, cpu=CPU) as server:
        assert_answers_as_on_the_cpu(server, "chat")
        state, gpu = server.model("chat"), hardware.gpus[0]
        assert state["cpu_moe_layers"] == LAYERS - 1
        assert 0.55 * hardware.whole < taken(server, gpu) <= 0.6 * hardware.whole
        assert taken(server, gpu, kind="kv_cache") == taken(server, "CPU", "cpu", kind="kv_cache")
        assert str(path) not in Path(f"/proc/{state['pid']}/maps").read_text()


def test_a_small_embedder_runs_on_the_cpu_rather_than_evict(hardware, tmp_path):
    embed = {"source": str(write_tiny_model(tmp_path / "bert.gguf", "bert")), "batch_size": 512}
    with hardware.serve([1.001], chat={}, embed=embed) as server:
        scores(server, "chat")
        server.http.post("/v1/embeddings", json={"model": "embed", "input": "a"}).raise_for_status()
        assert server.model("chat")["gpu_layers"] == LAYERS
        assert server.model("embed")["devices"] == ["CPU"]


def test_losing_a_device_fails_only_its_model_which_then_moves(rpc, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with rpc.serve([1.5, 1.2], chat={}, cpu=CPU) as server:
        assert_answers_as_on_the_cpu(server, "chat")
        bystander = server.model("cpu")["pid"]
        rpc.rpc[0].stop()
        try:
            failed = ask(server, "chat")
            assert failed.is_server_error and "RPC server" in failed.json()["error"]["message"]
            server.wait_until(lambda: ask(server, "chat").is_success, "the model's return")
        finally:
            rpc.rpc[0].start()
        state = server.model("chat")
        assert (state["devices"], state["gpu_layers"]) == (["RPC1"], LAYERS)
        assert rpc.rpc_servers[0] in state["warnings"][0]
        assert_answers_as_on_the_cpu(server, "chat")
        assert server.model("cpu")["pid"] == bystander


@pytest.mark.gpu
def test_the_driver_sees_the_model(real):
    with real.serve([1.5], chat={}) as server:
        server.http.get("/admin/devices").raise_for_status()
        before = server.metric("corral_vram_used_bytes", gpu=real.gpus[0])
        scores(server, "chat")
        after = server.metric("corral_vram_used_bytes", gpu=real.gpus[0])
        assert after - before >= taken(server, real.gpus[0])


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [True, False])
def test_offload_ops_lets_a_gpu_with_no_layers_read_prompts(real, offload):
    options = LoadOptions(devices=(real.gpus[0],), gpu_layers=0, offload_ops=offload)
    with load_bare(real.source, options) as loaded:
        assert bool(loaded.bytes("compute", real.gpus[0])) == offload
