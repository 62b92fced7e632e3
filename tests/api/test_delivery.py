"""Heartbeats, and what happens when either side goes away."""

import asyncio
import gc
import json
import weakref
from itertools import islice

import pytest

from app.api.delivery import ReplyStream
from app.api.openai.chat import ChatCompletionBody, ChatWriter
from app.core.caller import Caller
from app.core.events import Usage
from app.core.jobs import Cancel, Submit
from app.core.replies import ReplyEnd, Started, TextDelta
from tests.api.wire import CHAT, COMPLETIONS, deltas, pending, user
from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, commands_of, write_script


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    scripts = {
        name: write_script(folder / name, load="gate", gate=str(folder / f"{name}.open"))
        for name in ("loading", "refusing", "abandoned")
    }
    replies = [Reply(when="Forever", endless=True), Reply(pieces=[], then="wait")]
    scripts["silent"] = write_script(folder / "silent", replies=replies, step_seconds=0.01)
    with serve_scripted(scripts, server={"heartbeat": 0.1}) as server:
        server.folder = folder
        yield server


def read_events(response):
    lines = (line for line in response.iter_lines() if line and line != "data: [DONE]")
    return (json.loads(line.removeprefix("data: ")) for line in lines)


def test_a_long_load_sends_heartbeats_and_still_one_role(slow):
    body = {"model": "loading", "messages": user("Hi"), "stream": True}
    with slow.http.stream("POST", CHAT, json=body) as response:
        events = read_events(response)
        waiting = list(islice(events, 3))
        (slow.folder / "loading.open").touch()
        rest = deltas(events)
    assert deltas(waiting) == [{"role": "assistant", "content": ""}, {}, {}]
    assert [delta for delta in rest if delta] == [{"content": c} for c in ("Hello", " there", ".")]


def test_a_refusal_after_the_first_heartbeat_is_an_event(slow):
    body = {"model": "refusing", "prompt": "x" * 5000, "stream": True}
    with slow.http.stream("POST", COMPLETIONS, json=body) as response:
        events = read_events(response)
        assert next(events)["choices"][0]["text"] == ""
        (slow.folder / "refusing.open").touch()
        *_, last = events
    assert last["error"]["code"] == "context_length_exceeded"


def test_a_long_queue_sends_heartbeats_that_the_sdk_accepts(slow):
    chat = slow.openai.chat.completions
    with chat.create(model="silent", messages=user("Hi"), stream=True) as stream:
        slow.wait_until(lambda: slow.model("silent")["running"])
        assert [chunk.choices[0].delta.content for chunk in islice(stream, 3)] == ["", None, None]
    slow.wait_until(lambda: not slow.model("silent")["running"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["Before the first token", "Forever"])
def test_hanging_up_cancels_the_job(slow, stream, text):
    script = slow.folder / "silent"
    seen = len(commands_of(script))

    def sent(kind):
        return [command.id for command in commands_of(script)[seen:] if isinstance(command, kind)]

    with pending(slow, CHAT, model="silent", messages=user(text), stream=stream):
        submitted = slow.wait_until(lambda: sent(Submit))
    slow.wait_until(lambda: sent(Cancel) == submitted)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_during_a_load_leaves_the_queue(slow, stream):
    with pending(slow, CHAT, model="abandoned", messages=user("Hi"), stream=stream):
        slow.wait_until(lambda: slow.model("abandoned")["waiting"] == 1)
    slow.wait_until(lambda: slow.model("abandoned")["waiting"] == 0)
    assert "Traceback" not in slow.log


class Exchange:
    """Runs a stream against a client that stays connected."""

    def __init__(self, events, heartbeat=60):
        self.sent = asyncio.Queue()
        writer = ChatWriter(ChatCompletionBody(messages=user("Hi"), stream=True), "default")
        self.writer = weakref.ref(writer)
        scope = {"type": "http", "method": "POST", "state": {"caller": Caller()}}
        stream = ReplyStream(events, writer, heartbeat)
        self.task = asyncio.create_task(stream(scope, asyncio.Event().wait, self.sent.put))

    async def until(self, text):
        while text not in (message := await self.sent.get()).get("body", b""):
            pass
        return message


async def test_a_stream_cut_at_shutdown_says_so_and_frees_its_work():
    freed = asyncio.Event()

    async def events():
        try:
            yield Started("chat", 1)
            yield TextDelta(0, "so far")
            await asyncio.Event().wait()
        finally:
            freed.set()

    exchange = Exchange(events())
    await exchange.until(b"so far")
    exchange.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await exchange.task
    last = exchange.sent.get_nowait()
    assert b'"code":"unavailable"' in last["body"]
    assert not last.get("more_body")
    assert freed.is_set()


@pytest.mark.parametrize("turns", range(1, 9))
async def test_no_heartbeat_follows_the_last_event(turns):
    async def events():
        # The timer fires at every turn of the loop, so one of these ends just after it has.
        for _ in range(20 + turns):
            await asyncio.sleep(0)
        yield Started("chat", 1)
        yield ReplyEnd(Usage(), [])
        # It can also fire while the request's lease is being released.
        for _ in range(20):
            await asyncio.sleep(0)

    exchange = Exchange(events(), heartbeat=1e-9)
    await exchange.task
    sent = [exchange.sent.get_nowait().get("body", b"") for _ in range(exchange.sent.qsize())]
    assert b"".join(sent).endswith(b"data: [DONE]\n\n")


async def test_a_bug_ends_the_stream_with_an_error_that_reveals_nothing(caplog):
    async def events():
        yield Started("chat", 1)
        raise KeyError("private")

    exchange = Exchange(events())
    assert b"private" not in (await exchange.until(b'"code":"internal"'))["body"]
    await exchange.task
    assert "private" in caplog.text


async def test_a_finished_stream_frees_its_request_without_the_collector():
    async def events():
        yield Started("chat", 1)

    gc.disable()
    try:
        exchange = Exchange(events())
        await exchange.task
        assert exchange.writer() is None
    finally:
        gc.enable()
