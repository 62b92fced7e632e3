"""Helpers for tests that look at the wire itself."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def user(text):
    return [{"role": "user", "content": text}]


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(server, path, status=400, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def chunks(server, path, **body):
    """Every event of a stream before `[DONE]`, checked to be one plain `data:` line."""
    response = server.http.post(path, json={**body, "stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and "\n" not in event for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def deltas(events, index=0):
    choices = (choice for event in events for choice in event["choices"])
    return [choice["delta"] for choice in choices if choice["index"] == index]


@contextmanager
def pending(server, path, **body):
    """Sends a request, reads nothing, and hangs up on leaving."""
    address = urlsplit(server.url)
    payload = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nhost: {address.netloc}\r\ncontent-length: {len(payload)}\r\n\r\n"
    )
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(head.encode() + payload)
        yield connection
