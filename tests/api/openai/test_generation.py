"""Each shared field reaches the worker's job, or is refused by name."""

import pytest
from msgspec import structs

from app.api.openai.chat import ChatCompletionBody
from app.api.openai.completions import CompletionBody
from app.core.sampling import Sampling, Stopping
from tests.api.wire import CHAT, COMPLETIONS, post, refusal, user

SAMPLING = {
    "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8, "tfs_z": 0.7,
    "top_n_sigma": 1.5, "xtc_probability": 0.3, "xtc_threshold": 0.2, "presence_penalty": 0.4,
    "frequency_penalty": -0.6, "repeat_penalty": 1.2, "repeat_last_n": 9, "penalize_nl": False,
    "dry_multiplier": 0.8, "dry_base": 2.0, "dry_allowed_length": 3, "dry_penalty_last_n": 50,
    "dry_sequence_breakers": ("!",), "mirostat": 2, "mirostat_tau": 4.0, "mirostat_eta": 0.2,
    "samplers": ("top_k", "temperature"), "seed": 11, "logit_bias": {65: -100.0},
}  # fmt: skip
ELM = {"name": "tree", "strict": True, "schema": {"const": "elm"}}
PROMPTS = {CHAT: {"messages": user("Hi")}, COMPLETIONS: {"prompt": "Hi"}}


@pytest.fixture(params=PROMPTS)
def route(request):
    return request.param


@pytest.fixture
def job_for(scripted, route):
    def send(model="chat", **body):
        post(scripted, route, model=model, **PROMPTS[route], **body)
        return scripted.last_job(model)

    return send


def test_every_sampling_field_reaches_the_worker(job_for):
    assert structs.asdict(job_for(**SAMPLING).sampling) == SAMPLING


def test_every_stopping_field_reaches_the_worker(job_for):
    job = job_for(
        max_tokens=99, max_completion_tokens=9, min_tokens=2, stop=["x", ""], stop_token_ids=[5],
        ignore_eos=True, max_duration_secs=1.5, context_shift=True, n_keep=4,
    )  # fmt: skip
    assert job.stopping == Stopping(
        max_tokens=9, min_tokens=2, strings=("x",), token_ids=(5,), ignore_eos=True,
        max_seconds=1.5, shift_keep=4,
    )  # fmt: skip


def test_null_and_unknown_fields_change_nothing(job_for, route):
    body = ChatCompletionBody if route == CHAT else CompletionBody
    optional = {*body.model_fields, *body.unsupported} - {"model", "messages", "prompt"}
    job = job_for(**dict.fromkeys(optional), user="someone", made_up={"a": 1})
    assert job == job_for()
    assert job.sampling == Sampling()
    assert job.stopping.max_tokens == (None if route == CHAT else 16)


def test_a_models_defaults_fill_only_what_the_caller_left_out(job_for):
    job = job_for("tuned", top_k=0)
    assert (job.sampling.temperature, job.sampling.top_k, job.stopping.max_tokens) == (0.25, 0, 2)
    assert job_for("tuned", max_tokens=3).stopping.max_tokens == 3
    assert job_for("tuned", min_tokens=3).stopping.max_tokens == 3


def test_llama_servers_other_spellings(job_for):
    sampling = job_for(samplers="kpt", logit_bias=[[65, -5], [66, False]]).sampling
    assert sampling.samplers == ("top_k", "top_p", "temperature")
    assert sampling.logit_bias == {65: -5, 66: -100}
    assert job_for(logit_bias={"66": False}).sampling.logit_bias == {66: -100}


def test_an_empty_list_is_a_tool_without_parameters(scripted):
    tool = {"type": "function", "function": {"name": "now", "parameters": []}}
    assert post(scripted, CHAT, messages=user("Hi"), tools=[tool])["choices"]


def test_a_huge_token_limit_means_no_limit(job_for):
    assert job_for(max_tokens=10**30).stopping.max_tokens > 10**9


def test_salts_differ_when_callers_say_so(job_for):
    salts = [job_for(cache_salt=salt).cache_salt for salt in ("", "a", "b", "a")]
    assert len(set(salts)) == 3
    assert salts[1] == salts[3]


@pytest.mark.parametrize(
    ("body", "mark"),
    [
        ({"response_format": {"type": "json_object"}}, "true"),
        ({"response_format": {"type": "json_object", "schema": {"const": "oak"}}}, "oak"),
        ({"response_format": {"type": "json_schema", "json_schema": ELM}}, "elm"),
        ({"json_schema": {"const": "ash"}}, "ash"),
        ({"grammar": 'tree ::= "y"', "grammar_root": "tree"}, '"y"'),
        ({"regex": "fir+", "response_format": {"type": "text"}}, "fir"),
    ],
)  # fmt: skip
def test_a_constraint_becomes_a_grammar_that_remembers_its_field(job_for, body, mark):
    grammar = job_for(**body).grammar
    assert mark in grammar.source
    assert grammar.param == next(iter(body))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"seed": 2**70}, "seed"),
        ({"samplers": ["top_q"]}, "samplers[0]"),
        ({"logit_bias": {"oak": 1}, "logit_bias_type": "input_ids"}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"n_predict": "many"}, "n_predict"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"stop": list("abcde")}, "stop"),
        ({"stop": "x" * 5000}, "stop"),
        ({"stop_token_ids": [-1]}, "stop_token_ids[0]"),
        ({"n": 0}, "n"),
        ({"n": 5}, "n"),
        ({"n_keep": 4}, "n_keep"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"stream_options": {"include_usage": 7}}, "stream_options.include_usage"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "grammar"),
        ({"grammar_root": "tree"}, "grammar_root"),
        ({"regex": "(unclosed"}, "regex"),
        ({"best_of": 2}, "best_of"),
        ({"guided_json": {}}, "guided_json"),
        ({"model": "embed"}, "model"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_field_is_refused_by_name(scripted, route, body, param, stream):
    error = refusal(scripted, route, **PROMPTS[route], **body, stream=stream)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_a_refused_field_is_accepted_when_it_asks_for_nothing(job_for):
    assert job_for(best_of=1, cache_prompt=True, lora=[], top_a=0) == job_for()


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": user("Hi") * 21}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0]"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": name}} for name in "abcd"]}, "tools"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_wrong_chat_field_is_refused_by_name(scripted, body, param):
    assert refusal(scripted, CHAT, **{"messages": user("Hi"), **body})["param"] == param
