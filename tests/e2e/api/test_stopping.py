import pytest

from tests.api.wire import CHAT, COMPLETIONS, chunks, pending, post, refusal, user

END = 258
ONLY_X = {ord("x"): 100}


def outcome(server, **body):
    reply = post(server, COMPLETIONS, **{"prompt": "once", "temperature": 0, **body}, profile=True)
    [choice], [reason] = reply["choices"], reply["profile"]["stop_reasons"]
    return choice["text"], reply["usage"]["completion_tokens"], choice["finish_reason"], reason


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 3}, ("xxx", 3, "length", "token_limit")),
        ({"max_tokens": 9, "max_completion_tokens": 2}, ("xx", 2, "length", "token_limit")),
        ({"max_tokens": 0}, ("", 0, "length", "no_tokens_requested")),
        ({"stop": "xxx"}, ("", 3, "stop", "stop_string")),
        ({"stop": "xxy", "max_tokens": 3}, ("xxx", 3, "length", "token_limit")),
        ({"stop_token_ids": [ord("x")]}, ("", 1, "stop", "stop_token")),
    ],
    ids=str,
)
def test_limits_and_stops(tiny_server, fields, expected):
    assert outcome(tiny_server, logit_bias=ONLY_X, **fields) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("", 1, "stop", "end_token")),
        ({"min_tokens": 3}, ("xxx", 4, "stop", "end_token")),
        ({"ignore_eos": True, "max_tokens": 5}, ("xxxxx", 5, "length", "token_limit")),
    ],
    ids=str,
)
def test_a_model_that_wants_to_end(tiny_server, fields, expected):
    assert outcome(tiny_server, logit_bias={END: 100, ord("x"): 50}, **fields) == expected


def test_no_part_of_a_stop_string_is_streamed(tiny_server):
    body = {
        "prompt": "once",
        "regex": "mon tue fri fri sat sun",
        "stop": ["fri sat"],
        "max_tokens": 40,
    }
    choices = [event["choices"][0] for event in chunks(tiny_server, COMPLETIONS, **body)]
    assert "".join(choice["text"] for choice in choices) == "mon tue fri "
    assert choices[-1]["finish_reason"] == "stop"


def test_a_time_limit(odd_server):
    endless = {"model": "coder", "max_tokens": 10**9, "context_shift": True, "logit_bias": ONLY_X}
    assert outcome(odd_server, **endless, max_duration_secs=0.05)[2:] == ("length", "time_limit")


def test_the_context_ends_a_reply_unless_it_may_shift(odd_server):
    body = {"model": "coder", "max_tokens": 200, "logit_bias": ONLY_X}
    # BOS and four letters leave 59 of the 64.
    assert outcome(odd_server, **body) == ("x" * 59, 59, "length", "context")
    shifted = outcome(odd_server, **body, context_shift=True, n_keep=3)
    assert shifted == ("x" * 200, 200, "length", "token_limit")


def test_chunks_hold_at_least_so_many_tokens(tiny_server):
    body = {"prompt": "once", "max_tokens": 30, "logit_bias": ONLY_X, "min_chunk_tokens": 4}
    *full, last, _ = (e["choices"][0]["text"] for e in chunks(tiny_server, COMPLETIONS, **body))
    assert all(len(text) >= 4 for text in full)
    assert "".join([*full, last]) == "x" * 30


def test_a_suffix_needs_a_model_that_fills_in_the_middle(tiny_server, odd_server):
    assert refusal(tiny_server, COMPLETIONS, prompt="ab", suffix="cd")["param"] == "suffix"
    reply = post(odd_server, COMPLETIONS, model="coder", prompt="ab", suffix="cd", max_tokens=1)
    # BOS, three infill tokens and four letters.
    assert reply["usage"]["prompt_tokens"] == 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_is_cancelled(odd_server, phase, stream):
    def cancelled():
        return odd_server.metric("corral_requests_total", model="wide", outcome="cancelled")

    def wait_for(**expected):
        odd_server.wait_until(lambda: expected.items() <= odd_server.model("wide").items())

    endless = {"model": "wide", "ignore_eos": True, "context_shift": True, "max_tokens": 10**9}
    before = cancelled()
    # Two choices take both of the model's sequences.
    prompt = "x" * 30000 if phase == "prefill" else "x"
    with pending(odd_server, CHAT, **endless, messages=user(prompt), n=2, stream=stream):
        wait_for(running=1)
        if phase == "queued":
            with pending(odd_server, CHAT, **endless, messages=user("y"), stream=stream):
                wait_for(waiting=1)
            wait_for(waiting=0, running=1)
    wait_for(running=0, active_cells=0)
    assert cancelled() == before + (2 if phase == "queued" else 1)
