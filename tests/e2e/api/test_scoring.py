"""Log-probabilities and classification on a tiny model, where one byte is one token."""

import math

import pytest

from tests.api.wire import CHAT, COMPLETIONS, post, refusal, user

END = 258
CLASSIFY = "/v1/classify"
# What lm-evaluation-harness sends.
HARNESS = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}


def scores(server, prompt, **body):
    reply = post(server, COMPLETIONS, prompt=prompt, **{**HARNESS, **body})
    return [choice["logprobs"] for choice in reply["choices"]]


@pytest.mark.parametrize("top", [None, 3])
def test_chat_logprobs(tiny_server, top):
    reply = tiny_server.openai.chat.completions.create(
        model="chat",
        messages=user("hi"),
        logprobs=True,
        top_logprobs=top,
        max_tokens=3,
        temperature=0,
    )
    content = reply.choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in content] == [top or 0] * 3
    joined = bytes(byte for entry in content for byte in entry.bytes)
    assert joined.decode(errors="replace") == reply.choices[0].message.content
    assert all(entry.logprob == entry.top_logprobs[0].logprob < 0 for entry in content if top)


@pytest.mark.parametrize(
    "ending",
    [
        {"regex": "aa"},
        {"min_tokens": 2, "logit_bias": {END: 100, 97: 50}},
        {"min_tokens": 2, "logit_bias": {98: 100, 97: 50}, "stop_token_ids": [98]},
    ],
    ids=str,
)
def test_a_chat_scores_exactly_its_content_however_it_ends(tiny_server, ending):
    [choice] = post(tiny_server, CHAT, messages=user("hi"), logprobs=True, **ending)["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["a", "a"]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_come_before_any_sampler(tiny_server, max_tokens):
    body = {"logprobs": 2, "max_tokens": max_tokens}
    [cut] = scores(tiny_server, "rain falls", **body, top_k=1, temperature=0.3)
    [plain] = scores(tiny_server, "rain falls", **body)
    first, *rest = cut["token_logprobs"]
    assert (first, cut["top_logprobs"][0], len(rest)) == (None, None, 9 + max_tokens)
    assert all(-math.inf < logprob < 0 for logprob in rest)
    assert rest == pytest.approx(plain["token_logprobs"][1:], abs=0.02)


def test_the_harness_gets_one_entry_more_than_its_ids_even_for_an_end_token(odd_server):
    prompts = [[*b"rain falls"], [*b"r"], [*b"rain"]]
    results = scores(odd_server, prompts, model="coder", logit_bias={END: 100})
    assert [len(result["token_logprobs"]) for result in results] == [11, 2, 5]
    assert {result["tokens"][-1] for result in results} == {"<|im_end|>"}


def test_a_greedy_token_is_exactly_the_best_alternative(tiny_server):
    [result] = scores(tiny_server, [[*b"rain"]], max_tokens=8)
    pairs = zip(result["token_logprobs"][4:], result["top_logprobs"][4:], strict=True)
    assert [logprob == max(top.values()) for logprob, top in pairs] == [True] * 8


def test_a_cached_prefix_is_scored_like_a_cold_one(tiny_server):
    prompt = "the rain falls on the plain " * 4
    cold, warm = (scores(tiny_server, prompt, cache_salt="score")[0] for _ in range(2))
    assert len(cold["token_logprobs"]) == len(prompt) + 1
    assert warm["token_logprobs"][1:] == pytest.approx(cold["token_logprobs"][1:], abs=0.02)


def test_classify_gives_each_prompts_greedy_token(tiny_server):
    prompts = ["rain", "snow falls", "x"]
    results = post(tiny_server, CLASSIFY, prompts=prompts, top_logprobs=3)["data"]
    for result, expected in zip(results, scores(tiny_server, prompts), strict=True):
        assert result["token"] == expected["tokens"][-1] == result["top_logprobs"][0]["token"]
        assert result["logprob"] == pytest.approx(expected["token_logprobs"][-1], abs=0.02)
        assert (len(result["top_logprobs"]), "labels" in result) == (3, False)


@pytest.mark.parametrize(
    ("prompt", "labels", "start"),
    [
        ("rain is", [" wet", " dry today", "!"], 7),
        # "AB" is one token, so every label is scored from the "A" on.
        ("grade A", ["B", "+"], 6),
    ],
)
def test_a_labels_score_is_the_sum_over_its_tokens(tiny_server, prompt, labels, start):
    _, result = post(tiny_server, CLASSIFY, input=["other", prompt], labels=labels)["data"]
    echoed = scores(tiny_server, [prompt + label for label in labels], max_tokens=0)
    expected = [sum(each["token_logprobs"][start:]) for each in echoed]
    total = sum(map(math.exp, expected))
    assert [each["logprob"] for each in result["labels"]] == pytest.approx(expected, abs=0.05)
    probabilities = [each["probability"] for each in result["labels"]]
    assert probabilities == pytest.approx([math.exp(each) / total for each in expected], abs=0.01)
    assert result["label"] == labels[expected.index(max(expected))]


def test_classify_through_the_chat_template(tiny_server):
    rendered = post(tiny_server, "/apply-template", messages=user("rain"))["prompt"]
    [chat] = post(tiny_server, CLASSIFY, input="rain", labels=["no"], apply_template=True)["data"]
    [raw] = post(tiny_server, CLASSIFY, input=rendered, labels=["no"])["data"]
    assert chat["labels"][0]["logprob"] == pytest.approx(raw["labels"][0]["logprob"], abs=0.02)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input"),
        ({"input": "x" * 3000}, "input"),
        ({"input": "a", "labels": ["b", "b"]}, "labels"),
        ({"input": "a", "labels": [""]}, "labels[0]"),
        ({"input": "A", "labels": ["B"]}, "labels"),
        ({"input": ["a"] * 100, "labels": list(map(str, range(30)))}, "labels"),
    ],
)
def test_classify_refusals(tiny_server, body, param):
    assert refusal(tiny_server, CLASSIFY, **body)["param"] == param


def test_a_trained_model_picks_the_right_label_of_several_tokens(real_server):
    prompts = [f"The capital of {country} is" for country in ("Argentina", "Malaysia")]
    labels = [" Kuala Lumpur", " Buenos Aires"]
    reply = post(real_server, "/v1/classify", input=prompts, labels=labels)
    assert [result["label"] for result in reply["data"]] == labels[::-1]
