"""One contract for the fake runner and the real one, so that the fake stays honest."""

import numpy as np
import pytest

from app.core.loading import LoadOptions
from app.engine.runner import BatchEntry
from app.llama import library
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from tests.fakes.runner import FakeRunner
from tests.fakes.tiny_models import write_tiny_model

MEMORIES = {
    "plain": "attention",
    "sliding_window": "sliding_window",
    "recurrent": "recurrent",
    "hybrid": "recurrent",
}
TEXT = np.random.default_rng(0).integers(0, 8, 60).tolist()


@pytest.fixture(params=[(kind, real) for kind in MEMORIES for real in (True, False)], ids=str)
def runner(request, tmp_path):
    kind, is_real = request.param
    if not is_real:
        yield FakeRunner(MEMORIES[kind], batch_tokens=128, outputs=128)
        return
    library.start()
    options = LoadOptions(cache_tokens=256, context=256, max_sequences=8)
    model = LoadedModel(str(write_tiny_model(tmp_path / "model.gguf", kind)), options)
    assert model.capacity.memory == MEMORIES[kind]
    yield LlamaRunner(model)
    model.close()


def run(runner, entries):
    runner.launch(entries)
    return runner.collect()


def last_row(runner, slot, start, end, text=TEXT):
    return run(runner, [BatchEntry(slot, start, text[start:end], 1)])[0].copy()


def agree(a, b):
    return np.abs(a - b).max() < 0.01 * np.ptp(a)


def test_logits_depend_on_the_tokens_and_not_on_the_chunks(runner):
    whole = last_row(runner, 0, 0, 40)
    run(runner, [BatchEntry(1, 0, TEXT[:25], 0)])
    assert agree(whole, last_row(runner, 1, 25, 40))
    assert not agree(whole, last_row(runner, 2, 0, 40, [7] * 37 + TEXT[37:]))


def test_rows_come_in_the_order_of_the_feeds(runner):
    rows = run(
        runner,
        [
            BatchEntry(3, 0, TEXT[:9], 2),
            BatchEntry(0, 0, TEXT[:5], 0),
            BatchEntry(1, 0, TEXT[:3], 1),
        ],
    )
    rows = rows.copy()
    expected = [last_row(runner, slot, 0, end) for slot, end in [(4, 8), (5, 9), (6, 3)]]
    assert len(rows) == 3
    assert all(map(agree, rows, expected))


def test_a_fork_goes_on_alone_and_outlives_its_source(runner):
    expected = last_row(runner, 0, 0, 40)
    run(runner, [BatchEntry(1, 0, TEXT[:38], 0)])
    runner.share(1, 2, 38)
    run(runner, [BatchEntry(1, 38, [7] * 30, 0)])
    runner.rewind(1, 0)
    assert agree(expected, last_row(runner, 2, 38, 40))


@pytest.mark.parametrize("length", [10, 58])
def test_a_permitted_rewind_is_exact(runner, length):
    expected = last_row(runner, 0, 0, length + 1)
    runner.rewind(0, 0)
    run(runner, [BatchEntry(1, 0, TEXT[:59], 0)])
    # Another sequence's traffic lets a sliding window's old cells be overwritten.
    for _ in range(4):
        run(runner, [BatchEntry(2, 0, [5] * 100, 0)])
        run(runner, [BatchEntry(3, 0, [6] * 90, 0)])
        runner.rewind(2, 0)
        runner.rewind(3, 0)
    permitted = runner.can_rewind(1, length)
    if runner.capacity.memory != "sliding_window":
        assert permitted == (runner.capacity.memory == "attention")
    if permitted:
        runner.rewind(1, length)
        assert agree(expected, last_row(runner, 1, length, length + 1))


@pytest.mark.parametrize("slot", [0, 3], ids=["in place", "in a fork"])
def test_a_partial_state_takes_a_slot_back_to_where_it_was_saved(runner, slot):
    if runner.capacity.memory == "attention":
        pytest.skip("attention needs no checkpoints")
    run(runner, [BatchEntry(0, 0, TEXT[:30], 0)])
    state = runner.save_partial(0)
    expected = last_row(runner, 0, 30, 32)
    run(runner, [BatchEntry(0, 32, [7] * 60, 0)])
    if slot:
        runner.share(0, slot, 92)
    assert runner.restore_partial(slot, state)
    runner.rewind(slot, 30)
    assert agree(expected, last_row(runner, slot, 30, 32))
    if slot:
        text = TEXT[:32] + [7] * 60 + [1]
        assert agree(last_row(runner, 0, 92, 93, text), last_row(runner, 5, 0, 93, text))


def test_a_saved_state_is_restored_to_any_slot(runner):
    run(runner, [BatchEntry(0, 0, TEXT[:38], 0)])
    state = runner.save(0)
    assert runner.state_size(0) == len(state)
    expected = last_row(runner, 0, 38, 40)
    runner.rewind(0, 0)
    assert runner.restore(5, state)
    assert agree(expected, last_row(runner, 5, 38, 40))
