"""Records each Responses and Anthropic reply that an app sends, whoever its client is.

`python -m tests.e2e.recorder MODULE ARGUMENTS` runs a server's module with this turned on.
`tests/conftest.py` names the file, and has the records judged after each test.
"""

import json
import os
import runpy
import sys
import uuid
from pathlib import Path

from fastapi import FastAPI

VARIABLE = "RECORDED_REPLIES"
_ROUTES = ("/v1/responses", "/v1/messages")
_call = FastAPI.__call__


async def recording_call(app, scope, receive, send):
    reply = {}

    async def record_and_send(message):
        if message["type"] == "http.response.start":
            # By now the middleware has given the path its usual spelling.
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path.startswith(_ROUTES) and scope["method"] in ("GET", "POST"):
                kind = dict(message["headers"]).get(b"content-type", b"")
                reply.update(id=uuid.uuid4().hex, path=path, status=message["status"])
                reply["is_stream"] = kind.startswith(b"text/event-stream")
        elif reply:
            # Before it is sent, so that a test cannot end without the record of what it read.
            piece = {"text": message["body"].decode(), "is_last": not message.get("more_body")}
            _append(reply | piece)
        await send(message)

    await _call(app, scope, receive, record_and_send if scope["type"] == "http" else send)


def _append(record):
    # One write, so that several servers can share the file.
    with Path(os.environ[VARIABLE]).open("ab", buffering=0) as file:
        file.write(f"{json.dumps(record)}\n".encode())


def run(arguments):
    from tests.noon import stop_the_clock

    FastAPI.__call__ = recording_call
    stop_the_clock()
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    run(sys.argv[1:])
