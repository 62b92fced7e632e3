import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from app.bench.client import Client, Reply
from app.bench.http import Http
from app.core.errors import ConfigError


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()


STREAM = b"".join(
    [
        b": ping\n\n",
        event(choices=[{"delta": {"role": "assistant", "content": None}}]),
        event(choices=[{"delta": {"content": "Caf"}}]),
        event(choices=[{"delta": {"content": "é"}, "finish_reason": "stop"}]),
        event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 3}),
        b"data: [DONE]\n\n",
    ]
)


def sized(body, status=200):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


@asynccontextmanager
async def client_of(response, *, path="", hang_up=False):
    """Yields a client of a server that always says the same, and what each connection asked."""
    connections = []

    async def answer(reader, writer):
        connections.append(requests := [])
        while request := await reader.read(65536):
            requests.append(request)
            writer.write(response)
            if hang_up:
                break
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        http = Http(f"127.0.0.1:{server.sockets[0].getsockname()[1]}{path}", "secret")
        yield Client(http, "chat", "embed"), connections
        http.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


def test_a_stream_reads_the_same_wherever_it_is_cut():
    for cut in range(len(STREAM)):
        reply = Reply()
        reply.feed(STREAM[:cut])
        reply.feed(STREAM[cut:])
        assert (reply.text, len(reply.arrivals), reply.finished) == ("Café", 2, True)
        assert (reply.prompt_tokens, reply.generated_tokens) == (7, 3)


def test_calls_are_joined_by_index_and_one_that_was_cut_short_is_left_out():
    parts = [(0, "a", '{"x"'), (1, "b", '{"y": '), (0, None, ": 1}")]
    reply = Reply()
    for index, name, arguments in parts:
        call = {"index": index, "function": {"name": name, "arguments": arguments}}
        reply.feed(event(choices=[{"delta": {"tool_calls": [call]}}]))
    assert (reply.tool_calls(), len(reply.arrivals)) == ([("a", '{"x": 1}')], 3)


async def test_requests_share_a_connection_and_keep_the_prefix_and_key():
    async with client_of(sized(STREAM), path="/llm/v1/") as (client, connections):
        replies = [await client.chat([], 4) for _ in range(2)]
    assert [reply.error for reply in replies] == [None, None]
    ((first, _),) = connections
    assert first.startswith(b"POST /llm/v1/chat/completions ")
    assert b"Authorization: Bearer secret" in first


async def test_a_body_may_end_with_the_connection():
    async with client_of(b"HTTP/1.0 200 OK\r\n\r\n" + STREAM, hang_up=True) as (client, _):
        reply = await client.chat([], 4)
    assert (reply.text, reply.error) == ("Café", None)


@pytest.mark.parametrize(
    ("response", "error"),
    [
        (sized(b"no such model", 404), "HTTP 404: no such model"),
        (sized(event(error={"message": "cache full"})), "cache full"),
        (sized(event(choices=[{"delta": {"content": "Hi"}}])), "no finish_reason"),
        (sized(b"data: {oops\n\n"), "Bad reply"),
        (sized(STREAM)[:-20], "closed the connection"),
        (b"not http", "Bad reply"),
    ],
)
async def test_a_failure_never_passes_for_a_reply(response, error):
    async with client_of(response, hang_up=True) as (client, _):
        assert error in (await client.chat([], 4)).error


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "localhost:port"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ConfigError, match="not a URL"):
        Http(url)


def test_ollamas_lines_may_be_cut_anywhere():
    stream = (
        b'{"message": {"content": "Hi"}, "done": false}\n'
        b'{"message": {"content": ""}, "done": true, "prompt_eval_count": 5, "eval_count": 2}\n'
    )
    reply = Reply()
    for byte in stream:
        reply.feed_ollama(bytes([byte]))
    assert (reply.text, len(reply.arrivals), reply.finished) == ("Hi", 1, True)
    assert (reply.prompt_tokens, reply.generated_tokens) == (5, 2)
