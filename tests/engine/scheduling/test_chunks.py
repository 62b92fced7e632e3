"""Prompt chunks beside a running stream, on devices whose passes have made-up costs."""

import pytest

from app.engine.runner import BatchEntry
from app.engine.scheduling.shares import ChunkSizer
from app.worker import warm_up
from tests.engine.rig import Rig, job
from tests.fakes.runner import END, FakeRunner

BUDGET = 0.15
BATCH = 2048


def dense_on_a_card(tokens):
    return 0.004 + tokens / 8000


def some_layers_on_the_host(tokens):
    return 0.03 + tokens / 7000


def experts_on_the_host(tokens):
    """A short batch runs on the CPU. A longer one copies each expert that it touches."""
    if tokens < 32:
        return tokens / 87
    return 0.6 * (1 - (15 / 16) ** tokens) + tokens / 1800


def slow_for_each_token(tokens):
    return 0.01 + tokens / 200


def fixed_cost_of(seconds, monkeypatch):
    """As a load's warm-up measures it, where each size's first pass compiles kernels."""
    runner, clock, seen = FakeRunner(cells=BATCH, batch_tokens=BATCH), [0.0], set()
    launch = runner.launch

    def timed(entries):
        tokens = len(entries[0].tokens)
        clock[0] += seconds(tokens) + 5 * (tokens not in seen)
        seen.add(tokens)
        launch(entries)

    monkeypatch.setattr(runner, "launch", timed)
    monkeypatch.setattr(warm_up, "perf_counter", lambda: clock[0])
    return warm_up.WarmUp(True, END, BATCH, lambda: None).fixed_cost(runner)


def prefill(sizer, seconds, length=20_000):
    """Tokens a second, and the longest pause once two chunks have been timed."""
    pauses, depth = [], 0
    while depth < length:
        tokens = min(sizer.chunk_tokens(depth), BATCH)
        pauses.append(seconds(tokens))
        sizer.record_prefill([BatchEntry(0, depth, [0] * tokens, 0)], pauses[-1])
        sizer.record_decode(0.02)
        depth += tokens
    return depth / sum(pauses), max(pauses[2:])


@pytest.mark.parametrize(
    ("seconds", "least_rate", "longest_pause"),
    [
        (dense_on_a_card, 7000, BUDGET / 3),
        (some_layers_on_the_host, 5200, BUDGET),
        # No pass of a tile or more fits the budget, so pauses are twice the fixed cost.
        (experts_on_the_host, 800, 1.2),
        (slow_for_each_token, 150, BUDGET),
    ],
)
def test_chunks_amortise_the_fixed_cost_of_a_pass(monkeypatch, seconds, least_rate, longest_pause):
    rate, pause = prefill(ChunkSizer(BUDGET, fixed_cost_of(seconds, monkeypatch)), seconds)
    assert rate > least_rate
    assert pause <= longest_pause


@pytest.mark.parametrize(
    ("seconds", "rate"), [(some_layers_on_the_host, 1700), (experts_on_the_host, 88)]
)
def test_chunks_stay_small_if_the_fixed_cost_is_ignored(seconds, rate):
    assert prefill(ChunkSizer(BUDGET), seconds)[0] < rate


def test_a_fixed_cost_that_was_measured_in_a_slow_spell_corrects_itself():
    assert prefill(ChunkSizer(BUDGET, 3.0), dense_on_a_card)[1] <= BUDGET


@pytest.mark.parametrize(("length", "chunks"), [(300, [108, 128, 64]), (256, [128, 128])])
def test_a_long_prompt_ends_in_whole_tiles(length, chunks):
    rig = Rig(FakeRunner(cells=1000, batch_tokens=128))
    rig.run([1] * length, job(1))
    assert [len(batch[0]) for batch in rig.runner.batches] == chunks
