import asyncio
import time
from email.utils import parsedate_to_datetime
from functools import partial
from unittest.mock import patch

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.server import ServerState

from app.cli.connection import Connection, connection_middleware
from tests.e2e.server import PATIENCE

POST = b"POST /?q HTTP/1.1\r\nHost: h\r\nContent-Length: 4\r\n"
OFFER = b"Upgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\nConnection: Upgrade, HTTP2-Settings"
SILENCE = 0.05


async def echo(scope, receive, send):
    body = b"early"
    if scope["path"] != "/early":
        body = await Request(scope, receive).body()
        await asyncio.sleep(2 * SILENCE)
    await Response(b"<%b>" % body)(scope, receive, send)


async def listen(protocol, silence):
    app = connection_middleware(echo)
    config = uvicorn.Config(app, ws="none", log_config=None, timeout_keep_alive=silence)
    connect = partial(protocol, config=config, server_state=ServerState(), app_state={})
    return await asyncio.get_running_loop().create_server(connect, "127.0.0.1", 0)


async def exchange(*parts):
    """Sends the parts, and returns all that the server says before it closes the connection."""
    async with await listen(Connection, PATIENCE) as server, asyncio.timeout(PATIENCE / 2):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0.01)
        answer = await reader.read()
        writer.close()
        return answer


async def fall_silent_after(*parts):
    """The same, but no time passes until the server has read each part, however slow that is."""
    loop, reads = asyncio.get_running_loop(), asyncio.Queue()

    class Watched(Connection):
        def data_received(self, data):
            super().data_received(data)
            reads.put_nowait(data)

    async with await listen(Watched, SILENCE) as server:
        with patch.object(loop, "time", return_value=loop.time()):
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            for part in parts:
                writer.write(part)
                while part:
                    part = part.removeprefix(await reads.get())
        answer = await asyncio.wait_for(reader.read(), PATIENCE / 2)
        writer.close()
        return answer


async def test_a_reply_is_dated():
    before = int(time.time())
    answer = await exchange(POST + b"Connection: close\r\n\r\nbody")
    [date] = [line[6:] for line in answer.decode().splitlines() if line.startswith("date: ")]
    assert before <= parsedate_to_datetime(date).timestamp() <= time.time()


@pytest.mark.parametrize("cut", [10, -4, -2, None])
async def test_an_offer_to_upgrade_is_declined_and_the_body_kept(cut):
    request = POST + OFFER + b"\r\n\r\nbody"
    parts = (request[:cut], request[cut:]) if cut else (request,)
    answer = await exchange(*parts, POST + OFFER + b", close\r\n\r\nnext")
    assert answer.count(b"200 OK") == 2
    assert b"<body>" in answer
    assert answer.endswith(b"<next>")


@pytest.mark.parametrize("offer", [b"", OFFER + b"\r\n"], ids=["plain", "upgrade"])
async def test_a_chunked_body_arrives_whole_and_so_does_the_request_behind_it(offer):
    head = b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n%b\r\n" % offer
    end = b"dy\r\n0\r\nTrailer: t\r\n\r\n" + POST + b"Connection: close\r\n\r\nnext"
    answer = await exchange(head + b"1\r\nb\r\n3\r\no", end)
    assert b"<body>" in answer
    assert answer.endswith(b"<next>")


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([b"CONNECT h:1 HTTP/1.1\r\n\r\n"], b"Invalid HTTP"),
        ([b"\x16\x03\x01"], b"Invalid HTTP"),
        ([POST + b"Cookie: ", b"a" * (2**16 + 1)], b"headers are larger"),
    ],
)
async def test_a_bad_head_is_refused(parts, reason):
    answer = await exchange(*parts)
    assert answer.startswith(b"HTTP/1.1 400")
    assert reason in answer


@pytest.mark.parametrize("sent", [b"", POST], ids=["nothing", "half a head"])
async def test_a_silent_connection_is_closed(sent):
    assert await fall_silent_after(sent) == b""


async def test_silence_in_a_body_that_was_already_answered_closes_the_connection():
    head = POST.replace(b"/?q", b"/early") + b"\r\n"
    assert (await fall_silent_after(head, b"b")).endswith(b"<early>")


async def test_waiting_for_a_reply_is_not_silence_but_idling_after_it_is():
    answer = await fall_silent_after(POST + b"\r\nbody")
    assert answer.endswith(b"<body>")
    assert b"connection: close" not in answer.lower()
