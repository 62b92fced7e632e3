"""Granite MoE writes the same tokens wherever its experts are: mapped, pinned or cached."""

import asyncio
from collections import Counter

import numpy as np
import pytest

from app.config.settings import HubSettings, PoolSettings
from app.core.loading import LoadOptions
from app.hub.store import Hub
from app.llama import library
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from app.pool.hardware.devices import Devices
from tests import real_models
from tests.engine.rig import Rig, job
from tests.fakes.rpc import RpcServer
from tests.llama.expert_cache import counting_experts

# The model is sure of what follows, so rounding changes no token. Prompt lookup is right about the
# days, and wrong about the numbers.
PROMPTS = ("Mon Tue Wed Thu Fri Sat Sun Mon Tue Wed", "x1 = 1\nx2 = 2\nx3 = 3\nx")
TOKENS = 12
# Over a quarter of the experts. Each of its three tensors must fit lavapipe's limit of 128 MiB.
CACHE = {"moe_cache_size": 360 * 2**20}
PINNED = {"mmap": False}
SHARED = CACHE | {"moe_cache_cpu_share": 0.5}


def replies(**options):
    """Each reply's tokens, and the two best log-probabilities at each."""
    options = LoadOptions(cpu_moe_layers=-1, cache_tokens=256, max_sequences=4, **options)
    library.start(options.rpc_servers)
    model, counts = LoadedModel(real_models.experts_model().model, options), Counter()
    try:
        rig = Rig(LlamaRunner(model), model.vocabulary, drafts=True)
        prompts = [model.vocabulary.encode(text, parse_control=False) for text in PROMPTS]
        ids = [rig.submit(prompt, job(TOKENS, logprobs=2)) for prompt in prompts]
        while min(len(rig.deltas(each)) for each in ids) < 2:
            rig.step()
        # As when the cache is full: the newer reply loses its cells, and computes them again.
        assert len(rig.scheduler.admission.running) == 2
        rig.scheduler.admission.preempt_newest()
        assert rig.cache.evict()
        rig.drain()
    finally:
        with counting_experts(counts):
            model.close()
    usages = [rig.end(each).usage for each in ids]
    assert 0 < sum(u.accepted_draft_tokens for u in usages) < sum(u.drafted_tokens for u in usages)
    assert bool(counts["expert_hits"]) == bool(options.moe_cache_size)
    assert bool(counts["experts_left_to_the_cpu"]) == bool(options.moe_cache_cpu_share)
    rows = [row for each in ids for row in rig.logprobs(each)]
    return [row.chosen.id for row in rows], np.array([[c.logprob for c in r.top] for r in rows])


def assert_same_replies(layouts, tolerance, **device):
    expected, logprobs = replies(**device)
    assert len(expected) == TOKENS * len(PROMPTS)
    for layout in layouts:
        tokens, theirs = replies(**device, **layout)
        assert tokens == expected, layout
        assert np.abs(theirs - logprobs).mean() < tolerance, layout


@pytest.mark.slow
def test_on_an_rpc_device():
    with RpcServer() as server:
        device = {"rpc_servers": (server.address,), "devices": ("RPC0",)}
        assert_same_replies([PINNED, CACHE, SHARED], 0.001, **device)


@pytest.mark.gpu
def test_on_a_gpu():
    devices = Devices(PoolSettings())
    asyncio.run(devices.discover())
    if not (gpus := [device.name for device in devices.list() if device.is_gpu]):
        pytest.skip("Needs a GPU")
    if not Hub(HubSettings()).is_local(real_models.GRANITE_MOE):
        pytest.skip("Needs Granite MoE, which `make test-models` converts")
    # A GPU rounds the experts' inputs in another way than the CPU does.
    assert_same_replies([PINNED, CACHE, SHARED | PINNED], 0.3, devices=(gpus[0],))
