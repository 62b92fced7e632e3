"""Work ahead runs only while its devices are free, and nothing in the pool counts it."""

import asyncio

from app.core.jobs import Cancel, Submit
from tests.pool.harness import HELLO, generate, running, until


def add(h, name, text="wait", subject=("chat",)):
    """With "wait", the work runs until it is cancelled or the model's gate opens."""

    async def predict():
        return generate(text, ahead_of=1, background=True)

    h.pool.work_ahead(h.pool.resolve(name), subject, predict)


def sent(h, name):
    return [each for each in h.commands(name, Submit) if each.job.ahead_of]


async def begun(h, name, times=1):
    await until(lambda: len(sent(h, name)) == times)
    return sent(h, name)[-1].id


async def test_any_request_stops_it_first_and_it_goes_on_afterwards(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        await h.ask("a")
        add(h, "a")
        for times, background in (1, False), (2, True):
            ahead = await begun(h, "a", times)
            assert await h.ask("a", background=background) == HELLO
            commands = h.commands("a", Submit | Cancel)
            assert commands[commands.index(Cancel(ahead)) + 1].id == ahead + 1
        await begun(h, "a", 3)


async def test_it_stands_still_for_another_model_s_load_and_requests(tmp_path):
    async with running(tmp_path, {"a": {}, "b": {"script": {"load": "gate"}}}) as h:
        await h.ask("a")
        add(h, "a")
        ahead = await begun(h, "a")
        loading = await h.enqueue("b")
        await until(lambda: Cancel(ahead) in h.commands("a", Cancel))
        h.open_gate("b")
        await loading
        ahead = await begun(h, "a", 2)
        await h.ask("b")
        await until(lambda: Cancel(ahead) in h.commands("a", Cancel))


async def test_it_does_not_delay_a_swap_or_bring_its_model_back(tmp_path):
    async with running(tmp_path, {"a": {}, "b": {}}, max_models=1, swap_linger=0) as h:
        await h.ask("a")
        add(h, "a")
        await begun(h, "a")
        assert await h.ask("b") == HELLO
        assert h.loaded() == {"b"}
        await h.ask("a")
        add(h, "a", "last", ("other",))
        await begun(h, "a", 2)
        await until(lambda: not h.pool._ahead._waiting)
        assert len(sent(h, "a")) == 2


async def test_it_is_no_request_and_no_use_of_the_model(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        await h.ask("a")
        last_used, prompts = h.entry("a").demand.last_used, h.metric("prompt_tokens_total")
        add(h, "a")
        await until(lambda: h.entry("a").instance.worker.occupancy.running)
        status = h.status("a")
        assert (status.running, status.waiting, status.deferred, status.active_cells) == (0,) * 4
        assert h.entry("a").demand.last_used == last_used
        h.pool.keep_alive("a", 0.01)
        await until(lambda: not h.loaded())
        assert h.metric("model_evictions_total", reason="idle") == 1
        assert h.metric("prompt_tokens_total") == prompts
        assert h.metric("requests_total", outcome="cancelled") == 0


async def test_nothing_is_rendered_while_a_reply_runs_or_after_its_conversation_goes_on(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        reply, rendered = await h.occupy("a"), asyncio.Queue()
        for subject in ("one",), ("two",), ("three",):
            h.pool.work_ahead(h.pool.resolve("a"), subject, lambda s=subject: rendered.put(s))
        assert h.pool._ahead._current is None
        h.pool.note_chat(("two", "and more"))
        h.open_gate("a")
        await reply
        assert [await rendered.get(), await rendered.get()] == [("three",), ("one",)]
