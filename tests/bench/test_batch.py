import asyncio
import json
from contextlib import closing
from itertools import groupby

import msgspec

from app.bench import batch
from app.bench.client import Client, Reply
from app.bench.http import BenchError, Http
from app.bench.texts import Texts
from tests.e2e.server import serve_scripted
from tests.fakes.pool import jobs_of, write_script


class Looped:
    """A server with no Batch API. It answers the first job, refuses the second and then hangs."""

    def __init__(self):
        self.http = self
        self.sent = []

    async def json(self, path):
        raise BenchError("HTTP 404")

    async def chat(self, messages, max_tokens, **fields):
        self.sent.append(messages)
        if (job := (len(self.sent) - 1) // 200) != 1:
            await (asyncio.Event().wait() if job else asyncio.sleep(0.005))
        return Reply(generated_tokens=max_tokens, error="Busy" if job else None)


async def test_a_loop_that_fails_or_is_slower_does_not_count():
    server = Looped()
    result = await batch.batch(server, Texts("seed"), 1)

    assert result.figures["width"] == 4
    assert [reply.error for reply in result.replies] == 200 * [None]
    rules = [messages[0]["content"] for messages in server.sent]
    assert len(set(rules[:200])) == 4 < 100 < len(list(groupby(rules[:200])))
    assert len(rules) == 200 + 200 + 8 + 1
    assert not set(rules[:200]) & set(rules[200:])


async def test_a_server_that_answers_unknown_paths_with_its_page_gets_a_loop():
    class Paged(Looped):
        async def json(self, path):
            return msgspec.json.decode(b"<!doctype html>")

    assert (await batch.batch(Paged(), Texts("seed"), 1)).figures["width"] == 4


async def test_corral_gets_the_same_job_as_a_file(tmp_path):
    script, looped = write_script(tmp_path / "chat"), Looped()
    await batch.batch(looped, Texts("seed"), 1)
    with serve_scripted({"chat": script}) as server, closing(Http(server.url)) as http:
        result = await batch.batch(Client(http, "chat", ""), Texts("seed"), 1)
        assert server.metric("corral_batches_ended_total", status="completed") == 1

    assert [reply.generated_tokens for reply in result.replies] == 200 * [3]
    prompts = json.dumps([[part.text for part in job.prompt.segments] for job in jobs_of(script)])
    assert all(message["content"] in prompts for chat in looped.sent[:200] for message in chat)
