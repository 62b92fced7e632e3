"""An agent's conversation is prefilled once, and every exception says why."""

from uuid import uuid4

import pytest

from app.engine.kv.prefix_tree import common_length
from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.test_generation import prose

KINDS = ("plain", "sliding_window", "hybrid")
# Like Qwen's, it keeps reasoning only in the replies since the last user message.
TEMPLATE = (
    "{% set ns = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}"
    "{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > ns.question %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n"
    "{% if loop.first and tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The fewest slots that a model on a full card gets.
SIZES = {"context": 8192, "cache_tokens": 8192, "max_sequences": 4}
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefixes")
    options = {"context": 8192, "chat_template": TEMPLATE}
    return {
        kind: {"source": write_tiny_model(folder / f"{kind}.gguf", kind, **options), **SIZES}
        for kind in KINDS
    }


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as running:
        yield running


def post(server, route, **body):
    reply = server.http.post(route, json=body)
    assert reply.is_success, reply.text
    return reply.json()


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def timings(server, dialect="chat", model="hybrid", **body):
    limit = "max_output_tokens" if dialect == "responses" else "max_tokens"
    return post(server, ROUTES[dialect], model=model, **{limit: 4}, **body)["timings"]


def tool(name):
    return {"name": name, "description": prose(80, name), "input_schema": {"type": "object"}}


@pytest.mark.parametrize("model", KINDS)
def test_an_agent_prefills_little_more_than_what_is_new(server, model):
    messages, previous = [say("system", prose(1000, 0))], []
    new = prefilled = 0
    for turn in range(20):
        if turn % 4:
            call = {"id": f"c{turn}", "function": {"name": "read", "arguments": "{}"}}
            reply = say("assistant", "", reasoning_content=prose(60, -turn), tool_calls=[call])
            messages += [reply, say("tool", prose(100, turn), tool_call_id=call["id"])]
        else:
            messages += [say("assistant", prose(40, -turn))] * bool(turn)
            messages.append(say("user", prose(80, 100 + turn)))
        if turn == 12:
            post(server, "/admin/models/unload", model=model)
        tokens = post(server, "/tokenize", model=model, messages=messages)["tokens"]
        new += len(tokens) - common_length(previous, tokens)
        previous, measured = tokens, timings(server, model=model, messages=messages)
        prefilled += measured["prompt_n"]
        miss = measured["cache_miss"]
        if turn % 4 or not turn:
            assert (miss and miss["cause"]) == (None if turn else "new")
        else:
            # The template dropped the reasoning of the last loop, whose first reply this is.
            assert (miss["cause"], miss["message"]) == ("changed", len(messages) - 8)
        side = timings(server, model=model, messages=[say("user", prose(150, 200 + turn))])
        assert side["cache_miss"]["cause"] == "new"
    assert prefilled <= 1.1 * new


@pytest.mark.parametrize("model", KINDS)
def test_a_reply_from_a_checkpoint_is_the_models_own(server, model):
    def ask(last, salt):
        messages = [*map(say, ["system", "user", "assistant"], texts), say("user", last)]
        body = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5, "cache_salt": salt}
        # An end token, if one were drawn, would have no entry.
        reply = post(server, ROUTES["chat"], model=model, messages=messages, temperature=0, **body)
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return reply["timings"]["cache_n"], [each["logprob"] for each in top]

    texts = [prose(200, seed) for seed in range(3)]
    ask(prose(900, 4), "warm")
    (cached, resumed), (_, fresh) = ask("x", "warm"), ask("x", "cold")
    assert cached > 600
    assert resumed == pytest.approx(fresh, abs=0.05)


def conversation(dialect, edited):
    """Each dialect's list has the same five texts, and more that is not in it or that is joined."""
    system, *texts = (prose(100, n) + "\u00e9" + "xy"[n == edited] + "z" for n in range(-1, 5))
    if dialect == "responses":
        items = [
            say("user", texts[0]),
            say("assistant", texts[1]),
            {
                "type": "function_call",
                "call_id": "c",
                "name": "f",
                "arguments": f'{{"a": "{texts[2]}"}}',
            },
            {"type": "function_call_output", "call_id": "c", "output": texts[3]},
            say("user", texts[4]),
        ]
        return {"instructions": system, "input": items}
    messages = list(map(say, ["user", "user", "assistant", "system", "user"], texts))
    return {"messages": messages} | ({"system": system} if dialect == "messages" else {})


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_change_is_reported_by_its_index_in_the_clients_own_list(server, dialect):
    for index in range(0 if dialect == "chat" else -1, 5):
        salt = uuid4().hex
        timings(server, dialect, **conversation(dialect, None), cache_salt=salt)
        miss = timings(server, dialect, **conversation(dialect, index), cache_salt=salt)[
            "cache_miss"
        ]
        assert (miss["cause"], miss["message"]) == ("changed", None if index < 0 else index)


@pytest.mark.parametrize("how", ["tool_addition", "tool_reference", "additional_tools"])
def test_a_tool_that_is_added_later_keeps_the_prefix(server, how):
    first = [say("user", prose(400, how))]
    if how == "additional_tools":
        a, b = ({"type": "function", "name": name} for name in "ab")
        dialect, before = "responses", {"input": first, "tools": [a]}
        after = before | {"input": [*first, say("assistant", "Hm."), {"type": how, "tools": [b]}]}
    else:
        dialect, before = "messages", {"messages": first, "tools": [tool("a")]}
        use = say("assistant", [{"type": "tool_use", "id": "c", "name": "a", "input": {}}])
        found = [{"type": how, "tool_name": "b"}] if how == "tool_reference" else "ok"
        blocks = [{"type": "tool_result", "tool_use_id": "c", "content": found}]
        if how == "tool_addition":
            blocks.append({"type": how, "tool": {"type": "tool_reference", "name": "b"}})
        tools = [tool("a"), tool("b") | {"defer_loading": True}]
        after = {"messages": [*first, use, say("user", blocks)], "tools": tools}
    assert timings(server, dialect, **before)["cache_miss"]
    measured = timings(server, dialect, **after)
    assert measured["cache_miss"] is None
    assert measured["prompt_n"] > len("You can now call these functions too") + 100


def test_an_unload_with_no_spill_store_is_named_everywhere(models):
    messages = [say("system", prose(300, 0)), say("user", "Hi")]
    with serve({"hybrid": models["hybrid"]}, pool={"spill_size": 0}) as server:
        first = timings(server, messages=messages)
        post(server, "/admin/models/unload", model="hybrid")
        again = timings(server, messages=messages)
        assert again["cache_miss"] == {"cause": "unloaded", "position": 0, "message": None}
        for cause in ("new", "unloaded"):
            name = "corral_prompt_cache_missed_tokens_total"
            assert server.metric(name, model="hybrid", cause=cause) == first["prompt_n"]
        server.wait_for_log("cache_miss=unloaded cache_miss_position=0")


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_chat_that_shares_only_its_opening_with_another_is_new(server, dialect):
    def ask(*texts, system="A"):
        messages = [say("system", system + prose(600, 0)), *(say("user", each) for each in texts)]
        body = {"input" if dialect == "responses" else "messages": messages}
        miss = timings(server, dialect, **body, cache_salt=salt)["cache_miss"]
        return miss["cause"], miss["message"]

    salt, project, document = uuid4().hex, prose(200, 10), prose(600, 20)
    assert ask("Hello") == ask("Good morning") == ("new", None)
    assert ask(project, prose(80, 30)) == ask(project, prose(80, 40)) == ("new", None)
    assert ask("9:00 " + document) == ("new", None)
    assert ask("9:01 " + document) == ("changed", 1)
    assert ask("Hello", system="B") == ("changed", 0)


def test_a_tool_that_is_added_twice_stays_where_it_first_joined(server):
    a, b = ({"type": "function", "name": name} for name in "ab")
    found = [say("assistant", "Hm."), {"type": "additional_tools", "tools": [b]}]
    items = [say("user", prose(400, "twice")), *found, say("user", prose(100, 1))]
    timings(server, "responses", input=items, tools=[a])
    assert timings(server, "responses", input=items + found, tools=[a])["cache_miss"] is None
