import asyncio

import psutil
import pytest

from app.core.errors import ModelLoadError, UnavailableError
from app.core.jobs import Load, Shutdown
from app.pool.workers.client import WorkerClient
from tests.pool.harness import HELLO, generate, running, until


def on_gpu(size, **settings):
    return {"script": {"memory": {"GPU0": size}}, **settings}


async def test_callers_share_one_load(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        assert await asyncio.gather(*(h.ask("a") for _ in range(20))) == [HELLO] * 20
        assert len(h.commands("a", Load)) == 1


async def test_the_least_recently_used_model_spills_and_leaves(tmp_path):
    models = {name: on_gpu(4) for name in "abc"}
    async with running(tmp_path, models, memory_budget={"GPU0": 10}) as h:
        for name in "aba":
            await h.ask(name)
        pid = h.status("b").pid
        await h.ask("c")
        assert h.loaded() == {"a", "c"}
        assert h.commands("b", Shutdown)
        assert not psutil.pid_exists(pid)
        assert h.metric("model_evictions_total", model="b", reason="room") == 1
        assert h.metric("worker_crashes_total", model="b") == 0


async def test_a_model_that_can_never_load_evicts_nothing(tmp_path):
    models = {"a": on_gpu(4), "huge": on_gpu(11), "broken": {}}
    async with running(tmp_path, models, memory_budget={"GPU0": 10}, max_models=1) as h:
        (tmp_path / "broken.json").write_text("{")
        await h.ask("a")
        for name, cause in (("huge", "does not fit"), ("broken", "not a script")):
            with pytest.raises(ModelLoadError, match=cause):
                await h.ask(name)
        assert h.loaded() == {"a"}


async def test_a_pinned_model_stays(tmp_path):
    models = {"a": {"pinned": True}, "b": {}}
    async with running(tmp_path, models, max_models=1, idle_timeout=0) as h:
        await h.ask("a")
        with pytest.raises(ModelLoadError, match=r"Pinned models take all 1 .*max_models"):
            await h.ask("b")
        assert h.loaded() == {"a"}


async def test_a_model_is_held_from_admission(tmp_path):
    async with running(tmp_path, {"a": {"script": {"load": "gate"}}, "b": {}}, max_models=1) as h:
        first = await h.enqueue("a")
        await until(lambda: h.status("a").progress == 0.5)
        second = await h.enqueue("b")
        h.open_gate("a")
        assert [await first, await second] == [HELLO, HELLO]
        assert len(h.commands("a", Load)) == 1


async def test_a_busy_model_finishes_but_cannot_starve_a_waiting_one(tmp_path):
    async with running(tmp_path, {"a": {}, "b": {}}, max_models=1, swap_linger=0.1) as h:
        stream = await h.occupy("a")
        other = await h.enqueue("b")
        await until(lambda: h.entry("a").state == "draining")
        latecomer = await h.enqueue("a")
        h.open_gate("a")
        assert await latecomer == HELLO
        assert [stream.result(), other.result()] == [HELLO, HELLO]
        assert len(h.commands("a", Load)) == 2


async def test_draining_ends_when_the_waiting_client_leaves(tmp_path):
    async with running(tmp_path, {"a": {}, "b": {}}, max_models=1, swap_linger=0) as h:
        stream = await h.occupy("a")
        other = await h.enqueue("b")
        await until(lambda: h.entry("a").state == "draining")
        latecomer = await h.enqueue("a")
        other.cancel()
        assert await latecomer == HELLO
        assert not stream.done()
        assert h.status("b").state == "unloaded"
        assert h.metric("requests_total", model="b", outcome="cancelled") == 1
        stream.cancel()


async def test_a_model_that_fits_does_not_queue_behind_one_that_waits(tmp_path):
    models = {"a": on_gpu(8), "b": on_gpu(8), "small": {}}
    async with running(tmp_path, models, memory_budget={"GPU0": 10}, swap_linger=0) as h:
        stream = await h.occupy("a")
        other = await h.enqueue("b")
        await until(lambda: h.entry("a").state == "draining")
        assert await h.ask("small") == HELLO
        h.open_gate("a")
        await asyncio.gather(stream, other)
        assert h.loaded() == {"b", "small"}


async def test_an_unread_reply_does_not_keep_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr("app.pool.lease._UNREAD_SECONDS", 0)
    async with running(tmp_path, {"a": {}, "b": {}}, max_models=1) as h, h.lease("a") as lease:
        async with lease.run(generate()) as events:
            assert await h.ask("b") == HELLO
            unread = [event async for event in events]
        async with lease.run(generate()) as events:
            assert len([event async for event in events]) == len(unread) == 6


async def test_a_load_waits_for_the_driver_to_give_memory_back(tmp_path, monkeypatch):
    monkeypatch.setattr("app.pool.residents._RETURN_SECONDS", 1000)
    async with running(tmp_path, {"a": on_gpu(8), "b": on_gpu(8)}, memory_budget={"GPU0": 10}) as h:
        await h.ask("a")
        await h.pool.unload("a")
        h.placer.lagging = {"GPU0": 8}
        request = await h.enqueue("b")
        await until(lambda: h.placer.readings > 20)
        assert not h.commands("b", Load)
        h.placer.lagging = {}
        assert await request == HELLO


async def test_an_idle_model_is_unloaded_and_a_busy_one_is_not(tmp_path):
    models = {"a": {}, "b": {}, "c": {"idle_timeout": 1000}}
    async with running(tmp_path, models, idle_timeout=0.05) as h:
        stream = await h.occupy("a")
        await h.ask("c")
        await h.ask("b")
        await until(lambda: h.loaded() == {"a", "c"})
        h.open_gate("a")
        assert await stream == HELLO
        await until(lambda: h.loaded() == {"c"})
        assert h.metric("model_evictions_total", model="a", reason="idle") == 1


async def test_unload_lets_running_requests_finish(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        stream = await h.occupy("a")
        pid = h.status("a").pid
        unload = asyncio.create_task(h.pool.unload("a"))
        await until(lambda: h.entry("a").state == "draining")
        h.open_gate("a")
        await unload
        assert await stream == HELLO
        assert h.status("a").state == "unloaded"
        assert not psutil.pid_exists(pid)


async def test_unload_abandons_a_load(tmp_path):
    async with running(tmp_path, {"a": {"script": {"load": "gate"}}}) as h:
        before = psutil.Process().children()
        request = await h.enqueue("a")
        await until(lambda: h.status("a").progress == 0.5)
        await h.pool.unload("a")
        with pytest.raises(UnavailableError, match="unloaded while it loaded"):
            await request
        assert h.status("a").state == "unloaded"
        assert psutil.Process().children() == before


async def test_a_load_that_is_abandoned_twice_is_gone_before_the_next(tmp_path, monkeypatch):
    async with running(tmp_path, {"a": {"script": {"load": "gate"}}, "b": {}}, max_models=1) as h:
        request = await h.enqueue("a")
        await until(lambda: h.status("a").progress == 0.5)
        # The worker takes its time to die, as one that frees much memory does.
        dying = []
        with monkeypatch.context() as patch:
            patch.setattr(WorkerClient, "kill", lambda worker: dying.append(worker))
            first = asyncio.create_task(h.pool.unload("a"))
            await until(lambda: dying)
        second = asyncio.create_task(h.pool.unload("a"))
        other = await h.enqueue("b")
        await asyncio.sleep(0.2)
        planned_too_early = h.placer.readings > 1
        dying[0].kill()
        await asyncio.gather(first, second, request, return_exceptions=True)
        assert await other == HELLO
        assert not planned_too_early
