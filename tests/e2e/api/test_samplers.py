"""Each sampler's effect, on a tiny model that `logit_bias` gives a known distribution."""

import math
from collections import Counter

import pytest

from tests.api.wire import COMPLETIONS, post

PROMPT = "once"
PROBABILITIES = {"v": 0.4, "w": 0.25, "x": 0.15, "y": 0.12, "z": 0.08}
VOCABULARY_SIZE = 288


@pytest.fixture(scope="module")
def draw(tiny_server):
    prompts = [PROMPT + letter for letter in PROBABILITIES]
    scored = post(tiny_server, COMPLETIONS, prompt=prompts, echo=True, logprobs=0, max_tokens=0)
    bias = dict.fromkeys(range(VOCABULARY_SIZE), -100)
    for (letter, wanted), choice in zip(PROBABILITIES.items(), scored["choices"], strict=True):
        bias[ord(letter)] = math.log(wanted) - choice["logprobs"]["token_logprobs"][-1]

    def draw(seed=1, **fields):
        body = {"prompt": PROMPT, "max_tokens": 1, "n": 128, "logit_bias": bias, "seed": seed}
        return [
            choice["text"] for choice in post(tiny_server, COMPLETIONS, **body, **fields)["choices"]
        ]

    return draw


@pytest.fixture
def greedy(tiny_server):
    def greedy(favourite, **fields):
        """Twelve tokens from a model that would say nothing else, as `x` or `.` for any other."""
        body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        bias = {ord(favourite): 50}
        reply = post(tiny_server, COMPLETIONS, **body, logit_bias=bias, logprobs=0, **fields)
        tokens = reply["choices"][0]["logprobs"]["tokens"]
        return "".join("x" if token == favourite else "." for token in tokens)

    return greedy


def test_by_default_choices_follow_the_distribution(draw):
    counts = Counter(letter for seed in range(8) for letter in draw(seed))
    shares = {letter: count / counts.total() for letter, count in counts.items()}
    assert shares == pytest.approx(PROBABILITIES, abs=0.06)


def test_a_seed_repeats(draw):
    assert draw(seed=5) == draw(seed=5) != draw(seed=6)


def test_a_seed_of_minus_one_is_random(draw):
    assert draw(seed=-1) != draw(seed=-1)


@pytest.mark.parametrize(
    ("fields", "survivors"),
    [
        ({"temperature": 0}, "v"),
        ({"temperature": 0.02}, "v"),
        ({"top_k": 2}, "vw"),
        ({"top_k": -1}, "vwxyz"),
        ({"top_p": 0.7}, "vwx"),
        ({"top_p": 0}, "v"),
        ({"min_p": 0.5}, "vw"),
        ({"typical_p": 0.2}, "w"),
        ({"top_n_sigma": 1}, "vw"),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, "wxyz"),
        ({"mirostat": 2, "mirostat_tau": 1.1}, "vw"),
        ({"temperature": 100, "top_p": 0.5}, "vwx"),
        ({"temperature": 100, "top_p": 0.5, "samplers": ["top_p", "temperature"]}, "vw"),
        ({"top_k": 1, "samplers": ["temperature"]}, "vwxyz"),
    ],
    ids=str,
)
def test_which_tokens_survive(draw, fields, survivors):
    assert set(draw(**fields)) == set(survivors)


@pytest.mark.parametrize("fields", [{"tfs_z": 0.5}, {"mirostat": 1, "mirostat_tau": 0.5}], ids=str)
def test_the_tail_is_cut(draw, fields):
    assert {"v"} <= set(draw(**fields)) <= set("vwx")


def test_mirostats_learning_rate_changes_its_course(tiny_server):
    def text(eta):
        body = {"prompt": PROMPT, "max_tokens": 40, "seed": 1, "mirostat": 2, "mirostat_tau": 3}
        return post(tiny_server, COMPLETIONS, **body, mirostat_eta=eta)["choices"][0]["text"]

    assert text(0.01) == text(0.01) != text(2)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1.5), (-2, 0), (0.5, -1)])
def test_presence_and_frequency_count_the_reply(tiny_server, presence, frequency):
    letters = dict.fromkeys(range(VOCABULARY_SIZE), -100) | dict.fromkeys(b"onceab", 0)
    body = {"prompt": PROMPT, "max_tokens": 16, "temperature": 0, "logit_bias": letters}

    def text(**penalties):
        return post(tiny_server, COMPLETIONS, **body, **penalties)["choices"][0]["text"]

    reply = text(presence_penalty=presence, frequency_penalty=frequency)
    prompts = [PROMPT + reply[:length] for length in range(len(reply))]
    results = post(tiny_server, "/v1/classify", input=prompts, labels=list("onceab"))["data"]
    for length, result in enumerate(results):
        counts = Counter(reply[:length])
        scores = {
            each["label"]: each["logprob"]
            - presence * (each["label"] in counts)
            - frequency * counts[each["label"]]
            for each in result["labels"]
        }
        assert scores[reply[length]] == pytest.approx(max(scores.values()), abs=0.02)
    assert reply != text()


@pytest.mark.parametrize(
    ("favourite", "fields", "pattern"),
    [
        ("x", {}, "xxxxxxxxxxxx"),
        ("x", {"repeat_penalty": 100}, "x..........."),
        ("x", {"repetition_penalty": 100, "repeat_last_n": 3}, "x...x...x..."),
        ("x", {"repeat_penalty": 100, "repeat_last_n": 0}, "xxxxxxxxxxxx"),
        ("o", {"repeat_penalty": 100, "repeat_last_n": -1}, "............"),
        ("\n", {"repeat_penalty": 100}, "x..........."),
        ("\n", {"repeat_penalty": 100, "penalize_nl": False}, "xxxxxxxxxxxx"),
        ("x", {"dry_multiplier": 100}, "xxx."),
        ("x", {"dry_multiplier": 100, "dry_allowed_length": 5}, "xxxxxx."),
        ("x", {"dry_multiplier": 1, "dry_base": 100}, "xxxx."),
        ("x", {"dry_multiplier": 100, "dry_sequence_breakers": ["x"]}, "xxxxxxxxxxxx"),
        ("x", {"dry_multiplier": 100, "dry_penalty_last_n": 0}, "xxxxxxxxxxxx"),
    ],
    ids=repr,
)
def test_repetition(greedy, favourite, fields, pattern):
    assert greedy(favourite, **fields)[: len(pattern)] == pattern
