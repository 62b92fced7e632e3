"""Background work gives people the pool's places and devices, and takes only what they leave."""

import asyncio

import pytest

from app.core.errors import OverloadedError
from app.core.jobs import HoldBackground, Load, Pause
from tests.pool.harness import HELLO, running, until
from tests.pool.test_pausing import MODELS, endless


@pytest.fixture
async def h(tmp_path, monkeypatch):
    """Every turn and every grace would outlast the test, unless it is skipped."""
    monkeypatch.setattr("app.pool.placement.swapping._TURN", 10**6)
    monkeypatch.setattr("app.pool.placement.swapping._LONGEST_TURN_SECONDS", 10**6)
    monkeypatch.setattr("app.pool.files.FileStamps.can_resume", lambda _: False)
    monkeypatch.setattr("app.pool.demand._LAST_CHANCE_SECONDS", 10**6)
    async with running(tmp_path, {**MODELS, "c": {}}, max_models=1, queue_depth=3) as harness:
        yield harness


async def stands_back(h, name):
    await until(lambda: h.entry(name).standing_back)
    assert h.status(name).state == "unloaded"


async def test_it_gives_up_its_model_at_once_and_waits_for_the_person_to_leave(h):
    async with endless(h, background=True):
        assert await h.ask("b") == HELLO
        await stands_back(h, "a")
        assert await h.ask("b") == HELLO
        assert (h.status("a").waiting, h.status("a").deferred) == (0, 1)
    assert [pause.at_once for pause in h.commands("a", Pause)] == [True]
    assert len(h.commands("b", Load)) == 1


async def test_a_person_does_not_wait_for_it_to_finish_on_a_replaced_file(h):
    async with endless(h, background=True):
        h.pool.renew("a", "a newer one was pulled")
        assert await h.ask("a") == HELLO


async def test_it_goes_on_once_they_have_left(h, monkeypatch):
    monkeypatch.setattr("app.pool.placement.swapping._LONGEST_TURN_SECONDS", 0.2)
    async with endless(h, background=True) as stream:
        assert await h.ask("b") == HELLO
        await until(lambda: h.loaded() == {"a"})
        await stream.goes_on()


async def test_its_wait_delays_no_other_load_and_ends_when_a_person_joins_it(h):
    await h.ask("a")
    job = asyncio.create_task(h.ask("b", background=True))
    await stands_back(h, "b")
    assert await h.ask("c") == HELLO
    assert not job.done()
    assert [await h.ask("b"), await job] == [HELLO, HELLO]


async def test_a_model_that_drains_for_it_takes_a_person_at_once(h, monkeypatch):
    monkeypatch.setattr("app.pool.loader.swap_time", lambda *_: 0)
    async with endless(h, background=True):
        job = asyncio.create_task(h.ask("b", background=True))
        await until(lambda: h.entry("a").state == "draining")
        assert await h.ask("a") == HELLO
        job.cancel()
    assert not h.commands("b", Load)


async def test_two_jobs_take_turns(tmp_path):
    async with (
        running(tmp_path, MODELS, max_models=1, swap_linger=0) as h,
        endless(h, "a", background=True) as first,
        endless(h, "b", background=True),
    ):
        await first.goes_on()


async def test_its_model_is_evicted_before_one_that_a_person_has_just_used(tmp_path):
    async with running(tmp_path, {**MODELS, "c": {}}, max_models=2) as h:
        await h.ask("a")
        await h.ask("b", background=True)
        await h.ask("c")
        assert h.loaded() == {"a", "c"}


async def test_it_cannot_fill_the_queue_for_people(h):
    async with asyncio.TaskGroup() as group:
        for _ in range(3):
            group.create_task(h.ask("a", "wait", background=True))
        await until(lambda: len(h.entry("a").demand.holders) == 3)
        with pytest.raises(OverloadedError):
            await h.ask("a", background=True)
        assert await h.ask("a") == HELLO
        h.open_gate("a")


async def test_it_is_held_while_a_person_uses_another_model_on_its_device(tmp_path):
    async with running(tmp_path, MODELS) as h, endless(h, background=True):
        await h.ask("b", background=True)
        await h.ask("b")
        await until(lambda: len(h.commands("a", HoldBackground)) == 2)
        assert [each.is_on for each in h.commands("a", HoldBackground)] == [True, False]
