"""What holds on every route that generates, whatever its dialect."""

import json

import pytest

from tests.api.conftest import LINE_BREAKS
from tests.api.wire import CHAT, COMPLETIONS, post, user


def bodies(text):
    return {
        CHAT: {"messages": user(text)},
        COMPLETIONS: {"prompt": text},
        "/completion": {"prompt": text},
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


@pytest.mark.parametrize(("sent", "limit"), [(-1, None), (7, 7), (2**40, 2**31 - 1)])
def test_every_name_for_the_token_limit(scripted, sent, limit):
    own = {"/infill": ["n_predict"], "/v1/responses": ["max_output_tokens"]}
    for path, body in bodies("Hi").items():
        names = ["max_tokens", "max_completion_tokens", *own.get(path, ())]
        spellings = [{name: sent} for name in names]
        if path.startswith("/api/"):
            spellings = [{"options": {"num_predict": sent}}]
        for spelling in spellings:
            post(scripted, path, model="chat", stream=False, **body, **spelling)
            assert scripted.last_job().stopping.max_tokens == limit, (path, spelling)


@pytest.mark.parametrize(("sent", "limit"), [(-1, None), (7, 7), (2**40, 2**31 - 1)])
def test_every_name_for_the_thinking_budget(scripted, sent, limit):
    for path, spelling in [
        (CHAT, {"thinking_budget": sent}),
        (CHAT, {"reasoning": {"max_tokens": sent}}),
        ("/v1/responses", {"thinking_budget": sent}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": sent}}),
    ]:
        post(scripted, path, **bodies("Think")[path], **spelling)
        thinking = scripted.last_job().thinking
        assert (thinking and thinking.budget) == limit, (path, spelling)
