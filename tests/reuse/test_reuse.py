"""Reuse changes no logit. `make search-reuse` runs the same judge on fresh seeds."""

import asyncio
from collections import Counter
from dataclasses import replace

import llama_cpp
import pytest

from app.config.settings import PoolSettings
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from app.llama.shortlister import LlamaShortlister
from app.llama.windows import Windows
from app.pool.hardware.devices import Devices
from tests.reuse.judge import judge
from tests.reuse.scenario import MODELS, Scenario

# Sizes and seeds. One seed in four has a token that gives NaN.
SEEDS = {
    "attention": "gpu-1 small-1 small-2 small-4 small-6 small-7 small-12",
    "experts": "cpu-1 small-4 small-6 small-8 small-12",
    "cached_experts": "small-4 small-6 small-8",
    "window_128": "gpu-6 gpu-7 cpu-10 small-1 small-4 small-6 small-8",
    "window_1024": "gpu-6 host_experts-3 small-8 small-9 small-12",
    "recurrent": "cpu-1 small-5 small-8 small-11 small-12",
    "hybrid": "gpu-1 small-2 small-4 small-6 small-9",
    "hybrid_window": "cpu-3 small-2 small-4 small-11 small-15",
    "head": "cpu-1 small-3 small-4 small-10 small-14",
    "hybrid_head": "gpu-1 small-3 small-4 small-8 small-9 small-14",
    "sparse_head": "small-3 small-4 small-6",
    "window_assistant": "small-1 small-4 small-6",
}
# What must have happened, or a pass would prove nothing about it.
EVERYWHERE = (
    "cached_tokens shares long_prompts accepted_drafts rejected_drafts drafts_of_draft_model "
    "forced_tokens cancels preemptions spills_restored restarts poisoned_requests "
    "ahead_tokens_used "
)
BESIDES = {
    "attention": "ragged_passes images",
    "experts": "ragged_passes",
    "cached_experts": "ragged_passes expert_hits expert_misses experts_left_to_the_cpu",
    "window_128": "ragged_passes images checkpoints_restored window_trims",
    "window_1024": "ragged_passes checkpoints_restored",
    "recurrent": "ragged_passes checkpoints_restored backups",
    "hybrid": "ragged_passes images checkpoints_restored backups",
    "hybrid_window": "checkpoints_restored backups window_trims",
    "head": "ragged_passes drafts_of_mtp",
    "hybrid_head": "ragged_passes drafts_of_mtp checkpoints_restored backups rollbacks",
    "sparse_head": "ragged_passes drafts_of_mtp checkpoints_restored backups rollbacks",
    "window_assistant": "ragged_passes drafts_of_mtp checkpoints_restored",
}
SHORTLISTED = {
    "attention": "shortlisted-1 shortlisted-4",
    "window_128": "shortlisted-2",
    "recurrent": "shortlisted-3",
    "hybrid": "shortlisted-5",
    "hybrid_head": "shortlisted-8",
}
BESIDE_SHORTLISTS = (
    "seeded_draws shortlists_beside_whole_rows accepted_drafts forced_tokens poisoned_requests "
    "ragged_passes"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def verdicts(model, seeds, models, device=None):
    for seed in seeds.split():
        scenario = Scenario.parse(f"{model}-{seed}")
        yield scenario, judge(scenario, models, device)


@pytest.mark.parametrize("model", MODELS)
def test_every_row_is_that_of_one_uncached_pass(models, model):
    counts = Counter()
    for scenario, verdict in verdicts(model, SEEDS[model], models):
        assert not verdict.faults, f"To repeat: python -m tests.reuse {scenario}"
        counts += verdict.counts
    assert counts["rows"] > 1000
    assert [name for name in (EVERYWHERE + BESIDES[model]).split() if not counts[name]] == []


@pytest.fixture
def gpu():
    devices = Devices(PoolSettings())
    asyncio.run(devices.discover())
    if not (gpus := [device.name for device in devices.list() if device.is_gpu]):
        pytest.skip("Needs a GPU")
    return gpus[0]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["attention", "window_128", "hybrid_head", "window_assistant"])
def test_the_same_holds_on_a_gpu(models, model, gpu):
    for scenario, verdict in verdicts(model, "gpu-7 small-2 small-4", models, gpu):
        assert verdict.counts["rows"] and not verdict.faults, scenario


def judge_shortlists(models, device=None):
    counts = Counter()
    for model, seeds in SHORTLISTED.items():
        for scenario, verdict in verdicts(model, seeds, models, device):
            assert not verdict.faults, f"To repeat: python -m tests.reuse {scenario}"
            assert verdict.counts["shortlisted_rows"], scenario
            counts += verdict.counts
    assert [name for name in BESIDE_SHORTLISTS.split() if not counts[name]] == []


def test_shortlists_change_no_logit_and_no_token(models):
    judge_shortlists(models)


@pytest.mark.gpu
def test_nor_do_a_gpus_shortlists(models, gpu):
    judge_shortlists(models, gpu)


def test_the_judge_sees_a_shortlist_that_lacks_a_likely_token(models, monkeypatch):
    collect = LlamaShortlister.collect

    def lose_tokens(shortlister, rows):
        found = collect(shortlister, rows)
        return found and found._replace(ids=found.ids[:, ::2])

    monkeypatch.setattr(LlamaShortlister, "collect", lose_tokens)
    ((_, verdict),) = verdicts("attention", "shortlisted-1", models)
    assert any("is not the seed's" in fault for fault in verdict.faults)


def test_the_judge_sees_a_window_that_takes_several_micro_batches(models, monkeypatch):
    read_context, make_room = LoadedModel._read_context, Windows.make_room

    def with_long_batches(model):
        read_context(model)
        batch = llama_cpp.llama_n_batch(model.context)
        model.capacity = replace(model.capacity, batch_tokens=batch)

    monkeypatch.setattr(LoadedModel, "_read_context", with_long_batches)
    monkeypatch.setattr(Windows, "make_room", lambda self, cells: make_room(self, min(cells, 512)))
    found = verdicts("window_128", "gpu-7 gpu-6 gpu-1", models)
    assert any(verdict.counts["wrong_rows"] for _, verdict in found)


@pytest.mark.parametrize("model", ["attention", "head"])
def test_the_judge_sees_one_cell_that_sharing_loses(models, monkeypatch, model):
    share = LlamaRunner.share

    def lose_a_cell(runner, source, target, position):
        share(runner, source, target, position)
        if position > 20:
            llama_cpp.llama_memory_seq_rm(runner._memory, target, 10, 11)

    monkeypatch.setattr(LlamaRunner, "share", lose_a_cell)
    assert all(each.counts["wrong_rows"] for _, each in verdicts(model, "small-1 small-2", models))
