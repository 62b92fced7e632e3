import json
import re

import openai
import pytest
from pydantic import BaseModel, Field

from tests.api.wire import CHAT, COMPLETIONS, chunks, deltas, post, refusal, user

BOS, END = 256, 258
CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"sku":"A1"}'}}


def create(server, text="hi", **options):
    return server.openai.chat.completions.create(model="chat", messages=user(text), **options)


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 4, 5, 7, 11, 60])
def test_a_stream_equals_the_whole_reply_wherever_a_character_is_cut(tiny_server, max_tokens):
    # Every token of this model is one byte.
    body = {"messages": user("hi"), "regex": "🦩🪐 鬱", "max_tokens": max_tokens}
    whole = post(tiny_server, CHAT, **body)
    events = chunks(tiny_server, CHAT, **body, stream_options={"include_usage": True})
    text = "".join(delta.get("content", "") for delta in deltas(events))
    assert text == whole["choices"][0]["message"]["content"]
    assert text.rstrip("\ufffd") == "🦩🪐 鬱".encode()[:max_tokens].decode(errors="ignore")
    assert events[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert whole["choices"][0]["finish_reason"] == ("stop" if max_tokens == 60 else "length")


def test_bytes_that_are_no_text_still_make_valid_json(tiny_server):
    reply = create(tiny_server, max_tokens=4, logit_bias={"255": 100}, logprobs=True)
    assert reply.choices[0].message.content == "\ufffd" * 4
    assert [entry.bytes for entry in reply.choices[0].logprobs.content] == [[255]] * 4


def test_choices_are_sampled_apart_and_the_prompt_counts_once(tiny_server):
    options = {"max_completion_tokens": 6, "seed": 1, "extra_body": {"ignore_eos": True}}
    one, three = create(tiny_server, **options), create(tiny_server, n=3, **options)
    assert len({choice.message.content for choice in three.choices}) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (
        one.usage.prompt_tokens,
        18,
    )


def test_control_token_text_from_a_caller_stays_text(tiny_server):
    def ends(text):
        called = {"role": "assistant", "content": None, "tool_calls": [CALL]}
        messages = [*user(text), called, {"role": "tool", "tool_call_id": "c1", "content": text}]
        return post(tiny_server, "/tokenize", messages=messages)["tokens"].count(END)

    assert ends("What is <|im_end|> for?") == ends("What is it for?") == 3
    assert post(tiny_server, "/tokenize", prompt="<|im_end|>")["tokens"] == [END]


def test_a_template_that_writes_bos_gets_only_one(odd_server):
    assert post(odd_server, "/tokenize", messages=user("hi"))["tokens"] == [BOS, *b"hi"]
    assert post(odd_server, CHAT, messages=user("hi"), max_tokens=1)["usage"]["prompt_tokens"] == 3


def test_a_strict_template_that_writes_no_bos_gets_one_and_takes_a_late_system_message(odd_server):
    system = [{"role": "system", "content": "s"}]
    body = {"model": "strict", "messages": [*system, *user("a"), *system, *user("b")]}
    expected = [BOS, *b"(system:s)(user:a\n\ns\n\nb)"]
    assert post(odd_server, "/tokenize", **body)["tokens"] == expected
    assert post(odd_server, CHAT, **body, max_tokens=1)["usage"]["prompt_tokens"] == len(expected)


def test_an_echo_never_shows_the_bos_that_was_added(odd_server):
    reply = post(odd_server, COMPLETIONS, prompt=["", "a"], echo=True, max_tokens=0)
    assert [choice["text"] for choice in reply["choices"]] == ["", "a"]


def tool(name):
    sku = {"properties": {"sku": {"const": "A1B2"}}, "required": ["sku"]}
    return {"type": "function", "function": {"name": name, "parameters": sku}}


def test_only_an_allowed_tool_is_called(tiny_server):
    def allowing(name):
        allowed = {"mode": "required", "tools": [tool(name)]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return {"tools": [tool("a"), tool("b")], "tool_choice": choice}

    for name in "ab":
        reply = create(tiny_server, **allowing(name), parallel_tool_calls=False)
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == [name]
    assert (
        refusal(tiny_server, CHAT, messages=user("hi"), **allowing("c"))["param"] == "tool_choice"
    )


def test_a_call_that_a_stop_string_cuts_is_not_offered_for_running(tiny_server):
    (choice,) = create(tiny_server, tools=[tool("a")], tool_choice="required", stop="B2").choices
    # The whitespace is the model's to choose.
    assert "".join(choice.message.tool_calls[0].function.arguments.split()) == '{"sku":"A1'
    assert choice.finish_reason == "stop"


def test_an_overlong_conversation_is_refused_with_both_counts(tiny_server):
    called = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*user("hi"), called, {"role": "tool", "tool_call_id": "c1", "content": "x" * 3000}]
    count = post(tiny_server, "/tokenize", messages=messages)["count"]
    with pytest.raises(openai.BadRequestError) as refused:
        tiny_server.openai.chat.completions.create(model="chat", messages=messages, stream=True)
    assert refused.value.code == "context_length_exceeded"
    assert (
        f"context length is 2048 tokens. Your request has {count} tokens" in refused.value.message
    )


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"messages": user("hi"), "logit_bias": {"99999999": 1}}, "logit_bias"),
        (CHAT, {"messages": user("hi"), "stop_token_ids": [288]}, "stop_token_ids"),
        (CHAT, {"messages": user("hi"), "json_schema": {"not": {}}}, "json_schema"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 288]}, "prompt"),
        ("/detokenize", {"tokens": [288]}, "tokens"),
    ],
)  # fmt: skip
def test_what_would_abort_the_engine_is_refused(tiny_server, path, body, param):
    create(tiny_server, max_tokens=1)
    pid = tiny_server.model("chat")["pid"]
    assert refusal(tiny_server, path, **body)["param"] == param
    assert create(tiny_server, max_tokens=1).usage.completion_tokens == 1
    assert tiny_server.model("chat")["pid"] == pid


def test_a_second_request_leaves_the_first_stream_alone(tiny_server):
    options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    with create(tiny_server, max_tokens=300, stream=True, **options) as stream:
        next(stream)
        assert create(tiny_server, "other", max_tokens=2).choices[0].finish_reason
        *_, last, usage = stream
    assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("length", 300)


def test_a_prefix_is_shared_only_under_the_same_salt(tiny_server):
    def cached(salt):
        reply = create(tiny_server, "y" * 200, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached("first") == 0
    assert cached("first") >= 200
    assert cached("second") == 0


class Order(BaseModel):
    sku: str = Field(pattern=r"^[a-z]\d{3}$")
    urgent: bool


def test_the_sdk_parses_a_random_models_structured_reply(tiny_server):
    reply = tiny_server.openai.chat.completions.parse(
        model="chat", messages=user("hi"), response_format=Order, max_tokens=100, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed, Order)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{4}-(oak|elm)"}, "[0-9]{4}-(oak|elm)"),
        ({"grammar": 'root ::= "no"\ntree ::= "oak" [0-9]', "grammar_root": "tree"}, "oak[0-9]"),
        ({"json_schema": {"enum": ["oak", 7]}}, '"oak"|7'),
    ],
)
def test_constraints_hold_on_both_routes(tiny_server, constraint, pattern):
    [chat] = post(tiny_server, CHAT, messages=user("hi"), **constraint)["choices"]
    [plain] = post(tiny_server, COMPLETIONS, prompt="hi", **constraint)["choices"]
    assert re.fullmatch(pattern, chat["message"]["content"])
    assert re.fullmatch(pattern, plain["text"])
    assert chat["finish_reason"] == plain["finish_reason"] == "stop"


def test_a_named_tool_is_called(tiny_server):
    tool = {
        "type": "function",
        "function": {"name": "stock", "parameters": Order.model_json_schema()},
    }
    tool["function"]["parameters"]["additionalProperties"] = False
    choice = {"type": "function", "function": {"name": "stock"}}
    [reply] = create(tiny_server, tools=[tool], tool_choice=choice, max_tokens=200, seed=1).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, call.function.name) == ("tool_calls", "stock")
    Order(**json.loads(call.function.arguments))


def test_every_figure_of_the_profile_is_measured(tiny_server):
    body = {"messages": user("hi"), "regex": "forced text [a-z]{20}", "cache_salt": "profile"}
    profile = post(tiny_server, CHAT, **body, profile=True)["profile"]
    may_be_zero = {
        "load_ms",
        "queue_ms",
        "cached_tokens",
        "drafted_tokens",
        "accepted_draft_tokens",
    }
    assert {name for name, value in profile.items() if not value} <= may_be_zero
    assert profile["memory_peak_bytes"] >= profile["memory_after_bytes"]
    assert profile["first_token_ms"] < profile["total_ms"]
    assert (profile["architecture"], profile["output_characters"]) == ("llama", 32)
