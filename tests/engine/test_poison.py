"""A NaN spreads to every sequence until the cells are cleared. Only its own request may fail."""

import pickle

import numpy as np
import pytest

from app.core.events import Failed
from app.core.loading import SpillStore
from app.core.sampling import Sampling
from app.engine.runner import is_poisoned
from app.worker import spill_file
from app.worker.spill import DiskStore
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner, fake_image

POISON = 7
LONG = [0, 1, 2, 3, 4] * 40
IMAGE = fake_image(0)
CULPRITS = {
    "at the end": (POISON, [5] * 9 + [POISON], None),
    "in an early chunk": (POISON, [5] * 130 + [POISON] + [5] * 100, None),
    "in an image": (IMAGE.ids[0], [5] * 130 + IMAGE.ids + [5], {130: IMAGE}),
}


@pytest.fixture(params=["attention", "sliding_window", "recurrent"])
def open_rig(request, tmp_path):
    stores = []

    def open_rig(poison, **options):
        rewinds = request.param == "attention"
        stores.append(DiskStore(SpillStore(str(tmp_path), 2**20), "key", rewinds=rewinds))
        runner = FakeRunner(request.param, cells=2000)
        runner.poison = poison
        return Rig(runner, store=stores[-1], **options), stores[-1]

    yield open_rig
    for store in stores:
        store.close()


def ask(rig, tokens, count, media=None):
    sampling = Sampling(temperature=0, logit_bias={POISON: -100})
    return rig.submit(tokens, job(count, sampling=sampling), media)


def alone(tokens, count):
    rig = Rig(FakeRunner(cells=2000))
    job_id = ask(rig, tokens, count)
    rig.drain()
    return rig.text(job_id)


def spilled(folder):
    return [pickle.loads(spill_file.read(path).state) for path in folder.glob("*.kv")]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("culprit", CULPRITS)
def test_streams_go_on_and_idle_prefixes_survive(open_rig, tmp_path, culprit, overlap):
    poison, tokens, media = CULPRITS[culprit]
    rig, store = open_rig(poison, overlap=overlap, drafts=True)
    ask(rig, LONG, 1)
    rig.drain()
    streams = {ask(rig, [letter], 150): [letter] for letter in (1, 2)}
    rig.step(3)
    failing = ask(rig, tokens, 5, media)
    rig.drain()
    assert isinstance(rig.end(failing), Failed) and "not numbers" in rig.end(failing).message
    assert [rig.text(each) for each in streams] == [alone(each, 150) for each in streams.values()]
    later = ask(rig, [*LONG, 6], 5)
    rig.drain()
    assert rig.end(later).usage.cached_tokens >= len(LONG) - 8
    assert rig.text(later) == alone([*LONG, 6], 5)
    rig.engine.spill()
    store.close()
    assert spilled(tmp_path) and not [each for each in spilled(tmp_path) if poison in each]


@pytest.mark.parametrize("steps", range(4, 12))
@pytest.mark.parametrize("culprit", ["in an early chunk", "in an image"])
def test_a_request_that_is_cancelled_midway_spills_no_nan(open_rig, tmp_path, culprit, steps):
    poison, tokens, media = CULPRITS[culprit]
    rig, store = open_rig(poison)
    ask(rig, tokens, 5, media)
    rig.step(steps)
    rig.engine.spill()
    store.close()
    assert not [each for each in spilled(tmp_path) if poison in each]


def test_a_poisoned_prefix_on_the_disk_is_dropped_and_computed_again(open_rig, tmp_path):
    """An earlier release spilled such prefixes, even of requests that were not the cause."""
    earlier, store = open_rig(None)
    slots = earlier.runner.slots
    earlier.runner.save = lambda slot: memoryview(pickle.dumps([POISON] * len(slots[slot])))
    ask(earlier, LONG, 1)
    earlier.drain()
    earlier.cache.spill_recent()
    store.close()
    assert POISON in spilled(tmp_path)[0]
    rig, store = open_rig(POISON)
    job_id = ask(rig, [*LONG, 6], 5)
    rig.drain()
    store.close()
    assert rig.text(job_id) == alone([*LONG, 6], 5)
    assert not [each for each in spilled(tmp_path) if POISON in each]


def test_a_draft_model_that_computes_a_nan_drafts_again_for_other_requests():
    draft_runner = FakeRunner()
    draft_runner.poison = POISON
    rig = Rig(drafts=True, draft_runner=draft_runner)
    rig.run([POISON], job(20))
    assert len(draft_runner.batches) == 1
    job_id = ask(rig, [4, 5, 6], 4)
    rig.drain()
    assert rig.end(job_id).drafts["draft_model"][1] > 0


@pytest.mark.parametrize(("value", "expected"), [(1, False), (0, True), (np.nan, True)])
@pytest.mark.parametrize("every", [1, 7, 9973])
def test_zero_logits_are_poison_only_if_they_fill_a_row(every, value, expected):
    rows = np.zeros((2, 10_000), np.float32)
    rows[0] = 1
    rows[1, 1::every] = value
    rows[1] += value * 0
    assert is_poisoned(rows) == expected
