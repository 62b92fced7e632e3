import os
import shutil
import stat
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

from app.core.loading import Adapter, LoadOptions, LoadSpec, ModelFiles, SpillStore
from app.engine.kv.store import SavedPrefix
from app.pool.hardware.host import HostMemory
from app.worker import spill_file
from app.worker.fingerprint import state_key
from app.worker.spill import DiskStore
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.harness import assert_is_the_models_own, generate, worker
from tests.worker.test_generation import prose

TOKENS = list(range(200))
STATE = b"state" * 1000
CHECKPOINTS = {50: memoryview(b"fifty"), 150: memoryview(b"more")}


def open_store(folder, key="model", max_bytes=2**20, rewinds=True):
    return DiskStore(SpillStore(str(folder), max_bytes), key, rewinds=rewinds)


def put(store, tokens=TOKENS, state=STATE, checkpoints=None, last_use=None):
    prefix = SavedPrefix(tokens, memoryview(state), checkpoints or {})
    store.put("space", len(state), last_use or time.time_ns(), lambda: prefix)


def store_one(folder, checkpoints=None, **options):
    store = open_store(folder, **options)
    put(store, checkpoints=checkpoints)
    store.close()


def store_all(store, prefixes):
    store.may_drop = False
    for fields in prefixes:
        put(store, **fields)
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
    assert open_store(tmp_path).take("space", TOKENS) == (TOKENS, STATE, {})
    assert open_store(tmp_path).take("other", TOKENS) is None
    assert open_store(tmp_path, key="other").take("space", TOKENS) is None


@pytest.mark.parametrize("offset", [0, 7, 9, 13, 1000, 1616, 1623, 1624, 1632, 1657, 3000])
@pytest.mark.parametrize("checkpoints", [None, CHECKPOINTS])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_entry_is_a_miss_and_is_removed(tmp_path, damage, offset, checkpoints):
    store_one(tmp_path, checkpoints)
    (entry,) = tmp_path.iterdir()
    data = bytearray(entry.read_bytes())
    data[offset] ^= 1
    entry.write_bytes(data if damage == "flip" else data[:offset])
    assert open_store(tmp_path).take("space", TOKENS) is None
    assert not entry.exists()


def test_an_entry_whose_file_has_gone_gives_way_to_the_next_best(tmp_path):
    store_all(open_store(tmp_path), [{"tokens": TOKENS[:150] + [0] * 50}])
    [other] = tmp_path.glob("*.kv")
    store_one(tmp_path)
    store = open_store(tmp_path)
    [best] = set(tmp_path.glob("*.kv")) - {other}
    best.unlink()
    assert store.take("space", TOKENS).tokens[:150] == TOKENS[:150]


def test_the_cap_removes_the_oldest_entries_of_any_model(tmp_path):
    for index in range(5):
        store_one(tmp_path, key=f"model{index}", max_bytes=20_000)
        os.utime(next(tmp_path.glob(f"model{index}*")), (index, index))
    assert sorted(path.name[:6] for path in tmp_path.iterdir()) == ["model2", "model3", "model4"]


def test_small_entries_are_bounded_in_number(tmp_path):
    store_all(open_store(tmp_path), ({"tokens": [n, *TOKENS], "state": b"s"} for n in range(300)))
    assert len(list(tmp_path.iterdir())) == 256


def test_an_entry_that_cannot_rewind_serves_up_to_its_checkpoints(tmp_path):
    store_one(tmp_path, CHECKPOINTS)
    store = open_store(tmp_path, rewinds=False)
    assert [store.coverage("space", TOKENS[:n]) for n in (49, 149, 199, 200)] == [0, 50, 150, 200]
    assert store.take("space", TOKENS[:60]) == (TOKENS, STATE, CHECKPOINTS)


def test_a_conversation_replaces_its_earlier_turns_and_not_other_conversations(tmp_path):
    other, turns = [7] * 200, [{"tokens": TOKENS * count} for count in (1, 2, 3)]
    store_all(open_store(tmp_path, max_bytes=20_000), [{"tokens": other}, *turns])
    store = open_store(tmp_path)
    assert (store.coverage("space", other), store.coverage("space", TOKENS * 3)) == (200, 600)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_store_too_small_for_an_unload_keeps_the_newest_conversations(tmp_path):
    store = open_store(tmp_path, max_bytes=4500)
    rig = Rig(FakeRunner(cells=2000), store=store)
    for letter in range(5):
        rig.run([letter] * 200, job(1))
    store.may_drop = False
    rig.engine.spill()
    store.close()
    rig = Rig(FakeRunner(cells=2000), store=open_store(tmp_path))
    cached = [rig.end(rig.run([letter] * 200, job(1))).usage.cached_tokens for letter in range(5)]
    assert cached == [0, 0, 0, 199, 199]


@pytest.mark.parametrize("checkpoint_bytes", [0, 1000], ids=["in a slot", "on the host"])
@pytest.mark.parametrize("memory", ["sliding_window", "recurrent"])
def test_the_checkpoint_of_a_conversation_that_fills_the_cache_is_saved(
    tmp_path, memory, checkpoint_bytes
):
    def cached(tokens):
        store = open_store(tmp_path, rewinds=False)
        rig = Rig(FakeRunner(memory, cells=400), store=store, checkpoint_bytes=checkpoint_bytes)
        usage = rig.end(rig.run(tokens, job(20))).usage
        rig.engine.spill()
        store.close()
        return usage.cached_tokens

    assert [cached([5] * 300), cached([5] * 297 + [6] * 20)] == [0, 292]


def test_the_store_leaves_a_tenth_of_its_disk_free(tmp_path, monkeypatch):
    def disk_usage(folder):
        used = sum(path.stat().st_size for path in folder.iterdir())
        return SimpleNamespace(total=100_000, free=25_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    store_all(open_store(tmp_path), ({"tokens": [n, *TOKENS]} for n in range(5)))
    store = open_store(tmp_path)
    assert [bool(store.coverage("space", [n])) for n in range(5)] == [False] * 3 + [True] * 2


def test_a_state_that_host_memory_cannot_hold_is_never_copied(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("app.worker.spill.host_memory", lambda: HostMemory(10_000, 6000))
    open_store(tmp_path).put("space", 5000, time.time_ns(), lambda: pytest.fail("it was copied"))
    assert "host memory is short" in caplog.text


@pytest.mark.parametrize("stalled", ["encode", "read"])
def test_streams_go_on_while_the_disk_is_busy(tmp_path, monkeypatch, stalled):
    store = open_store(tmp_path)
    rig = Rig(FakeRunner(cells=600), store=store, max_idle=0)
    released, real = threading.Event(), getattr(spill_file, stalled)
    monkeypatch.setattr(spill_file, stalled, lambda *given: released.wait(60) and real(*given))
    rig.run([5] * 200, job(1))
    if stalled == "read":
        store._writer.submit(int).result()
    stream = rig.submit([1], job(100))
    rig.step()
    returning = rig.submit([5] * 210, job(1))
    rig.step(25)
    assert len(rig.text(stream)) > 20
    assert stalled == "encode" or not rig.end(returning)
    released.set()
    rig.drain()
    assert rig.end(returning).usage.cached_tokens == 200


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


def test_a_prefix_that_was_read_for_a_cancelled_request_is_let_go(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    rig = Rig(FakeRunner(cells=600), store=store, max_idle=0)
    rig.run([5] * 200, job(1))
    store._writer.submit(int).result()
    released, states = threading.Event(), []

    def read(path):
        released.wait(60)
        state = memoryview(STATE)
        states.append(weakref.ref(state))
        return SavedPrefix([5] * 200, state, {})

    monkeypatch.setattr(spill_file, "read", read)
    rig.submit([1], job(100))
    rig.step()
    returning = rig.submit([5] * 210, job(1))
    rig.step(2)
    rig.cancel(returning)
    released.set()
    store.close()
    assert [state() for state in states] == [None]


def test_every_conversation_that_one_prompt_pushes_out_is_saved(tmp_path, monkeypatch):
    released, encode = threading.Event(), spill_file.encode
    monkeypatch.setattr(spill_file, "encode", lambda *given: released.wait(60) and encode(*given))
    store = open_store(tmp_path)
    rig = Rig(FakeRunner(cells=10_000, slots=64), store=store)
    for letter in range(48):
        rig.run([letter] * 200, job(1))
    rig.run([48] * 9900, job(1))
    released.set()
    store.close()
    assert len(list(tmp_path.iterdir())) == 48


@pytest.mark.parametrize("checkpoints", [{}, CHECKPOINTS])
def test_what_is_restored_is_what_was_checked(tmp_path, checkpoints):
    store_one(tmp_path, checkpoints)
    prefix = open_store(tmp_path).take("space", TOKENS)
    (entry,) = tmp_path.iterdir()
    with entry.open("r+b") as file:
        file.write(bytes(entry.stat().st_size))
    assert prefix == (TOKENS, STATE, checkpoints)


def test_an_entry_that_host_memory_cannot_hold_is_kept_for_later(tmp_path, monkeypatch):
    store_one(tmp_path)
    store = open_store(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("app.worker.spill.host_memory", lambda: HostMemory(10_000, 6000))
        assert store.take("space", TOKENS) is None
    assert store.take("space", TOKENS) == (TOKENS, STATE, {})
