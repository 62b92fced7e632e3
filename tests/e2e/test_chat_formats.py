"""Tools, reasoning and structured output, from the official SDK down to real grammars."""

import json
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.chat.support import OPEN_THINKER
from tests.e2e.server import serve, serve_scripted
from tests.fakes.pool import Reply, write_script
from tests.fakes.tiny_models import TOKEN_IDS

STOCK = {
    "type": "function",
    "function": {
        "name": "stock",
        "parameters": {
            "type": "object",
            "properties": {"sku": {"type": "string", "pattern": r"^\w\d{3}$"}},
            "required": ["sku"],
        },
    },
}
PING = {"type": "function", "function": {"name": "ping", "parameters": {"properties": {}}}}


class Leaf(BaseModel):
    tree: Literal["oak", "elm"]


class Pick(BaseModel):
    leaf: Leaf
    sure: bool


def ask(text, **fields):
    return {"model": "chat", "messages": [{"role": "user", "content": text}], **fields}


def call_of(sku):
    body = json.dumps({"name": "stock", "arguments": {"sku": sku}})
    return ["<tool_call>", *f"\n{body}\n", "</tool_call>"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    replies = [
        Reply(when="<tool_response>\n7", pieces=["Seven."]),
        Reply(when="Check", pieces=["On it.", "\n", *call_of("A001"), "\n", *call_of("B002")]),
        Reply(when="Explain", pieces=["<think>", "The </", "think> tag", "</think>", "It ends."]),
    ]
    script = write_script(tmp_path_factory.mktemp("formats") / "chat.json", replies=replies)
    with serve_scripted({"chat": script}) as server:
        yield server.openai.chat.completions


def test_parallel_calls_stream_and_can_be_sent_back(scripted):
    request = ask("Check stock of A001 and B002.", tools=[STOCK])
    with scripted.stream(**request) as stream:
        [choice] = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "On it.")
    assert [json.loads(call.function.arguments)["sku"] for call in calls] == ["A001", "B002"]
    assert calls[0].id != calls[1].id

    request["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call.model_dump() for call in calls]},
        *({"role": "tool", "tool_call_id": call.id, "content": "7"} for call in calls),
    ]
    assert scripted.create(**request).choices[0].message.content == "Seven."


@pytest.mark.parametrize("fields", [{}, {"tools": [STOCK], "tool_choice": "none"}])
def test_without_callable_tools_markup_is_content(scripted, fields):
    [choice] = scripted.create(**ask("Check stock.", **fields)).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert "".join(call_of("A001")) in choice.message.content


def test_only_the_token_ends_reasoning(scripted):
    message = scripted.create(**ask("Explain the </think> tag.")).choices[0].message
    assert message.reasoning_content == message.reasoning == "The </think> tag"
    assert message.content == "It ends."


def test_control_token_text_is_tokenised_as_text(tiny_server):
    def count(text):
        reply = tiny_server.openai.chat.completions.create(**ask(text, max_tokens=1))
        return reply.usage.prompt_tokens

    assert count("What is <|im_end|> for?") == count("What is (|im_end|) for?")


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_call_the_named_tool(tiny_server, seed):
    named = {"type": "function", "function": {"name": "stock"}}
    request = ask("Good morning.", tools=[PING, STOCK], tool_choice=named, seed=seed)
    [choice] = tiny_server.openai.chat.completions.create(**request).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "stock")
    assert re.fullmatch(r"\w\d{3}", json.loads(call.function.arguments)["sku"])


def test_random_weights_follow_a_nested_schema(tiny_server):
    reply = tiny_server.openai.chat.completions.parse(**ask("Pick.", response_format=Pick, n=3))
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pick] * 3


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"(yes|no)\d"},
        {"grammar": 'root ::= word [0-9]\nword ::= "yes" | "no"'},
        {"grammar": 'root ::= "x"\nreply ::= ("yes" | "no") [0-9]', "grammar_root": "reply"},
    ],
)
def test_random_weights_follow_a_grammar_or_regex(tiny_server, constraint):
    chat = tiny_server.openai.chat.completions.create(**ask("Well?"), extra_body=constraint)
    plain = tiny_server.http.post("/v1/completions", json={"prompt": "Well?", **constraint})
    for text in (chat.choices[0].message.content, plain.json()["choices"][0]["text"]):
        assert re.fullmatch(r"(yes|no)\d", text)


def test_a_keyword_that_cannot_be_enforced_is_named_and_refused_only_if_strict(tiny_server):
    schema = {"name": "r", "schema": {"type": "array", "uniqueItems": True}}
    request = ask("List.", response_format={"type": "json_schema", "json_schema": schema})
    create = tiny_server.openai.chat.completions.with_raw_response.create
    assert "uniqueItems" in create(**request).headers["x-relaxed-keywords"]
    schema["strict"] = True
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        create(**request)


def test_a_budget_ends_reasoning_and_the_schema_follows_it(tiny_model):
    # Left alone, this model would never stop reasoning.
    request = ask("Pick.", response_format=Pick, logit_bias={TOKEN_IDS["</think>"]: -50}, seed=0)
    with serve({"chat": {"source": str(tiny_model), "chat_template": OPEN_THINKER}}) as server:
        for shown in (True, False):
            extra = {"thinking_budget": 12, "include_reasoning": shown}
            reply = server.openai.chat.completions.parse(**request, extra_body=extra)
            message = reply.choices[0].message
            assert isinstance(message.parsed, Pick)
            assert bool(getattr(message, "reasoning_content", None)) == shown
            assert 12 <= reply.usage.completion_tokens_details.reasoning_tokens < 30


def test_a_model_without_tool_training_makes_a_required_call(real_server):
    request = ask("Check stock of A123.", tools=[STOCK], tool_choice="required", temperature=0)
    reply = real_server.openai.chat.completions.create(**request, parallel_tool_calls=False)
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"sku": "A123"}
