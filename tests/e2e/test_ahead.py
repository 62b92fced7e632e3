"""After a task with reasoning, a user's next message finds the rest of its prompt cached."""

import itertools
from functools import partial

import pytest

from app.bench.small_models import write_replay_model
from app.bench.texts import Texts
from tests.e2e.server import serve

MEMORIES = ("attention", "window", "hybrid")
PREFILLED, USED = "corral_ahead_prefilled_tokens_total", "corral_ahead_used_tokens_total"
NEXT = {"role": "user", "content": "Why?"}
# More than that message's tokens, with the template's round it.
NEXT_TOKENS = 40
_seeds = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ahead")
    # These models never stop reasoning by themselves.
    table = {"defaults": {"thinking_budget": 8, "temperature": 0}, "context": 4096}
    table["work_ahead"] = True
    models = {m: {"source": write_replay_model(folder / f"{m}.gguf", m), **table} for m in MEMORIES}
    with serve({**models, "off": {**models["attention"], "work_ahead": False}}) as server:
        server.folder = folder
        yield server


def draw():
    texts = Texts(str(next(_seeds)))
    return texts.document(100), texts.document(20), texts.document(100)


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def openai_task(question, thought, result):
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


# Each of these sends a task's last request, and returns a function that sends the follow-up.
def chat(server, model, *texts, **fields):
    def send(messages):
        path = "/v1/chat/completions"
        return post(server, path, model=model, messages=messages, max_tokens=40, **fields)

    reply = send(task := openai_task(*texts))["choices"][0]["message"]
    return lambda: send([*task, reply, NEXT])


def responses(server, model, question, thought, result):
    task = [
        {"role": "user", "content": question},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": result},
    ]
    body = {"model": model, "max_output_tokens": 40}
    first = post(server, "/v1/responses", input=task, **body)["id"]
    return lambda: post(server, "/v1/responses", input=[NEXT], previous_response_id=first, **body)


def anthropic(server, model, question, thought, result):
    thinking = {"type": "thinking", "thinking": thought, "signature": "s"}
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    task = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [thinking, call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}],
        },
    ]
    body = {"model": model, "max_tokens": 40, "thinking": {"type": "enabled", "budget_tokens": 8}}
    content = post(server, "/v1/messages", messages=task, **body)["content"]
    reply = {"role": "assistant", "content": content}
    return lambda: post(server, "/v1/messages", messages=[*task, reply, NEXT], **body)


def ollama(server, model, question, thought, result):
    call = {"function": {"name": "read", "arguments": {}}}
    task = [
        {"role": "user", "content": question},
        {"role": "assistant", "thinking": thought, "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]
    body = {"model": model, "stream": False, "options": {"num_predict": 40}}
    reply = post(server, "/api/chat", messages=task, **body)["message"]
    return lambda: post(server, "/api/chat", messages=[*task, reply, NEXT], **body)


def prefilled_by(server, model, send):
    before = server.metric("corral_prefill_tokens_total", model=model)
    send()
    return server.metric("corral_prefill_tokens_total", model=model) - before


DIALECTS = {
    "chat": chat,
    "hidden reasoning": partial(chat, include_reasoning=False),
    "inline reasoning": partial(chat, reasoning_format="none"),
    "choices": partial(chat, n=2),
    "salt": partial(chat, cache_salt="own"),
    "responses": responses,
    "anthropic": anthropic,
    "ollama": ollama,
}
CASES = [(each, "attention") for each in DIALECTS]
CASES += itertools.product(["chat", "responses", "anthropic", "ollama"], MEMORIES[1:])


@pytest.mark.parametrize(("dialect", "model"), CASES)
def test_a_follow_up_prefills_little_more_than_its_message(server, dialect, model):
    texts, start = draw(), DIALECTS[dialect]
    without = prefilled_by(server, "off", start(server, "off", *texts))
    assert without > 4 * NEXT_TOKENS
    assert server.metric(PREFILLED, model="off") == 0

    # A last turn's work may be under way. This request stops it, and its own work comes first.
    prefilled, used = (server.metric(each, model=model) for each in (PREFILLED, USED))
    follow_up = start(server, model, *texts)
    enough = without - NEXT_TOKENS
    server.wait_until(lambda: server.metric(PREFILLED, model=model) - prefilled >= enough)
    assert prefilled_by(server, model, follow_up) < 2 * NEXT_TOKENS
    assert server.metric(USED, model=model) - used > enough - NEXT_TOKENS


def test_it_is_nobody_s_usage(server):
    def accounts():
        counters = "prompt_tokens", "generated_tokens", "key_prompt_tokens", "requests"
        listed = server.http.get("/admin/requests").json()["data"]
        return [server.metric(f"corral_{each}_total") for each in counters], len(listed)

    before, ahead = accounts(), server.metric(PREFILLED)
    body = {"model": "attention", "messages": openai_task(*draw()), "max_tokens": 40}
    usage = post(server, "/v1/chat/completions", **body)["usage"]
    server.wait_until(lambda: server.metric(PREFILLED) > ahead + 100)
    added = usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens"], 1
    assert accounts() == (list(map(sum, zip(before[0], added, strict=True))), before[1] + 1)
    assert "ahead" not in server.log.replace(str(server.folder), "")
