"""The top-k that a context adds to its graphs, and when it gets one."""

import asyncio
import re
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from msgspec.structs import replace

from app.config.settings import PoolSettings
from app.core.devices import bytes_by_device
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, LoadSpec, ModelFiles
from app.core.probing import Project
from app.engine.runner import SHORTLIST_TOKENS, BatchEntry
from app.llama import dry_run, library, log, private, shortlister
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from app.pool.hardware.devices import Devices
from app.worker.warm_up import WarmUp
from app.worker.worker import Worker
from tests.fakes.rpc import RpcServer
from tests.fakes.tiny_models import write_tiny_model
from tests.llama.bare import load_bare

OPTIONS = LoadOptions(max_sequences=16, max_outputs=64, micro_batch_size=32, device_sampling=True)
SIZE = 151_936


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    library.start()
    return str(write_tiny_model(tmp_path_factory.mktemp("models") / "m.gguf", vocab_size=SIZE))


@pytest.fixture(scope="module")
def rpc_server():
    with RpcServer() as server:
        yield server


@pytest.fixture(params=["cpu", "rpc", pytest.param("gpu", marks=pytest.mark.gpu)])
def model(request, path):
    gpus, servers = [], ()
    if request.param == "rpc":
        gpus, servers = ["RPC0"], (request.getfixturevalue("rpc_server").address,)
    library.start(servers)
    if request.param == "gpu":
        devices = Devices(PoolSettings())
        asyncio.run(devices.discover())
        if not (gpus := [device.name for device in devices.list() if device.is_gpu]):
            pytest.skip("Needs a GPU")
    with closing(LoadedModel(path, replace(OPTIONS, devices=tuple(gpus[:1])))) as loaded:
        yield loaded


def step(runner, position, slots, width=1):
    runner.launch([BatchEntry(n, position, [40 + n + position] * width, width) for n in slots])
    logits = runner.collect()
    return logits, runner.shortlister.collect(len(logits))


def test_each_row_gets_its_highest_logits_from_new_and_reused_graphs(model):
    runner = LlamaRunner(model)
    runner.shortlister.is_wanted = True
    passes = [(0, range(12), 1), (1, range(12), 1), (2, range(11, -1, -1), 1), (3, [7, 2], 5)]
    for position, slots, width in passes:
        logits, (ids, sums) = step(runner, position, slots, width)
        listed = np.sort(np.take_along_axis(logits, ids, axis=1))
        assert np.array_equal(listed, np.sort(logits)[:, -SHORTLIST_TOKENS:])
        assert all(len(set(row)) == SHORTLIST_TOKENS for row in ids.tolist())
        assert sums == pytest.approx(logits.sum(axis=1), abs=1)
    assert llama_cpp.llama_perf_context(model.context).n_reused == 1


def test_there_are_none_if_unwanted_or_after_several_micro_batches(model):
    runner = LlamaRunner(model)
    assert step(runner, 0, range(12))[1] is None
    runner.shortlister.is_wanted = True
    assert step(runner, 1, range(12), 3)[1] is None


def test_a_device_that_lacks_an_operation_gives_none(path, monkeypatch):
    cpu = library.device_handle("CPU")
    monkeypatch.setattr(private, "buffer_type_device", lambda _: cpu)
    monkeypatch.setattr(private, "device_supports", lambda *_: False)
    with closing(LoadedModel(path, OPTIONS)) as lacking:
        lacking.shortlister.is_wanted = True
        assert step(LlamaRunner(lacking), 0, range(12))[1] is None


def test_the_plan_holds_the_buffer_that_llama_cpp_allocates(path):
    def planned(options):
        return bytes_by_device(dry_run.project(Project(ModelFiles(path), options))).total()

    options = replace(OPTIONS, max_outputs=OPTIONS.max_sequences)
    without = replace(options, device_sampling=False)
    sizes, lines = [], []
    listen = llama_cpp.llama_log_callback(lambda _, text, __: lines.append(text.decode()))
    for each in (options, without):
        llama_cpp.llama_log_set(listen, None)
        try:
            LoadedModel(path, each).close()
        finally:
            log.capture()
        sizes.append(float(re.findall(r"output buffer size = +([\d.]+) MiB", "".join(lines))[-1]))
    added = (sizes[0] - sizes[1]) * 2**20
    assert added > 0 and planned(options) - planned(without) == pytest.approx(added, rel=0.03)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"gpu_layers": 3}, True),
        ({"gpu_layers": 2}, False),
        ({"cpu_moe_layers": 1}, False),
        ({"devices": ()}, False),
        ({"devices": ("CUDA0", "RPC0")}, False),
        ({"split_mode": "tensor"}, False),
        ({"max_sequences": 4}, False),
        ({"task": "embed"}, False),
        ({"device_sampling": False}, False),
    ],
)
def test_by_default_only_a_model_that_is_wholly_on_local_gpus_gets_one(
    tiny_model, monkeypatch, changes, expected
):
    options = LoadOptions(**{"devices": ("CUDA0",), **changes})
    with load_bare(tiny_model, LoadOptions()) as loaded:
        monkeypatch.setattr(library, "backend_of", lambda name: name[:-1])
        assert shortlister.is_attached(loaded.model, options) == expected
        assert not shortlister.is_attached(loaded.model, options.for_draft())


def test_a_tensor_split_is_refused(path):
    with pytest.raises(ModelLoadError, match="`device_sampling` does not work with"):
        shortlister.LlamaShortlister.of(None, replace(OPTIONS, split_mode="tensor"))


@pytest.mark.parametrize(
    ("setting", "seconds", "is_kept"), [(None, 0.5, True), (None, 2, False), (True, 2, True)]
)
def test_the_warm_up_decides_unless_the_user_has(
    tiny_model, monkeypatch, setting, seconds, is_kept
):
    timed = WarmUp.sampled_step

    def scripted(warm_up, runner, sampler, each):
        assert timed(warm_up, runner, sampler, each) > 0
        return seconds if sampler._shortlister else 1

    monkeypatch.setattr(WarmUp, "sampled_step", scripted)
    monkeypatch.setattr(shortlister, "is_attached", lambda *_: True)
    options = replace(OPTIONS, device_sampling=setting)
    spec = LoadSpec(files=ModelFiles(str(tiny_model)), options=options)
    worker = Worker(spec, lambda _: None, lambda: None)
    with closing(worker._model) as model:
        assert bool(worker.engine._sampler._shortlister) == is_kept
        assert not model.shortlister.is_wanted
        assert llama_cpp.llama_memory_seq_pos_max(model.memory, 3) == -1
