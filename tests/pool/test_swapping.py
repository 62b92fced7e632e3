import asyncio
import logging

import pytest

from app.core.fairness import current_tenant
from app.core.jobs import Load
from app.pool.workers.client import WorkerClient
from tests.pool.harness import HELLO, running, until

MODELS = {"a": {}, "b": {}}


@pytest.mark.parametrize(("linger", "loads"), [(1, range(2, 4)), (0, range(12, 17))])
async def test_two_clients_of_two_models(tmp_path, linger, loads):
    async with running(tmp_path, MODELS, max_models=1, swap_linger=linger) as h:

        async def client(name):
            for _ in range(8):
                assert await h.ask(name) == HELLO
                await asyncio.sleep(0.01)

        await asyncio.gather(*map(client, MODELS))
        count = sum(len(h.commands(name, Load)) for name in MODELS)
        assert count in loads
        assert sum(h.metric("model_swaps_total", model=name) for name in MODELS) == count - 1
        assert sum(h.metric("model_swap_seconds_total", model=name) for name in MODELS) > 0


async def test_nothing_lingers_for_a_lone_client_or_an_operator(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    # Any lingering would outlast the harness's patience.
    async with running(tmp_path, MODELS, max_models=1, swap_linger=1e6) as h:
        for name in "aba":
            assert await h.ask(name) == HELLO
        stream = await h.occupy("a")
        load = asyncio.create_task(h.pool.load("b"))
        await asyncio.sleep(0.2)
        h.open_gate("a")
        await asyncio.gather(stream, load)
    assert "Unloading a (room): b needs its place under pool.max_models" in caplog.text


async def test_a_model_that_is_never_idle_gives_way_after_its_turn(tmp_path):
    async with running(tmp_path, MODELS, max_models=1, swap_linger=0.2) as h:
        await h.ask("a")
        other = asyncio.create_task(h.ask("b"))

        async def keep_busy():
            while not other.done():
                async with h.lease("a"):
                    await asyncio.sleep(0.02)

        await asyncio.gather(keep_busy(), keep_busy())
        assert other.result() == HELLO


async def test_the_log_names_the_memory_that_was_short(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    models = {name: {"script": {"memory": {"GPU0": 8 * 2**20}}} for name in "ab"}
    async with running(tmp_path, models, memory_budget={"GPU0": "10MiB"}) as h:
        await h.ask("a")
        await h.ask("b")
    assert "Unloading a (room): b needs 6 MiB more on GPU0" in caplog.text


@pytest.mark.parametrize("max_models", [1, None])
@pytest.mark.parametrize("wanted", ["quiet", "m5"])
async def test_keys_take_turns_at_loading(tmp_path, monkeypatch, wanted, max_models):
    order, load = [], WorkerClient.load
    monkeypatch.setattr(
        WorkerClient, "load", lambda w, spec: order.append(w.model) or load(w, spec)
    )
    flood = [f"m{number}" for number in range(6)]
    models = {name: {} for name in [*flood, "quiet"]} | {"m0": {"script": {"load": "gate"}}}
    async with running(tmp_path, models, max_models=max_models, swap_linger=0) as h:
        current_tenant.set("flood")
        tasks = [await h.enqueue(name) for name in flood]
        current_tenant.set("quiet")
        quiet = await h.enqueue(wanted)
        await until(lambda: h.entry(wanted).failures.tried_files)
        h.open_gate("m0")
        assert await quiet == HELLO
        assert wanted in order[:3]
        await asyncio.gather(*tasks)
