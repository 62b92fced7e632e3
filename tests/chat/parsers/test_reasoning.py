import pytest

from app.core.events import Piece
from app.core.replies import ReasoningDelta, TextDelta
from app.engine.output.thinking import ThinkingTracker
from tests.chat.support import (
    CHATML,
    HARMONY,
    OPEN_THINKER,
    STOCK,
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
        (Model(OPEN_THINKER), "assistant\n<think>\n\n</think>\n\n"),
        (GPT, "analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_thinking_can_be_turned_off_with_or_without_the_templates_help(model, ending, off):
    prepared = model.prepare(**off)
    assert prepared.text.endswith(ending)
    assert prepared.thinking.budget is None
    assert not prepared.parser(0).in_reasoning


def test_effort_reaches_a_template_that_knows_it_and_is_a_budget_elsewhere():
    prepared = GPT.prepare(reasoning_effort="low")
    assert prepared.text.startswith("Reasoning: low")
    assert prepared.thinking.budget is None
    assert WITH_TOKENS.prepare(reasoning_effort="low").thinking.budget == 1024
    assert WITH_TOKENS.prepare(reasoning_effort="high").thinking.budget is None


def test_a_budget_says_whether_reasoning_is_already_open():
    thinking = Model(OPEN_THINKER).prepare(thinking_budget=9).thinking
    assert (thinking.start, thinking.budget, thinking.closing) == ("reasoning", 9, "\n</think>\n\n")
    assert WITH_TOKENS.prepare(thinking_budget=9).thinking.start == "between"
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


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        (
            CHATML + "{% if enable_thinking is false %}<think>\n\n</think>{{ '\n' }}{% endif %}",
            "\n</think>\n",
        ),
        (CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}", "</think>"),
        (
            "{% for m in messages %}{% if m.reasoning %}<think>{{ m.reasoning }}\n</think>"
            "{% endif %}{{ m.content }}{% endfor %}",
            "\n</think>",
        ),
        ("{# [THINK] #}" + CHATML, "[/THINK]"),
    ],
)
def test_a_budget_closes_the_reasoning_as_the_template_writes_it(template, closing):
    model = Model(template)
    prepared = model.prepare(thinking_budget=9, output_format=NUMBER)
    text = f'{prepared.thinking.opens[0]}Hm{closing}{{"n": 7}}'
    assert prepared.thinking.closing == closing
    assert model.allows(prepared.grammar, text)
    assert parse(prepared, model.pieces(text)) == Reply('{"n": 7}', "Hm")


def test_a_budget_opens_the_answer_unless_a_call_could_come_next():
    assert GPT.prepare(thinking_budget=9).thinking.closing == "<|end|><|start|>assistant" + FINAL
    with_tools = GPT.prepare(thinking_budget=9, tools=(STOCK,))
    assert with_tools.thinking.closing == "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "is_spent"),
    [
        ("Some thought", True),
        ("No <tool_call> here", True),
        ("It has begun to close </th", False),
        ("Hm</think>The answer names <think> as a tag", False),
        ("Hm</think>The answer", False),
        ('<tool_call>\n{"name": "stock", "arguments": {"sku": "A', False),
    ],
)
def test_a_budget_stops_counting_where_the_reasoning_ends(text, is_spent):
    budget = Model(OPEN_THINKER).prepare(thinking_budget=5, tools=(STOCK,)).thinking
    meter = ThinkingTracker(budget, [])
    for character in text:
        meter.count_token()
        meter.read(Piece(character))
    assert meter.is_spent == is_spent


@pytest.mark.parametrize("variable", ["reasoning_effort", "thinking_effort"])
@pytest.mark.parametrize(
    ("asked", "given"),
    [("minimal", "low"), ("low", "low"), ("medium", "high"), ("max", "high"), ("none", "no_think")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(variable, asked, given):
    model = Model(
        f"{{% if {variable} and {variable} not in ['low', 'high', 'no_think'] %}}"
        f"{{{{ raise_exception('effort') }}}}{{% endif %}}{{{{ {variable} }}}}:" + CHATML
    )
    for fields in ({"reasoning_effort": asked}, {"template_kwargs": {"reasoning_effort": asked}}):
        assert model.prepare(**fields).text.startswith(f"{given}:")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>final <|constrain|>JSON<|message|>7", Reply("7")),
        ("<|channel|>commentary <|constrain|>json<|message|>7", Reply("7")),
        ("<|channel|>commentary to=assistant" + ANALYSIS + FINAL + "7", Reply("7", "Hm.")),
        (ANALYSIS + "<|channel|>fin", Reply("", "Hm.")),
        (ANALYSIS.removesuffix("ant"), Reply("", "Hm.")),
    ],
)
def test_no_part_of_a_header_is_content(text, expected):
    assert parse_at_every_split(GPT.prepare(), GPT.pieces(text)) == expected


WRAPPING = Model(
    "{# <|open|>message #}" + CHATML + "<|open|>think<|sep|>",
    control=("<|open|>", "<|close|>", "<|sep|>"),
)
WRAPPED = "<|open|>response<|sep|>7<|close|>response<|sep|><|close|>message<|sep|>"


@pytest.mark.parametrize("closing", ["<|close|>think<|sep|>", ""])
def test_tags_round_an_answer_are_not_content_wherever_the_reply_is_cut(closing):
    pieces = WRAPPING.pieces("Hm." + closing + WRAPPED)
    for end in range(len("Hm."), len(pieces)):
        assert parse(WRAPPING.prepare(), pieces[:end]) in (Reply("", "Hm."), Reply("7", "Hm."))
    for fields in ({"tools": (STOCK,)}, {"output_format": schema({"type": "integer"})}):
        prepared = WRAPPING.prepare(**fields)
        assert WRAPPING.allows(prepared.grammar, "Hm." + closing + WRAPPED)
        assert parse_at_every_split(prepared, pieces) == Reply("7", "Hm.")


def test_a_plain_tag_encloses_an_answer_only_after_reasoning():
    model = Model("{# <think></think> and write your response between <response> #}" + CHATML)
    answer = "<response>7</response>"
    assert parse(model.prepare(), model.pieces("<think>Hm.</think>" + answer)) == Reply("7", "Hm.")
    assert parse(model.prepare(), model.pieces(answer)) == Reply(answer)


def test_a_closing_tag_at_the_start_is_empty_reasoning():
    assert parse(WITH_TOKENS.prepare(), WITH_TOKENS.pieces("</think>\n\n7")) == Reply("7")
