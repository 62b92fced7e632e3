"""What a plan and a server make of a stored result."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from app.config.model import ModelSettings
from app.config.settings import PoolSettings, Settings
from app.core.errors import OutOfMemoryError
from app.core.loading import LoadSpec, ModelFiles
from app.main import create_app
from app.pool.hardware.devices import Devices
from app.pool.planning.tuned import TunedPlacer, blank_tuning
from app.pool.workers.client import WorkerClient
from app.state.tunings import Finding, Tuning, Tunings
from app.worker.fingerprint import state_key
from tests.fakes.tiny_models import write_tiny_model

THREADS, BATCH, PLAIN = {"threads": 3}, {"micro_batch_size": 128}, {"flash_attention": False}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """One placer for all, since it remembers its projections."""
    folder, pool = tmp_path_factory.mktemp("stored"), PoolSettings(memory_budget={"CPU": "80MiB"})
    files = ModelFiles(str(write_tiny_model(folder / "tiny.gguf", context=32768)))
    devices, tunings = Devices(pool), Tunings(folder / "state")
    placer = TunedPlacer(devices, pool, tunings)

    def settings(**chosen):
        return ModelSettings(source=files.model, **{"devices": []} | chosen)

    async def plan(shrink=False, **chosen):
        return await placer.plan(files, settings(**chosen), held={}, shrink=shrink)

    async def store(*changes, **conditions):
        blank = blank_tuning(devices, pool, files, settings(), await plan())
        findings = tuple(Finding("a choice", each, "kept", 1.25, 3) for each in changes)
        result = replace(blank, measured="2031-05-06T07:08:09", findings=findings)
        tunings.save(result := replace(result, conditions=blank.conditions | conditions))
        return tunings.file_of(result)

    return SimpleNamespace(plan=plan, store=store, files=files, tunings=tunings, pool=pool)


@pytest.fixture(autouse=True)
def untuned(machine):
    shutil.rmtree(machine.tunings.folder, ignore_errors=True)


async def test_a_result_is_used_and_explained_until_it_is_forgotten(machine):
    default = await machine.plan()
    await machine.store(THREADS, BATCH)
    tuned = await machine.plan()
    assert tuned.options == replace(default.options, threads=3, micro_batch_size=128)
    assert "Measured on 2031-05-06: a choice. `threads = 3` won by 25%." in tuned.reasons["tuning"]
    assert "1.56 times as fast" in tuned.reasons["tuning"]
    assert "is tuned" in tuned.reasons["batch"]
    assert not (await machine.plan(shrink=True)).tuning
    assert machine.tunings.forget("another spelling", machine.files.model) == 1
    assert await machine.plan() == default


async def test_the_users_settings_win(machine):
    await machine.store(THREADS, {"batch_threads": 5}, BATCH)
    tuned = await machine.plan(threads=1)
    options = tuned.options
    assert (options.threads, options.batch_threads, options.micro_batch_size) == (1, 1, 128)
    assert "`threads = 3` won by 25%, but is not used" in tuned.reasons["tuning"]


@pytest.mark.parametrize(
    ("changes", "chosen", "why"),
    [
        (PLAIN, {}, "would cut `context` from 32768"),
        (PLAIN, {"context": 32768}, "does not fit"),
        ({"micro_batch_size": 1024}, {"cache_tokens": 512}, "cannot be more than"),
        ({"micro_batch_size": -1}, {}, "greater than 0"),
    ],
)
async def test_a_setting_that_no_longer_fits_is_left_out_alone(machine, changes, chosen, why):
    default = await machine.plan(**chosen)
    await machine.store(changes, THREADS)
    tuned = await machine.plan(**chosen)
    assert tuned.options == replace(default.options, threads=3)
    assert "is left out" in tuned.warnings[-1] and why in tuned.warnings[-1]


@pytest.mark.parametrize("condition", ["llama.cpp", "the CPU", "the GPU", "the model"])
async def test_a_stale_result_is_ignored_with_a_message(machine, condition):
    await machine.store(THREADS, **{condition: "another"})
    placement = await machine.plan()
    assert not placement.tuning and f"{condition} was another, and is now" in placement.warnings[-1]


async def test_another_file_or_cache_type_makes_it_stale(machine):
    await machine.store(THREADS)
    assert "cache's type was f16" in (await machine.plan(cache_type_k="f32")).warnings[-1]
    status = os.stat(machine.files.model)  # noqa: PTH116
    os.utime(machine.files.model, (0, 0))
    try:
        assert "the model's file was" in (await machine.plan()).warnings[-1]
    finally:
        os.utime(machine.files.model, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: b"\xff" * 9, "is damaged"),
        (lambda text: text.replace(b'"format": 1', b'"format": 2'), "a later release"),
        (lambda text: text.replace(b'"threads": 3', b'"cache_type_k": "q4_0"'), "may not change"),
    ],
)
async def test_a_damaged_result_is_ignored_with_a_message(machine, damage, message):
    default, file = await machine.plan(), await machine.store(THREADS)
    file.write_bytes(damage(file.read_bytes()))
    placement = await machine.plan()
    assert placement.options == default.options and message in placement.warnings[-1]
    assert machine.tunings.forget("", machine.files.model) == 1


def test_a_result_of_format_1_opens(tmp_path):
    tunings = Tunings(tmp_path)
    wanted = Tuning(source="owner/repo", path="/models/m.gguf", conditions={"llama.cpp": "b1"})
    finding = {"choice": "threads", "changes": THREADS, "outcome": "kept", "speedup": 1.1}
    record = {
        "format": 1, "source": "owner/repo", "path": "/models/m.gguf", "untimed": ["sampling"],
        "conditions": {"llama.cpp": "b1"}, "measured": "2027-01-01T00:00:00+00:00",
        "findings": [finding | {"rounds": 2, "reason": ""}],
    }  # fmt: skip
    tunings.prepare()
    (tunings.folder / "m.gguf.0123456789abcdef.json").write_text(json.dumps(record))
    assert tunings.find(wanted).kept == [Finding(**finding, rounds=2)]


async def test_prefixes_pass_only_between_loads_that_lay_them_out_alike(machine):
    async def key():
        options = (await machine.plan(cache_tokens=512)).options
        return state_key(LoadSpec(files=machine.files, options=options), "")

    default = await key()
    await machine.store(THREADS, BATCH, {"kv_rows": False})
    assert await key() == default
    await machine.store(PLAIN)
    assert await key() != default


async def test_a_server_uses_it_at_the_next_load_and_survives_its_failure(
    machine, monkeypatch, caplog
):
    loads, load = [], WorkerClient.load

    async def watched_load(worker, spec):
        loads.append(spec.options.micro_batch_size)
        if len(loads) == 2:
            raise OutOfMemoryError("The card is full.")
        return await load(worker, spec)

    monkeypatch.setattr(WorkerClient, "load", watched_load)
    model = {"source": machine.files.model, "devices": [], "threads": 1, "cache_tokens": 1024}
    server = {"state_dir": machine.tunings.folder.parent}
    app = create_app(Settings(server=server, models={"chat": model}))
    async with app.state.pool as pool:
        async with pool.lease(pool.resolve("chat")):
            await machine.store(BATCH)
        pool.renew("chat", "it was tuned")
        async with pool.lease(pool.resolve("chat")):
            assert pool.status("chat").state == "ready"
    assert loads == [512, 128, 512]
    assert "a load with it failed. The card is full" in caplog.text
