"""`python -m tests.soak.flooder PORT FLOOD SECONDS`: one key's flood, at a port on loopback.

It is a process of its own, so that its work is not in the waits that the soak measures. It stops
by itself, and prints how its requests ended as JSON.
"""

import asyncio
import json
import sys
from collections import Counter
from typing import NamedTuple

from app.cli.server import allow_many_connections

LOUD, MODEL, CONTEXT = "loud-key", "flooded", 32_768
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# SDKs wait about this long before they retry a 429.
_RETRY_SECONDS = 0.5


class Flood(NamedTuple):
    label: str
    connections: int
    path: str
    body: dict
    statuses: tuple[int, ...]


_TURN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]
FLOODS = {
    "batches": Flood(
        "100 completions of 2,048 prompts",
        100,
        COMPLETIONS,
        {"prompt": ["hi"] * 2048, "max_tokens": 1},
        (200, 429),
    ),
    "tokenize": Flood(
        "20 `/tokenize` of a million characters",
        20,
        "/tokenize",
        {"prompt": "word " * 200_000},
        (200,),
    ),
    # Too many tokens, but too few characters to be refused without tokenising them.
    "overlong": Flood(
        "30 overlong prompts", 30, COMPLETIONS, {"prompt": "word " * 2 * CONTEXT}, (400,)
    ),
    "streams": Flood(
        "1,000 streams",
        1000,
        COMPLETIONS,
        {"prompt": "hi", "max_tokens": 64, "ignore_eos": True, "stream": True},
        (200, 429),
    ),
    "messages": Flood(
        "20 chats of 10,000 messages", 20, "/tokenize", {"messages": _TURN * 5000}, (200,)
    ),
}


def request_bytes(flood):
    body = json.dumps({"model": MODEL, **flood.body}).encode()
    head = (
        f"POST {flood.path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {LOUD}\r\n"
        f"connection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def _send(port, request):
    """The reply's status, or what else happened. Each request has a new connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request)
        reply = await reader.read()
    finally:
        writer.transport.abort()
    status = reply[9:12].decode()
    if status == "200" and b"text/event-stream" in reply[:1000] and b"[DONE]" not in reply[-40:]:
        return "a stream that just stopped"
    return status or "no reply"


async def _keep_sending(port, request, outcomes):
    while True:
        try:
            outcome = await _send(port, request)
        except OSError as error:
            outcome = type(error).__name__
        outcomes[outcome] += 1
        if outcome not in ("200", "400"):
            await asyncio.sleep(_RETRY_SECONDS)


async def run(port, flood, seconds):
    """Sends each request again as it ends, and hangs up on those that are open at the end."""
    request, outcomes = request_bytes(flood), Counter()
    senders = [
        asyncio.create_task(_keep_sending(port, request, outcomes))
        for _ in range(flood.connections)
    ]
    await asyncio.sleep(seconds)
    for sender in senders:
        sender.cancel()
    await asyncio.wait(senders)
    return outcomes


if __name__ == "__main__":
    allow_many_connections()
    port, name, seconds = sys.argv[1:]
    print("flooding", flush=True)
    print(json.dumps(asyncio.run(run(int(port), FLOODS[name], float(seconds)))))
