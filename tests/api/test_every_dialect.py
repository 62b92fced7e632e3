"""What holds on every route that generates, whatever its dialect."""

import json

import pytest

from tests.api.conftest import LINE_BREAKS
from tests.api.wire import CHAT, COMPLETIONS, user


def bodies(text):
    return {
        CHAT: {"messages": user(text)},
        COMPLETIONS: {"prompt": text},
        "/infill": {"input_prefix": text, "input_suffix": ""},
        "/v1/responses": {"input": text},
        "/v1/messages": {"messages": user(text)},
        "/api/chat": {"messages": user(text)},
        "/api/generate": {"prompt": text},
    }


@pytest.mark.parametrize(("path", "body"), bodies("Line breaks").items())
def test_unicode_line_breaks_do_not_split_a_streamed_line(scripted, path, body):
    reply = scripted.http.post(path, json={"model": "chat", "stream": True, **body})
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines())
    events = [json.loads(line) for line in lines if line.startswith("{")]
    assert LINE_BREAKS in json.dumps(events, ensure_ascii=False)
