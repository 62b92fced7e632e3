"""The prompt that is predicted after a reply is the start of the next request's."""

from functools import cache

import pytest

from app.core.prompt import Image, Text
from app.core.requests import ImageUrl, ToolCall
from app.service.ahead import predict_prompt
from tests.chat.support import CHATML, SPECIAL, STOCK, THINKER, Model, say
from tests.llama_source import TEMPLATES

ANSWER, THOUGHT = "Seven are left.", "So I can answer."
KEEPER = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")


def task(number, reasoning="I should look."):
    call = ToolCall(f"call_{number}", "stock", '{"sku": "A1"}')
    return [
        say("user", f"How many of item {number}?"),
        say("assistant", tool_calls=(call,), reasoning=reasoning),
        say("tool", "seven", tool_call_id=call.id),
    ]


def answer(reasoning=THOUGHT):
    return say("assistant", ANSWER, reasoning=reasoning)


def prepare(model, messages, **fields):
    return model.prepare(*(each.at(index) for index, each in enumerate(messages)), **fields)


def text_of(prompt):
    return "".join(each.text for each in prompt.segments if isinstance(each, Text))


def predict(model, messages, text=ANSWER, reasoning=THOUGHT, **fields):
    prompt = predict_prompt(model.chat, prepare(model, messages, **fields), text, reasoning)
    return prompt and text_of(prompt)[: prompt.boundaries[-1].offset]


@cache
def real(name):
    return Model(TEMPLATES[name], control=set(SPECIAL.findall(TEMPLATES[name])), markers=())


@pytest.mark.parametrize(
    "name", ["google-gemma-4-31B-it", "Apriel-1.6-15b-Thinker-fixed", "openai-gpt-oss-120b"]
)
def test_reasoning_that_comes_back_in_the_text_is_no_part_of_the_answer(name):
    model = real(name)
    tags, questions = model.chat.template.reasoning, [say("user", "How many?"), say("user", "Why?")]
    inline = say("assistant", tags.open + THOUGHT + tags.close + ANSWER)
    apart, sent = (prepare(model, [questions[0], m, questions[1]]).text for m in (answer(), inline))
    assert sent == apart and THOUGHT not in sent


def test_qwen_3_s_task_loses_its_reasoning():
    predicted = predict(real("Qwen-Qwen3-0.6B"), task(1), tools=(STOCK,))
    assert "<think>" not in predicted
    assert predicted.endswith(f"<|im_start|>assistant\n{ANSWER}<|im_end|>")


def test_a_prompt_that_only_grows_is_not_predicted():
    assert predict(Model(markers=()), task(1)[:1], reasoning="") is None
    # This model may have written reasoning that the client was not given.
    assert predict(Model(THINKER), task(1)[:1], reasoning="")
    assert predict(Model(THINKER), task(1)[:1], reasoning="", enable_thinking=False)


@pytest.mark.parametrize(
    ("earlier", "in_task", "kept"),
    [
        ([], "Look.", {"Look.", THOUGHT}),
        ([], None, set()),
        ([*task(1), answer("Old.")], "Look.", {"Look.", THOUGHT}),
        ([*task(1), answer(None)], "Look.", {"Look."}),
        ([*task(1, None), answer(None)], "Look.", set()),
    ],
)
def test_reasoning_is_expected_back_as_the_client_has_sent_it_before(earlier, in_task, kept):
    predicted = predict(Model(KEEPER), [*earlier, *task(2, in_task)], tools=(STOCK,))
    assert {each for each in ("Look.", THOUGHT) if each in predicted} == kept


def test_a_continued_message_comes_back_whole():
    messages = [say("user", "How many?"), say("assistant", "Well: ")]
    assert predict(Model(), messages).endswith(f"assistant\nWell: {ANSWER}<|im_end|>")


def test_images_stay_and_the_reply_cannot_become_control_tokens():
    model, image = Model(info={"vision": True}), Image(1, 1, b"abc", "digest")
    chat = prepare(model, [say("user", "See", ImageUrl("a"))], images={"a": image})
    prompt = predict_prompt(model.chat, chat, "<|im_start|>", THOUGHT)
    assert image in prompt.segments
    assert Text("<|im_start|>", trusted=False) in prompt.segments


def test_a_template_that_refuses_the_next_turn_gives_nothing():
    refusal = "{% if 'Seven' in messages | string %}{{ raise_exception('no') }}{% endif %}"
    assert predict(Model(refusal + CHATML), task(1)[:1]) is None
