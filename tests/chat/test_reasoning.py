import pytest

from app.core.events import Piece
from app.core.replies import ReasoningDelta, TextDelta
from app.core.sampling import ThinkingBudget
from tests.chat.support import (
    HARMONY,
    OPEN_THINKER,
    THINKER,
    Model,
    Reply,
    parse,
    parse_at_every_split,
    say,
    schema,
)

WITH_TOKENS, WITHOUT_TOKENS = Model(THINKER), Model(THINKER, markers=())
GPT = Model(HARMONY, control=("<|end|>",), markers=("<|start|>", "<|channel|>", "<|message|>"))
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
NUMBER = schema({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})


@pytest.mark.parametrize("model", [WITH_TOKENS, WITHOUT_TOKENS])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nA b.\n</think>\n\n  Yes. ", Reply("  Yes. ", "A b.")),
        ("\n<think></think>Yes.", Reply("Yes.")),
        ("<think>cut sh", Reply("", "cut sh")),
        ("<think>", Reply()),
        ("<thi", Reply("<thi")),
        (" Use <think> and </think>.", Reply(" Use <think> and </think>.")),
    ],
)
def test_reasoning_is_split_out(model, text, expected):
    assert parse_at_every_split(model.prepare(), model.pieces(text)) == expected


def test_a_spelt_out_tag_does_not_end_reasoning_where_there_is_a_token():
    pieces = [
        Piece("<think>", True),
        Piece("The </think> tag"),
        Piece("</think>", True),
        Piece("A"),
    ]
    assert parse(WITH_TOKENS.prepare(), pieces) == Reply("A", "The </think> tag")


def test_a_tag_in_the_last_message_does_not_open_reasoning():
    prepared = WITH_TOKENS.prepare(say("user", "Explain <think>"))
    assert parse(prepared, [Piece("It opens.")]) == Reply("It opens.")


def test_reasoning_streams_as_it_arrives():
    parser = Model(OPEN_THINKER).prepare().parser(3)
    assert parser.in_reasoning
    assert parser.feed([Piece("Hm")]) == [ReasoningDelta(3, "Hm")]
    assert parser.feed([Piece("</think>", True)]) == []
    assert not parser.in_reasoning
    assert parser.feed([Piece("Yes")]) == [TextDelta(3, "Yes")]


def test_control_tokens_that_no_format_uses_are_dropped():
    model = Model()
    assert parse(model.prepare(), model.pieces("a<|im_start|>b")) == Reply("ab")


def test_harmony_channels():
    remark = "<|channel|>commentary<|message|>Wait. <|end|><|start|>assistant"
    pieces = GPT.pieces(ANALYSIS + remark + FINAL + "Yes.")
    assert parse_at_every_split(GPT.prepare(), pieces) == Reply("Wait. Yes.", "Hm.")


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"thinking_budget": 0},
    ],
)
@pytest.mark.parametrize(
    ("model", "ending"),
    [
        (WITH_TOKENS, "assistant\n<think>\n\n</think>\n\n"),
        (Model(OPEN_THINKER), "assistant\n<think>\n</think>"),
        (GPT, "analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_thinking_can_be_turned_off_with_or_without_the_templates_help(model, ending, off):
    prepared = model.prepare(**off)
    assert prepared.text.endswith(ending)
    assert prepared.thinking is None
    assert not prepared.parser(0).in_reasoning


def test_effort_reaches_a_template_that_knows_it_and_is_a_budget_elsewhere():
    prepared = GPT.prepare(reasoning_effort="low")
    assert prepared.text.startswith("Reasoning: low")
    assert prepared.thinking is None
    assert WITH_TOKENS.prepare(reasoning_effort="low").thinking.tokens == 1024
    assert WITH_TOKENS.prepare(reasoning_effort="high").thinking is None


def test_a_budget_says_whether_reasoning_is_already_open():
    budget = ThinkingBudget("<think>", "</think>", is_open=True, tokens=9)
    assert Model(OPEN_THINKER).prepare(thinking_budget=9).thinking == budget
    assert not WITH_TOKENS.prepare(thinking_budget=9).thinking.is_open
    assert Model(markers=()).prepare(thinking_budget=9).thinking is None


@pytest.mark.parametrize(
    ("model", "thought"),
    [
        (WITH_TOKENS, "<think>{ <tool_call></think>\n\n"),
        (WITH_TOKENS, ""),
        (WITHOUT_TOKENS, "<think>{</think>\n\n"),
        (WITHOUT_TOKENS, ""),
        (Model(OPEN_THINKER), "{</think>"),
        (GPT, ANALYSIS + FINAL),
        (GPT, FINAL),
    ],
)
def test_a_schema_applies_after_the_reasoning_and_its_json_is_content(model, thought):
    prepared = model.prepare(output_format=NUMBER)
    assert model.allows(prepared.grammar, thought + '{"n": 7}')
    assert not model.allows(prepared.grammar, thought + '{"n": "7"}')
    assert not model.allows(prepared.grammar, thought)
    assert parse(prepared, model.pieces(thought + '{"n": 7}')).content == '{"n": 7}'


def test_a_schema_leaves_no_room_for_reasoning_that_is_off_or_unexpected():
    reply = '<think></think>{"n": 7}'
    off = WITH_TOKENS.prepare(output_format=NUMBER, enable_thinking=False)
    assert not WITH_TOKENS.allows(off.grammar, reply)
    plain = Model()
    assert not plain.allows(plain.prepare(output_format=NUMBER).grammar, reply)


@pytest.mark.parametrize("model", [WITH_TOKENS, Model(OPEN_THINKER)])
@pytest.mark.parametrize(
    "prefix", [say("assistant", "<think>Let me"), say("assistant", reasoning="Let me")]
)
def test_unfinished_reasoning_is_continued(model, prefix):
    prepared = model.prepare(say("user", "Hi"), prefix)
    assert prepared.text.endswith("Let me")
    assert prepared.text.count("<think>") == 1
    assert parse(prepared, model.pieces(" see.</think>Yes.")) == Reply("Yes.", " see.")


@pytest.mark.parametrize("model", [Model(OPEN_THINKER), GPT])
def test_what_follows_an_answers_prefix_is_content(model):
    prepared = model.prepare(say("user", "Hi"), say("assistant", "My pick is"))
    assert parse(prepared, model.pieces(" oak.")) == Reply(" oak.")
