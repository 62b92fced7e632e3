"""Models that are added, changed and removed while they have requests."""

import asyncio

import psutil
import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.errors import ModelNotFoundError
from app.core.jobs import Load
from tests.pool.harness import HELLO, running, samples, until


def configure(h, **models):
    tables = {n: ModelSettings(source=str(h.folder / f"{n}.json"), **t) for n, t in models.items()}
    h.pool.configure(PoolSettings(), tables, queue_depth=100, reader_buffer=2**20)


async def test_a_changed_model_finishes_its_requests_on_the_old_worker(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        stream = await h.occupy("a")
        configure(h, a={"context": 64})
        request = await h.enqueue("a")
        h.open_gate("a")
        assert [await stream, await request] == [HELLO, HELLO]
        assert [load.spec.options.context for load in h.commands("a", Load)] == [4096, 64]


async def test_a_model_that_changes_as_it_loads_keeps_its_waiters(tmp_path):
    async with running(tmp_path, {"a": {"script": {"load": "gate"}}}) as h:
        request = await h.enqueue("a")
        await until(lambda: h.status("a").progress == 0.5)
        configure(h, a={"context": 64})
        h.open_gate("a")
        assert await request == HELLO
        assert h.status("a").context == 64


@pytest.mark.parametrize("load", ["ok", "gate"])
async def test_a_removed_model_finishes_its_requests_and_leaves_nothing(tmp_path, load):
    before = psutil.Process().children()
    async with running(tmp_path, {"a": {"script": {"load": load}}, "b": {}}) as h:
        request = await (h.occupy("a") if load == "ok" else h.enqueue("a"))
        configure(h, b={})
        with pytest.raises(ModelNotFoundError):
            await h.ask("a")
        h.open_gate("a")
        assert await request == HELLO
        await h.pool.wait_for_removal("a")
        assert psutil.Process().children() == before
        assert not [sample for sample in samples(h.metrics) if sample.labels.get("model") == "a"]


async def test_removal_abandons_a_preload(tmp_path):
    before = psutil.Process().children()
    async with running(tmp_path, {"a": {"script": {"load": "gate"}, "preload": True}}) as h:
        await until(lambda: h.status("a").progress == 0.5)
        configure(h)
        await asyncio.gather(h.pool.wait_for_removal("a"), h.pool.started())
        assert psutil.Process().children() == before


async def test_a_model_that_is_added_back_in_time_keeps_its_worker(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        stream = await h.occupy("a")
        configure(h)
        configure(h, a={})
        h.open_gate("a")
        assert [await stream, await h.ask("a")] == [HELLO, HELLO]
        assert len(h.commands("a", Load)) == 1
