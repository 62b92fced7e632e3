"""Calls that stray from their template, and calls in the less common syntaxes."""

import json
import re
from dataclasses import replace
from itertools import product

import pytest

from app.chat.formats.tools import FORMATS
from app.core.requests import Tool
from tests.chat.parsers.test_tools import (
    TOOLS,
    XML,
    calls_of,
    model_of,
    one,
    with_and_without_tokens,
)
from tests.chat.support import Reply, parse, parse_at_every_split, schema

SEVEN = ("stock", {"sku": "7"})
BARE = XML.removeprefix("<tool_call>\n")


def read(model, text, tools=TOOLS, split=parse_at_every_split, **fields):
    """The reply, which the grammar must allow."""
    prepared = model.prepare(tools=tools, **fields)
    assert model.allows(prepared.grammar, text)
    return split(prepared, model.pieces(text))


@with_and_without_tokens
@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name != "llama4" and not FORMATS[name].alone]
)
def test_a_call_that_opens_inside_the_reasoning_ends_it(name, tokens):
    model = model_of(name, tokens)
    prepared = model.prepare(tools=TOOLS)
    for ending in ("", "</think>"):
        text = "<think>Hm.\n" + one(name, "stock", sku="7") + ending
        reply = parse(prepared, *([piece] for piece in model.pieces(text)))
        assert (reply.reasoning, reply.content, calls_of(reply)) == ("Hm.", "", [SEVEN])
        assert model.allows(prepared.grammar, text)
    invalid = "<think>Hm.\n" + one(name, "stock", colour="red")
    assert not any(model.allows(prepared.grammar, invalid + end) for end in ("", "</think>Hi."))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_may_mention_the_tag_before_it_makes_a_call(choice):
    thought = "A <tool_call> needs <tool_call>\n<function=NAME>."
    reply = read(model_of("qwen-xml"), f"<think>{thought}{XML}", tool_choice=choice)
    assert (reply.reasoning, calls_of(reply)) == (thought, [SEVEN])


@with_and_without_tokens
@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (BARE, "", 1),
        ("Wait.\n\n" + BARE, "Wait.", 1),
        (BARE.removesuffix("\n</tool_call>"), "", 1),
        (f"{BARE}\n{XML}\n{BARE}", "", 3),
        ("\n".join([BARE.removesuffix("\n</tool_call>")] * 2), "", 2),
    ],
)
def test_a_function_tag_without_its_outer_tag_is_a_call(text, content, count, tokens):
    reply = read(model_of("qwen-xml", tokens), text)
    assert (reply.content, calls_of(reply)) == (content, [SEVEN] * count)


@with_and_without_tokens
def test_a_bare_call_is_constrained_and_a_tag_that_names_no_tool_is_text(tokens):
    model, text = model_of("qwen-xml", tokens), "#include <functional>\n<function=other>\n"
    assert read(model, text) == Reply(text)
    assert not model.allows(model.prepare(tools=TOOLS).grammar, BARE.replace("sku", "colour"))


UNTAGGED = '{"name": "stock", "arguments": {"sku": "7"}}'


@with_and_without_tokens
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>\n\n"])
@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("hermes", UNTAGGED, 1),
        ("hermes", f"{UNTAGGED}\n</tool_call>", 1),
        ("hermes", f"{UNTAGGED}\n{UNTAGGED}\n<tool_call>\n{UNTAGGED}\n</tool_call>", 3),
        ("hermes", UNTAGGED.replace(" ", ""), 1),
        ("hermes", json.dumps(json.loads(UNTAGGED), indent=2), 1),
        ("llama3", UNTAGGED, 1),
        ("llama3", "<|python_tag|>" + UNTAGGED, 1),
    ],
)
def test_an_answer_that_starts_as_a_call_is_one(name, text, count, thought, tokens):
    model = model_of(name, tokens)
    for choice in ("auto", "required"):
        reply = read(model, thought + text, tool_choice=choice)
        assert (reply.content, calls_of(reply)) == ("", [SEVEN] * count)
    assert not model.allows(model.prepare(tools=TOOLS).grammar, text.replace("sku", "colour"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write this: " + UNTAGGED),
        ("hermes", UNTAGGED.replace("stock", "stockholm")),
        ("hermes", '{"name": "stock", "left": 7}'),
        ("llama4", "[1] See [stock] and [stockholm(north)]."),
    ],
)
def test_other_json_and_brackets_are_content(name, text):
    assert read(model_of(name), text) == Reply(text)


@pytest.mark.parametrize("name", ["hermes", "llama3", "llama4", "qwen-xml"])
@pytest.mark.parametrize("start", ["\n", "\n\n", "{"])
def test_beside_a_schema_no_layout_leaves_only_a_call(name, start):
    model, wanted = model_of(name), {"properties": {"left": {"const": 7}}, "required": ["left"]}
    grammar = model.prepare(
        tools=TOOLS, output_format=schema(wanted), enable_thinking=False
    ).grammar
    assert model.allows(grammar, start.strip("{") + '{"left": 7}')
    for other in (" ", "{\n", "{ "):
        assert not model.can_start(grammar, start.strip("{") + other)


@with_and_without_tokens
@pytest.mark.parametrize("space", ["", " ", "\n\n", "\r\n", "\n    "])
@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if not form.alone])
def test_any_whitespace_may_stand_round_calls(name, space, tokens):
    form = FORMATS[name]
    # A line break in an opening's first tag, or after a bare value's tag, has a meaning.
    fields = ("middle", "close", "after") + ("open", "before") * ("Action" not in form.before)
    spaced = {field: re.sub(r"\n\s*", space, getattr(form, field)) for field in fields}
    other = replace(form, **spaced, between=space + form.between.strip() + space)
    count = 1 if form.single else 2
    text = space + other.write([SEVEN] * count) + space
    for choice in ("auto", "required"):
        reply = read(model_of(name, tokens), text, tool_choice=choice, split=parse)
        assert (reply.content, calls_of(reply)) == ("", [SEVEN] * count)


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("mistral-v11", '[TOOL_CALLS]stock[ARGS]{"sku": "7"}', ""),
        ("mistral-nemo", f"[TOOL_CALLS][{UNTAGGED}]", ""),
        ("hermes", f"<tool_call>{UNTAGGED.replace(' ', '')}</tool_call>", ""),
        ("gemma", one("gemma", "stock", sku="7") + "Looking.", "Looking."),
        ("llama4", 'Wait. [stock(sku="7")]', "Wait."),
        ("llama4", "<|python_start|>[stock(sku='7')]<|python_end|>", ""),
        (
            "deepseek-v4.1",
            '<|DSML| calls>\n<|DSML| invoke name="stock">\n<|DSML| parameter name="sku" '
            'string="true">7</|DSML| parameter>\n</|DSML| invoke>\n</|DSML| calls>'.replace(
                "|", "\uff5c"
            ),
            "",
        ),
    ],
)
@with_and_without_tokens
def test_what_a_familys_own_parser_takes(name, text, content, tokens):
    model = model_of(name, tokens)
    reply = read(model, text)
    assert (reply.content, calls_of(reply)) == (content, [SEVEN])
    assert not model.allows(model.prepare(tools=TOOLS).grammar, text.replace("sku", "colour"))


@with_and_without_tokens
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *product(["qwen-xml", "minimax", "muse"], ["a </parameter> b", "</parameter></b>"]),
        ("qwen-xml", "<parameter>x</parameter>\n<parameter>y</parameter>\n<b/>"),
        ("qwen-xml", "x</parameter>"),
    ],
)
def test_a_value_may_hold_its_closing_tag(name, value, tokens):
    model, text = model_of(name, tokens), one(name, "stock", sku=value)
    assert calls_of(read(model, text)) == [("stock", {"sku": value})]
    # The real tag still closes the value, so the rest of the call is constrained.
    twice = one(name, "stock", sku=value, colour="red")
    assert not model.allows(model.prepare(tools=TOOLS).grammar, twice)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(("key", "written"), [("a&b", "a&amp;b"), ('"c"', "&quot;c&quot;")])
def test_a_key_loses_the_entities_that_its_template_writes(key, written, listed):
    parameters = {"properties": {key: {"type": "string"}}} if listed else {"type": "object"}
    text = one("kimi-k3", "put", KEY="&amp;").replace("KEY", written)
    reply = read(model_of("kimi-k3"), text, (Tool("put", parameters=parameters),))
    assert calls_of(reply) == [("put", {key: "&amp;"})]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "deepseek-v4", "lfm2"])
def test_a_required_call_may_follow_the_line_breaks_that_templates_put_before_one(name):
    text = "\n\n" + one(name, "stock", sku="7")
    reply = read(model_of(name), text, tool_choice="required", enable_thinking=False)
    assert (reply.content, calls_of(reply)) == ("", [SEVEN])


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>analysis to=functions.stock <|constrain|>json",
        " to=functions.stock<|channel|>analysis json",
        " to=functions.stock<|channel|>commentary",
    ],
)
def test_harmony_calls_on_either_channel(head):
    assert calls_of(read(model_of("harmony"), head + '<|message|>{"sku": "7"}')) == [SEVEN]


def test_a_call_that_says_no_tool_is_needed_is_followed_by_the_answer():
    model, no_call = model_of("command-r"), one("command-r", "directly-answer")
    assert read(model, no_call + "\nHi.") == Reply("Hi.")
    assert not model.allows(model.prepare(tools=TOOLS).grammar, no_call)


def test_a_guarded_string_loses_its_guard():
    text = one("minicpm", "stock", sku="<![CDATA[a < b[c[0]]]]>")
    assert calls_of(read(model_of("minicpm"), text)) == [("stock", {"sku": "a < b[c[0]]"})]


@pytest.mark.parametrize(
    ("wanted", "literal", "value"),
    [
        ({"type": "string"}, r"""'it\'s "x", (y)'""", 'it\'s "x", (y)'),
        ({"type": "string"}, "'a\nb\\n'", "a\nb\n"),
        ({"type": "string"}, r"'\xe1\u00e1\U0001f9a9\ud83e\udda9'", "áá🦩🦩"),
        ({"type": "string"}, r"'\d \u12 \UFFFFFFFF'", r"\d \u12 \UFFFFFFFF"),
        ({"enum": ["é", "b"]}, "'é'", "é"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["number", "null"]}, "None", None),
        ({"type": "number"}, "-1.5e3", -1500),
        ({"type": "array", "items": {"type": "string"}}, "['a', \"b\"]", ["a", "b"]),
        (
            {"properties": {"a": {}, "b": {}}},
            "{'b': [False], \"a\": null}",
            {"a": None, "b": [False]},
        ),
    ],
)
def test_pythons_literals(wanted, literal, value):
    tool = Tool("put", parameters={"properties": {"n": {"type": "integer"}, "v": wanted}})
    text = f"<|tool_call_start|>[put(v={literal}, n=1)]<|tool_call_end|>"
    assert calls_of(read(model_of("lfm2"), text, (tool,))) == [("put", {"v": value, "n": 1})]


@with_and_without_tokens
@pytest.mark.parametrize(
    ("wanted", "value"),
    [
        ({"type": "string"}, "7"),
        ({"type": "string"}, ""),
        ({"type": "integer"}, 7),
        ({"type": "array", "items": {"type": "string"}}, []),
        ({"type": "array", "items": {"properties": {"a": {"type": "string"}}}}, [{"a": "1"}, {}]),
        ({"properties": {"item": {"type": "boolean"}}}, {"item": True}),
        ({}, {"a": [1, "b"]}),
    ],
)
def test_elements_take_their_types_from_the_schema(wanted, value, tokens):
    tool = Tool("put", parameters={"properties": {"v": wanted}})
    reply = read(model_of("minimax-m3", tokens), one("minimax-m3", "put", v=value), (tool,))
    assert json.loads(reply.calls[0][1]) == {"v": value}


@pytest.mark.parametrize("name", ["lfm2", "minimax-m3"])
def test_parameters_come_in_any_order_once_each_with_the_required_ones(name):
    integer = {"type": "integer"}
    tool = Tool("put", parameters={"properties": dict.fromkeys("abc", integer), "required": ["b"]})
    model = model_of(name)
    grammar = model.prepare(tools=(tool,)).grammar
    assert model.allows(grammar, one(name, "put", c=1, b=1, a=1))
    assert not model.allows(grammar, one(name, "put", c=1, a=1))
    twice = one(name, "put", b=1, z=1).replace("z", "b")
    assert not model.allows(grammar, twice)


@pytest.mark.parametrize("name", ["harmony", "llama3", "muse", "qwen-xml", "hermes"])
def test_hundreds_of_tools_leave_every_spelling_open(name):
    tools = tuple(Tool(f"tool_{number}") for number in range(300))
    model = model_of(name)
    assert model.allows(model.prepare(tools=tools).grammar, one(name, "tool_212"))
