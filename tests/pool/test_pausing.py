"""A reply without end makes way for other requests, and then goes on."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

from app.core.caller import Timeline
from app.core.errors import ModelLoadError, UnavailableError
from app.core.events import Accepted, Delta
from app.core.jobs import Load, Pause, Submit
from app.pool.placement.sizing import Sizing
from tests.pool.harness import HELLO, generate, running, until

SLOW = {"script": {"step_seconds": 0.002}}
MODELS = {"a": SLOW, "b": SLOW}


@pytest.fixture
async def h(tmp_path):
    async with running(tmp_path, MODELS, max_models=1, swap_linger=0) as harness:
        yield harness


class Stream:
    """Reads replies without end, and checks that no piece is lost or repeated."""

    def __init__(self, h, name, jobs, background=False):
        self.tokens = 0
        self.timeline = Timeline()
        endless = [generate("endless", background=background)] * jobs
        self.task = asyncio.create_task(self._read(h.lease(name, background), endless))

    async def _read(self, lease, jobs):
        expected = [itertools.cycle(["Hello", " there", "."]) for _ in jobs]
        unaccepted = set(range(len(jobs)))
        async with lease, lease.run(*jobs, timeline=self.timeline) as events:
            async for index, event in events:
                if isinstance(event, Accepted):
                    unaccepted.remove(index)
                elif isinstance(event, Delta):
                    assert event.pieces[0].text == next(expected[index])
                    self.tokens += 1

    async def goes_on(self):
        goal = self.tokens + 10
        await until(lambda: self.tokens > goal or self.task.done())
        if self.task.done():
            self.task.result()


@asynccontextmanager
async def endless(h, name="a", jobs=1, background=False):
    stream = Stream(h, name, jobs, background)
    try:
        await stream.goes_on()
        yield stream
    finally:
        stream.task.cancel()
        await asyncio.gather(stream.task, return_exceptions=True)


async def test_another_model_is_served_and_the_reply_counts_once(h):
    async with endless(h, jobs=3) as stream:
        for _ in range(2):
            assert await h.ask("b") == HELLO
            await stream.goes_on()
    await until(lambda: not h.status("a").running)
    assert len(h.commands("a", Load)) == 3
    assert h.metric("requests_total", model="a", outcome="cancelled") == 1
    assert h.metric("prompt_tokens_total", model="a") == 3 * len("endless")
    assert stream.timeline.seconds()["load"] > 0


async def test_two_replies_without_end_take_turns(h):
    async with endless(h, "a") as first, endless(h, "b") as second:
        await first.goes_on()
        await second.goes_on()


async def test_a_client_that_leaves_while_it_is_paused_is_counted_and_forgotten(h):
    async with endless(h):
        other = await h.occupy("b")
        assert h.status("a").waiting == 1
    await until(lambda: h.status("a").state == "unloaded")
    assert h.metric("requests_total", model="a", outcome="cancelled") == 1
    assert h.metric("prompt_tokens_total", model="a") == len("endless")
    h.open_gate("b")
    assert await other == HELLO
    assert len(h.commands("a", Load)) == 1


async def test_it_resumes_on_the_same_worker_if_nobody_waits_any_more(h):
    # This one cannot be paused, and so keeps the worker.
    staying = await h.occupy("a")
    async with endless(h) as stream:
        other = await h.enqueue("b")
        await until(lambda: h.entry("a").demand.waiters)
        other.cancel()
        await until(lambda: any(each.job.progress for each in h.commands("a", Submit)))
        await stream.goes_on()
    h.open_gate("a")
    assert await staying == HELLO
    assert len(h.commands("a", Load)) == 1


async def test_a_reply_that_starts_after_the_others_were_paused_is_paused_too(h):
    async with h.lease("a") as lease:
        async with endless(h):
            other = await h.enqueue("b")
            await until(lambda: h.commands("a", Pause))
        async with lease.run(generate("endless")):
            assert await other == HELLO


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [({}, UnavailableError, "'a' was replaced"), ({"load": "fail"}, ModelLoadError, "says no")],
)
async def test_it_ends_with_the_cause_if_its_file_is_replaced(h, script, error, message):
    async with endless(h) as stream:
        other = await h.occupy("b")
        h.rewrite("a", **script)
        h.open_gate("b")
        with pytest.raises(error, match=message):
            await stream.task
    assert await other == HELLO
    assert h.metric("requests_total", model="a", outcome="error") == 1
    await h.pool.unload("a")


async def test_it_does_not_keep_a_new_file_from_being_served_for_ever(h, monkeypatch):
    monkeypatch.setattr("app.pool.demand._LAST_CHANCE_SECONDS", 0)
    async with endless(h) as stream:
        h.rewrite("a")
        await until(lambda: h.entry("a").state == "draining")
        await stream.goes_on()
        assert await h.ask("a") == HELLO
        with pytest.raises(UnavailableError, match="was replaced"):
            await stream.task


@pytest.mark.parametrize("change", ["replace", "delete"])
async def test_a_reply_that_could_not_resume_gets_longer_to_finish(h, monkeypatch, change):
    monkeypatch.setattr("app.pool.demand._LONGEST_GRACE_SECONDS", 0)
    monkeypatch.setattr("app.pool.demand._LAST_CHANCE_SECONDS", 1e6)
    async with endless(h) as stream:
        h.rewrite("a") if change == "replace" else (h.folder / "a.json").unlink()
        h.entry("a").watch.check()
        other = await h.enqueue("b")
        await until(lambda: h.entry("a").demand.rival)
        await stream.goes_on()
        assert not h.commands("a", Pause)
    assert await other == HELLO


async def test_it_outlives_new_settings(h, monkeypatch):
    monkeypatch.setattr("app.pool.demand._LAST_CHANCE_SECONDS", 1e6)
    async with endless(h) as stream:
        settings = h.entry("a").settings.model_copy(update={"threads": 2})
        h.entry("a").reconfigure(settings, queue_depth=100, idle_timeout=None)
        assert await h.ask("a") == HELLO
        await stream.goes_on()
    assert h.commands("a", Load)[-1].spec.options.threads == 2


async def test_it_outlives_the_removal_of_its_model(h):
    async with endless(h) as stream:
        only_b = {"b": h.entry("b").settings}
        h.pool.configure(h.pool._settings, only_b, queue_depth=100, reader_buffer=2**20)
        assert await h.ask("b") == HELLO
        await stream.goes_on()
    await h.pool.wait_for_removal("a")


async def test_an_unload_waits_for_it_and_makes_nobody_else_wait(h):
    async with endless(h) as stream:
        other = await h.occupy("b")
        unload = asyncio.create_task(h.pool.unload("a"))
        await asyncio.sleep(0)
        h.open_gate("b")
        await other
        await stream.goes_on()
        assert await h.ask("a") == HELLO
        await unload
        await stream.goes_on()


async def test_its_model_comes_back_with_the_same_context(h):
    plan = h.placer.plan

    async def with_less_room(files, model, **options):
        return await plan(files, model, **options | {"shrink": model.context is None})

    async with endless(h) as stream:
        h.placer.plan = with_less_room
        await h.ask("b")
        await stream.goes_on()
        assert (h.status("a").context, h.status("b").context) == (4096, 2048)


async def test_its_context_does_not_fail_a_load_whose_new_cache_is_smaller(h):
    plan = h.placer.plan

    async def with_real_sizes(files, model, **options):
        sizing = Sizing(await h.placer.traits(files), model, cores=1)
        context = sizing.sizes_to_try(gpu=False)[0].context
        return await plan(files, model.model_copy(update={"context": context}), **options)

    h.placer.plan = with_real_sizes
    async with endless(h):
        settings = h.entry("a").settings.model_copy(update={"cache_tokens": 2048})
        h.entry("a").reconfigure(settings, queue_depth=100, idle_timeout=None)
        assert await h.ask("a") == HELLO
    assert h.status("a").context == 2048
