import os
import stat

import pytest

from app.core.loading import Adapter, LoadOptions, LoadSpec, ModelFiles, SpillStore
from app.worker.fingerprint import state_key
from app.worker.spill import DiskStore
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.harness import assert_is_the_models_own, generate, worker
from tests.worker.test_generation import prose

TOKENS = list(range(200))


def open_store(folder, key="model", max_bytes=2**20):
    return DiskStore(SpillStore(str(folder), max_bytes), key, rewinds=True)


def store_one(folder, tokens=TOKENS, **options):
    store = open_store(folder, **options)
    store.put("space", tokens, lambda: memoryview(b"state" * 1000))
    store.close()


@pytest.mark.parametrize("kind", ["plain", "sliding_window", "recurrent", "hybrid"])
def test_a_conversation_outlives_its_worker_and_the_size_of_its_cache(tmp_path, kind):
    path, spill = write_tiny_model(tmp_path / "model.gguf", kind), SpillStore(str(tmp_path), 2**24)
    with worker(path, spill=spill) as running:
        running.run(generate(prose(400, 0)))
        running.shut_down()
    with worker(path, {"cache_tokens": 4096}, spill=spill) as running:
        outcome = running.run(generate(prose(400, 0) + prose(20, 1), logprobs=0, echo=True))
        assert outcome.usage.cached_tokens >= 392
        assert_is_the_models_own(running, outcome)


def test_a_conversation_stored_from_a_full_cache_opens_in_a_window_sized_one(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "sliding_window")
    spill = SpillStore(str(tmp_path), 2**24)
    with worker(path, {"full_sliding_window": True, "cache_tokens": 4096}, spill=spill) as running:
        running.run(generate(prose(1400, 0)))
        running.shut_down()
    with worker(path, {"max_sequences": 4, "micro_batch_size": 64}, spill=spill) as running:
        outcome = running.run(generate(prose(1400, 0) + prose(20, 1), logprobs=0, echo=True))
        assert outcome.usage.cached_tokens >= 1392
        assert_is_the_models_own(running, outcome)


def test_a_prefix_pushed_out_of_the_cache_comes_back(tiny_model, tmp_path):
    options = {"context": 512, "cache_tokens": 512}
    with worker(tiny_model, options, spill=SpillStore(str(tmp_path), 2**24)) as running:
        cached = [running.run(generate(prose(400, seed))).usage.cached_tokens for seed in (0, 2, 0)]
    assert cached == [0, 0, 399]


def test_an_entry_is_private_to_its_owner_model_and_namespace(tmp_path):
    store_one(tmp_path)
    (entry,) = tmp_path.iterdir()
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    assert open_store(tmp_path).take("space", TOKENS) == (TOKENS, b"state" * 1000)
    assert open_store(tmp_path).take("other", TOKENS) is None
    assert open_store(tmp_path, key="other").take("space", TOKENS) is None


@pytest.mark.parametrize("offset", [0, 9, 13, 1000, 3000])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_entry_is_a_miss_and_is_removed(tmp_path, damage, offset):
    store_one(tmp_path)
    (entry,) = tmp_path.iterdir()
    data = bytearray(entry.read_bytes())
    data[offset] ^= 1
    entry.write_bytes(data if damage == "flip" else data[:offset])
    assert open_store(tmp_path).take("space", TOKENS) is None
    assert not entry.exists()


def test_the_cap_removes_the_oldest_entries_of_any_model(tmp_path):
    for index in range(5):
        store_one(tmp_path, key=f"model{index}", max_bytes=20_000)
        os.utime(next(tmp_path.glob(f"model{index}*")), (index, index))
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == ["model2", "model3", "model4"]


def test_small_entries_are_bounded_in_number(tmp_path):
    store = open_store(tmp_path)
    store.may_drop = False
    for first in range(300):
        store.put("space", [first, *TOKENS], lambda: memoryview(b"state"))
    store.close()
    assert len(list(tmp_path.iterdir())) == 256


def test_a_folder_that_cannot_be_written_costs_only_the_prefix(tmp_path, caplog):
    store_one(tmp_path / "gone")
    assert "could not be saved" in caplog.text


def test_the_key_follows_everything_that_a_state_depends_on(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"a" * 10_000)

    def key(version="1", is_extended=False, **fields):
        spec = LoadSpec(files=ModelFiles(str(path)), **fields)
        return state_key(spec, version, is_extended=is_extended)

    keys = [
        key(),
        key(version="2"),
        key(is_extended=True),
        key(options=LoadOptions(cache_type_k="q8_0")),
        key(options=LoadOptions(rope_freq_scale=0.5)),
        key(adapters=(Adapter("a", str(path)),)),
        key(adapters=(Adapter("a", str(path), scale=0.5),)),
    ]
    assert key(options=LoadOptions(threads=8)) == keys[0]
    path.write_bytes(b"b" * 10_000)
    assert len({*keys, key()}) == 8
