"""llama.cpp drops cells that are still needed if a window model's batch takes several passes."""

from contextlib import closing
from random import Random

import numpy as np
import pytest

from app.engine.runner import BatchEntry, NoRoomError
from tests.fakes.tiny_models import write_tiny_model
from tests.llama.heads import plain_rig
from tests.reuse.reference import Reference

# The window layers get exactly 256 cells: four windows of 16, and a micro-batch.
SIZES = {"cache_tokens": 8192, "batch_size": 768, "micro_batch_size": 192, "max_sequences": 4}
TEXTS = np.random.default_rng(0).integers(32, 127, (3, 2000)).tolist()


def write(tmp_path, kind):
    return write_tiny_model(tmp_path / "model.gguf", kind, context=8192, layers=4)


def uncached(path, tokens):
    with closing(Reference(path, len(tokens), "f32")) as reference:
        return reference.rows(tokens, range(len(tokens)), {}, adapted=False)


def run(runner, *entries):
    runner.launch(list(entries))
    return runner.collect().copy()


@pytest.mark.parametrize(("kind", "tokens"), [("sliding_window", 192), ("plain", 768)])
def test_only_a_model_with_a_window_is_held_to_one_micro_batch(tmp_path, kind, tokens):
    with plain_rig(write(tmp_path, kind), **SIZES) as rig:
        assert rig.runner.capacity.batch_tokens == tokens


@pytest.mark.parametrize("kind", ["sliding_window", "hybrid_window"])
def test_ragged_batches_are_right_exactly_where_the_runner_takes_them(tmp_path, kind):
    """Shared cells leave too little room, which tempts llama.cpp to split the batch."""
    path, random, lengths, errors = write(tmp_path, kind), Random(0), [0, 0], []
    expected = [uncached(path, text) for text in TEXTS[:2]]
    with plain_rig(path, **SIZES) as rig:
        runner = rig.runner
        for _ in range(60):
            runner.rewind(2, 0)
            runner.rewind(3, 0)
            run(runner, BatchEntry(2, 0, TEXTS[2][:140], 0))
            runner.share(2, 3, 140)
            # Short entries scatter a window's cells, as decoding does.
            counts = [random.choice([3, 8, random.randint(20, 64)]) for _ in lengths]
            entries = [
                BatchEntry(slot, at, TEXTS[slot][at : at + count], count)
                for slot, (at, count) in enumerate(zip(lengths, counts, strict=True))
            ]
            wanted = [expected[e.slot][e.position + n] for e in entries for n in range(e.outputs)]
            errors.append(np.abs(run(runner, *entries) - wanted).max())
            lengths = [entry.position + len(entry.tokens) for entry in entries]
    assert (max(errors) < 0.02) == runner.capacity.takes_ragged


def test_a_batch_that_cannot_fit_is_refused_whole(tmp_path):
    path, text = write(tmp_path, "sliding_window"), TEXTS[0]
    with plain_rig(path, **SIZES | {"cache_tokens": 256, "max_sequences": 12}) as rig:
        runner = rig.runner
        run(runner, BatchEntry(0, 0, text[:50], 0))
        state = runner.save_partial(0)
        # Each copy takes window cells of its own, which the cache's count does not show.
        for slot in range(1, 12):
            runner.share(0, slot, 50)
            assert runner.restore_partial(slot, state)
        entries = [BatchEntry(0, 50, text[50:120], 1), BatchEntry(1, 50, text[50:70], 1)]
        with pytest.raises(NoRoomError):
            runner.launch(entries)
        runner.rewind(11, 0)
        rows = run(runner, *entries)
    expected = uncached(path, text[:120])
    assert np.abs(rows - [expected[119], expected[69]]).max() < 0.02
