"""End tokens that llama.cpp does not know by name, with real workers."""

import json

import pytest

from app.bench.random_vocabulary import CHATML
from tests.api.wire import CHAT, COMPLETIONS, post, refusal, user
from tests.e2e.server import serve
from tests.fakes.tiny_models import TOKEN_IDS, write_tiny_model

# A control token, a marker and plain text. No template's usual end token is among them.
CONTROL, MARKER, LETTER = TOKEN_IDS["<|fim_middle|>"], TOKEN_IDS["</tool_call>"], ord("q")
TEMPLATE = CHATML.replace("<|im_end|>", "<|fim_middle|>")
ENDS = [("closed", CONTROL), ("overridden", CONTROL), ("listed", CONTROL), ("listed", LETTER)]
TOOLS = [{"type": "function", "function": {"name": "stock"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ends")
    listed = write_tiny_model(folder / "listed/model.gguf", infill=True)
    config = json.dumps({"eos_token_id": [CONTROL, MARKER, LETTER]})
    listed.with_name("generation_config.json").write_text(config, encoding="utf-8-sig")
    plain = write_tiny_model(folder / "plain/model.gguf", infill=True)
    plain.with_name("generation_config.json").write_text('{"eos_token_id": [113, 151645]}')
    models = {
        "listed": listed,
        "closed": write_tiny_model(folder / "closed.gguf", infill=True, chat_template=TEMPLATE),
        "overridden": {"source": plain, "chat_template": TEMPLATE, "defaults": {"stop": "y, "}},
    }
    with serve(models) as server:
        yield server


def outcome(server, model, end, route=CHAT, **fields):
    """What a model writes if it likes `end` best, and then the letter x."""
    body = {"messages": user("Hi")} if route == CHAT else {"prompt": "Hi"}
    body |= {"logit_bias": {end: 100, ord("x"): 50}, "max_tokens": 4, "temperature": 0}
    reply = post(server, route, model=model, profile=True, **body | fields)
    [choice], [reason] = reply["choices"], reply["profile"]["stop_reasons"]
    return choice["message"]["content"] if route == CHAT else choice["text"], reason


@pytest.mark.parametrize(("model", "end"), ENDS)
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_token_ends_a_reply_but_not_before_its_grammar_may(
    server, model, end, route, temperature
):
    def written(**fields):
        return outcome(server, model, end, route, temperature=temperature, **fields)

    assert written(min_tokens=1) == ("x", "end_token")
    assert written(regex="[a-z]{2,}") == ("xx", "end_token")
    assert written(ignore_eos=True) == ("xxxx", "token_limit")


@pytest.mark.parametrize(("model", "end"), ENDS)
def test_it_ends_a_plain_answer_beside_tools(server, model, end):
    assert outcome(server, model, end, tools=TOOLS, min_tokens=1) == ("x", "end_token")


def test_a_listed_token_that_calls_need_ends_only_a_reply_without_tools(server):
    assert outcome(server, "listed", MARKER, min_tokens=1) == ("x", "end_token")
    bias = {ord("}"): 50}
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    reply = post(server, CHAT, model="listed", messages=user("Hi"), logit_bias=bias, **fields)
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


def test_it_has_no_log_probability(server):
    body = {"messages": user("Hi"), "logit_bias": {LETTER: 100, ord("x"): 50}, "min_tokens": 1}
    [choice] = post(server, CHAT, model="listed", logprobs=True, **body)["choices"]
    assert [each["token"] for each in choice["logprobs"]["content"]] == ["x"]


def test_a_constraint_that_needs_an_end_token_is_refused(server):
    error = refusal(server, COMPLETIONS, model="listed", prompt="Hi", regex="a quay")
    assert "eos_token_id" in error["message"]


def test_another_models_ids_are_ignored_with_a_warning(server):
    assert outcome(server, "overridden", LETTER) == ("qqqq", "token_limit")
    assert "eos_token_id = [113, 151645]" in server.model("overridden")["warnings"][0]


def test_a_configured_stop_string_is_a_default(server):
    def written(**fields):
        return outcome(server, "overridden", CONTROL, regex="x,y, z", max_tokens=9, **fields)

    assert server.http.get("/v1/models/overridden").json()["defaults"] == {"stop": ["y, "]}
    assert written() == ("x,", "stop_string")
    assert written(stop=["z"]) == ("x,y, ", "stop_string")
