"""The judge of every test's replies sees them, and can fail."""

import io
import json
import os
from pathlib import Path

import httpx2
import pytest
from fastapi import FastAPI

from tests.api.conformance import Judge
from tests.api.wire import user
from tests.e2e import recorder

RESPONSES = "/responses", {"input": "Think"}
MESSAGES = "/messages", {"messages": user("Hi")}


async def test_an_app_in_this_process_is_judged(judge):
    app = FastAPI()
    app.post("/v1/messages")(lambda: {"type": "message"})
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        await client.post("http://127.0.0.1/v1/messages")
    assert "/v1/messages: Message $: 'usage' is a required property" in judge.new_faults()


@pytest.mark.parametrize(
    ("route", "stream", "right", "wrong", "fault"),
    [
        (RESPONSES, False, '"temperature":1.0', '"temperature":null', "ResponseResource"),
        (RESPONSES, False, '"cache_write_tokens"', '"other"', "OpenAI's Response"),
        (RESPONSES, True, '"safety_identifier"', '"other"', "ResponseCreatedStreamingEvent"),
        (RESPONSES, True, '"delta":"Let me"', '"delta":7', "ResponseReasoningDelta"),
        (RESPONSES, True, "event: response.created", "event: other", "is sent as"),
        (RESPONSES, True, "data: [DONE]\n\n", "", "the stream ends"),
        (MESSAGES, False, '"diagnostics"', '"other"', "BetaMessage"),
        (MESSAGES, True, '"citations"', '"other"', "ContentBlockStartEvent"),
    ],
)
def test_a_servers_reply_is_recorded_and_a_fault_in_it_is_found(
    scripted, route, stream, right, wrong, fault
):
    path, body = route
    with Path(os.environ[recorder.VARIABLE]).open() as file:
        file.seek(0, os.SEEK_END)
        scripted.http.post(path, json={**body, "stream": stream})
        records = [json.loads(line) for line in file]
    spoilt = (each | {"text": each["text"].replace(right, wrong)} for each in records)
    judge = Judge(io.BytesIO("".join(f"{json.dumps(each)}\n" for each in spoilt).encode()))
    assert fault in "\n".join(judge.new_faults())
