import pytest

from app.core.prompt import Prompt, Text, Tokens
from tests.api.wire import COMPLETIONS, chunks, post, refusal


# The SDK marks its whole completions resource as deprecated.
@pytest.mark.filterwarnings("ignore:deprecated")
def test_choices_are_numbered_by_prompt_and_then_by_sample(scripted):
    reply = scripted.openai.completions.create(
        model="chat", prompt=["Forever", "Hi"], n=2, max_tokens=4, echo=True
    )
    assert [(choice.index, choice.text, choice.finish_reason) for choice in reply.choices] == [
        (0, "Foreverlalalala", "length"),
        (1, "Foreverlalalala", "length"),
        (2, "HiHello there.", "stop"),
        (3, "HiHello there.", "stop"),
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 14)


def test_special_tokens_are_added_to_text_and_never_to_ids(scripted):
    post(scripted, COMPLETIONS, prompt="Hi", suffix="end")
    assert scripted.last_job().prompt == Prompt([Text("Hi")], suffix="end")
    for prompt in ([72, 105], [[72, 105]]):
        assert (
            post(scripted, COMPLETIONS, prompt=prompt, echo=True)["choices"][0]["text"][:2] == "Hi"
        )
        assert scripted.last_job().prompt == Prompt([Tokens([72, 105])], add_special=False)


def test_control_tokens_are_dropped_and_markers_kept(scripted):
    assert post(scripted, COMPLETIONS, prompt="Control")["choices"][0]["text"] == "a<think>b"


def test_a_stream_adds_up_to_the_whole_reply(scripted):
    body = {"prompt": "Hé", "echo": True, "logprobs": 1}
    [whole] = post(scripted, COMPLETIONS, **body)["choices"]
    parts = [event["choices"][0] for event in chunks(scripted, COMPLETIONS, **body)]
    assert "".join(part["text"] for part in parts) == whole["text"] == "HéHello there."
    assert whole["logprobs"]["tokens"] == ["H", "\\xc3", "\\xa9", "Hello", " there", "."]
    assert whole["logprobs"]["text_offset"] == [0, 1, 1, 2, 7, 13]
    for name, values in whole["logprobs"].items():
        assert [value for part in parts[:-1] for value in part["logprobs"][name]] == values


def test_one_bad_prompt_refuses_the_batch_before_any_chunk(scripted):
    error = refusal(scripted, COMPLETIONS, prompt=["Hi", "x" * 5000], stream=True)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [[1, 2**40]]}, "prompt[0][1]"),
        ({"prompt": ["a"] * 7}, "prompt"),
        ({"prompt": ["a"] * 4, "n": 2}, "n"),
        ({"prompt": "a", "logprobs": 101}, "logprobs"),
        ({"prompt": ["a" * 4000] * 6, "echo": True, "logprobs": 100}, "logprobs"),
        ({"prompt": "a", "echo": True, "suffix": "b"}, "echo"),
    ],
)
def test_refusals(scripted, body, param):
    assert refusal(scripted, COMPLETIONS, **body)["param"] == param


def test_a_large_suffix_is_not_multiplied_by_the_prompts(scripted):
    error = refusal(scripted, COMPLETIONS, 413, prompt=["a"] * 6, suffix="x" * 14 * 2**20)
    assert error["code"] == "request_too_large"
