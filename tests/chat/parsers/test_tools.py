import json
from dataclasses import replace
from functools import cache
from itertools import islice

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.chat.formats.tools import FORMATS
from app.config.settings import Limits
from app.core.call_syntax import named
from app.core.errors import InvalidRequestError
from app.core.events import Piece
from app.core.replies import TextDelta, ToolCallArguments
from app.core.requests import NamedTool, Tool, ToolCall
from tests.chat.support import (
    CHATML,
    MESSAGE_TEMPLATES,
    SPECIAL,
    STOCK,
    THINKER,
    Model,
    Reply,
    parse,
    parse_at_every_split,
    say,
    schema,
)

PING = Tool("ping")
ORDER = Tool(
    "stock_order",
    strict=True,
    parameters={
        "type": "object",
        "properties": {
            "address": {"$ref": "#/$defs/address"},
            "code": {"type": "string", "pattern": r"^\w\d{3}$"},
            "count": {"type": "integer", "minimum": 1, "maximum": 99},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "size": {"enum": ["1", "large"]},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["code", "note"],
        "additionalProperties": False,
        "$defs": {"address": {"type": "object", "properties": {"city": {"const": "Ys"}}}},
    },
)
TOOLS = (STOCK, ORDER, PING)
SIDE_BY_SIDE = [name for name, form in FORMATS.items() if not form.single]

every_format = pytest.mark.parametrize("name", FORMATS)
with_and_without_tokens = pytest.mark.parametrize("tokens", [True, False])


@cache
def model_of(name, tokens=True):
    template = MESSAGE_TEMPLATES.get(name, THINKER)
    specials = SPECIAL.findall(" ".join([template, *FORMATS[name].literals()]))
    markers = [token for token in specials if "im_" not in token] if tokens else []
    return Model(template, markers=markers, tool_format=name)


def calls_of(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


def one(name, tool, **arguments):
    return FORMATS[name].write([(tool, arguments)])


SKU = '{"sku": "7"}'
XML = "<tool_call>\n<function=stock>\n<parameter=sku>\n7\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "stock", "arguments": ' + SKU + "}\n</tool_call>"),
        ("qwen-xml", XML),
        ("qwen-xml", XML.replace("7\n", "7")),
        ("llama3", '{"name": "stock", "parameters": ' + SKU + "}"),
        ("llama3", '<|python_tag|>{"name": "stock", "parameters": ' + SKU + "}"),
        ("mistral", "[TOOL_CALLS]stock[ARGS]" + SKU),
        ("mistral-nemo", '[TOOL_CALLS][{"name": "stock", "arguments": ' + SKU + ', "id": "a1"}]'),
        ("harmony", "<|channel|>commentary to=functions.stock <|constrain|>json<|message|>" + SKU),
        ("gemma", '<|tool_call>call:stock{sku:<|"|>7<|"|>}<tool_call|>'),
        ("glm", "<tool_call>stock\n<arg_key>sku</arg_key>\n<arg_value>7</arg_value>\n</tool_call>"),
    ],
)
def test_calls_as_each_family_writes_them(name, text):
    model = model_of(name)
    prepared = model.prepare(tools=TOOLS)
    assert model.allows(prepared.grammar, text)
    assert calls_of(parse(prepared, model.pieces(text))) == [("stock", {"sku": "7"})]


@every_format
@with_and_without_tokens
def test_calls_after_reasoning_parse_the_same_at_every_split(name, tokens):
    model, form = model_of(name, tokens), FORMATS[name]
    calls = [("stock", {"sku": ' a "}\\\n<b> 🦩 '}), ("ping", {})][: 1 if form.single else 2]
    reasoning = model.chat.template.reasoning
    remark = "" if form.alone else "Checking.\n\n"
    thought = "Hm." if reasoning.open else ""
    text = (thought and reasoning.open + thought + reasoning.close) + remark + form.write(calls)
    prepared = model.prepare(tools=TOOLS)
    reply = parse_at_every_split(prepared, model.pieces(text))
    assert (reply.reasoning, reply.content, calls_of(reply)) == (thought, remark.strip(), calls)
    assert model.allows(prepared.grammar, text)


@every_format
def test_values_keep_their_types(name):
    model = model_of(name)
    arguments = {"address": {"a": [1.5, {"b": "x,y"}]}, "count": 2, "note": None, "size": "1"}
    pieces = model.pieces(one(name, "stock_order", **arguments))
    assert calls_of(parse(model.prepare(tools=TOOLS), pieces)) == [("stock_order", arguments)]


@every_format
@with_and_without_tokens
def test_whatever_the_grammar_lets_a_model_write_is_a_valid_call(name, tokens):
    model, schemas = model_of(name, tokens), {tool.name: tool.parameters for tool in TOOLS}
    # Without their tokens, chance nearly always runs one of these formats' calls into the next.
    is_parallel = tokens or name not in ("muse", "inkling")
    fields = {"tool_choice": "required", "parallel_tool_calls": is_parallel}
    prepared = model.prepare(tools=TOOLS, enable_thinking=False, **fields)
    finished = filter(None, (model.babble(prepared.grammar, seed) for seed in range(100)))
    replies = list(islice(finished, 3))
    assert replies
    for pieces in replies:
        reply = parse(prepared, pieces)
        assert reply.calls
        assert reply.content == ""
        for tool, arguments in calls_of(reply):
            jsonschema.validate(arguments, schemas[tool])


@every_format
@with_and_without_tokens
def test_auto_leaves_text_free_and_constrains_a_call_once_it_opens(name, tokens):
    model = model_of(name, tokens)
    prepared, header = model.prepare(tools=TOOLS), model.chat.template.reasoning.answer
    for text in ('{"name": "Ada"} <b>', "Use </think>.\n"):
        assert model.allows(prepared.grammar, header + text)
        assert parse(prepared, model.pieces(header + text)) == Reply(text)
    assert model.allows(prepared.grammar, one(name, "ping"))
    assert not model.allows(prepared.grammar, one(name, "stock", colour="red"))


@every_format
def test_a_named_tool_is_called_exactly_once(name):
    model = model_of(name)
    grammar = model.prepare(tools=TOOLS, tool_choice=NamedTool("ping")).grammar
    assert model.allows(grammar, one(name, "ping"))
    assert not model.allows(grammar, one(name, "stock", sku="A1"))
    assert not model.allows(grammar, FORMATS[name].write([("ping", {})] * 2))
    assert not model.allows(grammar, "Good morning.")


@every_format
@with_and_without_tokens
def test_a_response_schema_allows_a_call_or_matching_content(name, tokens):
    model = model_of(name, tokens)
    prepared = model.prepare(tools=TOOLS, output_format=schema({"type": "object"}))
    header, content = model.chat.template.reasoning.answer, '{"name": "stock", "left": 7}'
    assert model.allows(prepared.grammar, one(name, "stock", sku="A1"))
    assert model.allows(prepared.grammar, header + content)
    assert not model.allows(prepared.grammar, header + "Seven.")
    assert parse(prepared, model.pieces(header + content)) == Reply(content)


@pytest.mark.parametrize("name", SIDE_BY_SIDE)
def test_parallel_calls_can_be_turned_off(name):
    model, twice = model_of(name), FORMATS[name].write([("ping", {})] * 2)
    assert model.allows(model.prepare(tools=TOOLS).grammar, twice)
    assert not model.allows(model.prepare(tools=TOOLS, parallel_tool_calls=False).grammar, twice)


@pytest.mark.parametrize("name", ["glm", "gemma", "minimax-m3", "deepseek-v4"])
@pytest.mark.parametrize(
    ("wanted", "value"),
    [
        ({"type": "integer", "minimum": 7, "maximum": 9}, 9),
        ({"type": "integer", "multipleOf": 3, "maximum": 9}, 9),
        ({"type": "string", "pattern": "^[a-z]+$", "allOf": [{"pattern": "^(ab|ab1)$"}]}, "ab"),
        ({"type": "string", "pattern": "b", "maxLength": 2}, "ab"),
    ],
)
def test_a_value_that_can_go_no_further_is_closed(name, wanted, value):
    model, tool = model_of(name), Tool("set", parameters={"properties": {"x": wanted}})
    grammar = model.prepare(tools=(tool,), tool_choice="required", enable_thinking=False).grammar
    assert model.can_write(grammar, one(name, "set", x=value))


TEXT_OR_LIST_OF_ONE_TYPE = {
    "anyOf": [
        {"type": "string"},
        {"type": "array", "items": {"type": "integer"}},
        {"type": "array", "items": {"type": "boolean"}},
    ]
}


@pytest.mark.parametrize("name", ["qwen-xml", "minimax-m3"])
@pytest.mark.parametrize(
    ("wanted", "value"),
    [
        ({"type": ["string", "array"], "items": {"type": "string"}}, "[1, 2]"),
        ({"type": ["string", "array"], "items": {"type": "string"}}, ["a"]),
        ({"type": ["string", "object"], "required": ["k"]}, '{"z": 1}'),
        ({"type": ["string", "array"], "maxItems": 1}, "[1, 2]"),
        ({"type": ["string", "array"], "minItems": 1}, "[]"),
        ({"type": ["string", "array"], "items": False}, "[1]"),
        ({"type": ["string", "object"], "maxProperties": 1}, '{"y": 1, "z": 1}'),
        ({"type": ["string", "object"], "additionalProperties": False}, '{"z": 1}'),
        (TEXT_OR_LIST_OF_ONE_TYPE, "[1, true]"),
        (TEXT_OR_LIST_OF_ONE_TYPE, [1, 2]),
        ({"enum": ["1", 3]}, "1"),
        ({"enum": ["1", 3]}, 3),
        ({"enum": ["None", None]}, "None"),
    ],
)
def test_bare_text_is_read_as_json_only_if_that_is_valid(name, wanted, value):
    model = model_of(name)
    prepared = model.prepare(tools=(Tool("set", parameters={"properties": {"x": wanted}}),))
    reply = parse(prepared, model.pieces(one(name, "set", x=value)))
    assert calls_of(reply) == [("set", {"x": value})]


@pytest.mark.parametrize("text", ['say "hi"', r"don\'t", "two\nlines"])
def test_a_constrained_python_string_may_be_in_single_quotes(text):
    model, wanted = model_of("lfm2"), {"type": "string", "minLength": 1}
    grammar = model.prepare(tools=(Tool("set", parameters={"properties": {"x": wanted}}),)).grammar
    assert model.allows(grammar, one("lfm2", "set", x="~").replace('"~"', f"'{text}'"))


def test_a_tagged_value_may_be_spelt_as_python_prints_it():
    properties = {"flag": {"type": "boolean"}, "text": {"type": "string"}}
    model, call = model_of("qwen-xml"), one("qwen-xml", "set", flag="True", text="True")
    prepared = model.prepare(tools=(Tool("set", parameters={"properties": properties}),))
    assert model.allows(prepared.grammar, call)
    assert calls_of(parse(prepared, model.pieces(call))) == [
        ("set", {"flag": True, "text": "True"})
    ]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma", "lfm2", "minimax-m3"])
class TestSchemas:
    def grammar(self, name, sku, **options):
        tool = Tool("stock", parameters={"properties": {"sku": sku}}, **options)
        return model_of(name).prepare(tools=(tool, PING)).grammar

    def allows(self, name, grammar, value):
        return model_of(name).allows(grammar, one(name, "stock", sku=value))

    def test_patterns_are_enforced(self, name):
        anchored = self.grammar(name, {"type": "string", "pattern": r"^\w\d{3}$"})
        assert self.allows(name, anchored, "A123")
        assert not self.allows(name, anchored, "A1234")
        unanchored = self.grammar(name, {"type": "string", "pattern": r"\d{3}"})
        assert self.allows(name, unanchored, "no. 123!")
        assert not self.allows(name, unanchored, "no. 12")

    def test_a_long_string_and_a_tool_without_parameters_can_both_be_called(self, name):
        grammar = self.grammar(name, {"type": "string", "maxLength": 50000}, strict=True)
        assert self.allows(name, grammar, "A1")
        assert model_of(name).allows(grammar, one(name, "ping"))

    def test_a_constrained_string_stays_a_string(self, name):
        tool = Tool("stock", parameters={"properties": {"sku": {"type": "string", "minLength": 1}}})
        model = model_of(name)
        prepared = model.prepare(tools=(tool,))
        for value in "123", "true", '"quoted"', "two\nlines":
            call = one(name, "stock", sku=value)
            assert model.allows(prepared.grammar, call)
            assert calls_of(parse(prepared, model.pieces(call))) == [("stock", {"sku": value})]
        assert not self.allows(name, prepared.grammar, "")

    def test_only_the_keyword_that_cannot_be_enforced_is_relaxed(self, name):
        to = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$", "maxLength": 5}
        parameters = {"properties": {"level": {"enum": ["P1"]}, "to": to}, "required": ["level"]}
        model = model_of(name)
        grammar = model.prepare(tools=(Tool("page", parameters=parameters),)).grammar
        assert grammar.relaxed == ("page.to.pattern",)
        assert model.allows(grammar, one(name, "page", to=".", level="P1"))
        for bad in {"to": "a@b"}, {"level": "P3"}, {"level": "P1", "to": "ab@c.d"}, {"KEY": "V"}:
            assert not model.allows(grammar, one(name, "page", **bad))

    def test_a_loose_tool_that_no_call_could_meet_takes_any_object(self, name):
        tool = Tool("stock", parameters={"properties": {"sku": False}, "required": ["sku"]})
        grammar = model_of(name).prepare(tools=(tool, PING)).grammar
        assert grammar.relaxed == ("stock.parameters",)
        assert model_of(name).allows(grammar, one(name, "stock", anything=["goes", {"a": 1}]))
        assert not model_of(name).allows(grammar, one(name, "ping", anything="goes"))

    @pytest.mark.parametrize("count", [40, 100])
    def test_many_properties_come_in_any_order_and_the_grammar_grows_in_step(self, name, count):
        def grammar(count):
            properties = {f"key{n}": {"type": "integer"} for n in range(count)}
            tool = Tool("stock", parameters={"properties": properties, "required": ["key7"]})
            return model_of(name).prepare(tools=(tool,)).grammar

        many, model = grammar(count), model_of(name)
        backwards = {f"key{n}": n for n in reversed(range(count))}
        assert model.allows(many, one(name, "stock", **backwards))
        assert not model.allows(many, one(name, "stock", key8=1))
        twice = one(name, "stock", key7=1, key8=2, key9=3).replace("key9", "key8")
        assert not model.allows(many, twice)
        assert len(many.source) < 2.1 * len(grammar(count // 2).source)

    def test_a_map_takes_ordinary_names(self, name):
        grammar = self.grammar(name, {"type": "object", "additionalProperties": {"type": "string"}})
        assert self.allows(name, grammar, {"New York": "a", "src/a.py": "b", "@type": "c"})

    def test_a_tool_that_is_too_complex_costs_no_other_its_schema(self, name):
        unions = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(13)]
        grammar = self.grammar(name, {"allOf": unions})
        assert grammar.relaxed == ("stock.parameters",)

    def test_a_strict_tool_that_cannot_be_compiled_is_refused(self, name):
        with pytest.raises(InvalidRequestError, match=r"`stock`.*uniqueItems"):
            self.grammar(name, {"type": "array", "uniqueItems": True}, strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>hi</tool_call>",
        'See <tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call> ',
        '<tool_call>{"name": "stock", "arguments": 7}',
        '{"name": "sto',
    ],
)
@with_and_without_tokens
def test_what_does_not_parse_is_content(text, tokens):
    model = model_of("hermes", tokens)
    assert parse_at_every_split(model.prepare(tools=TOOLS), model.pieces(text)) == Reply(text)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_callable_tools_a_call_is_content(fields):
    model, text = model_of("hermes"), one("hermes", "stock", sku="A1")
    prepared = model.prepare(**fields)
    assert parse(prepared, model.pieces(text)) == Reply(text)
    assert prepared.grammar is None
    assert "stock" not in prepared.text


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma", "glm"])
def test_arguments_stream_and_a_cut_call_does_not_look_complete(name):
    model = model_of(name)
    parser = model.prepare(tools=TOOLS).parser(0)
    start = one(name, "stock", sku="A1~").partition("~")[0]
    assert parser.feed(model.pieces(start))[-1].text.endswith('"A1')
    assert parser.feed([Piece("23")]) == [ToolCallArguments(0, 0, "23")]
    assert parser.flush() == []


@pytest.mark.parametrize(
    "markers", [["<think>", "</think>"], ["<think>", "</think>", "<tool_call>"]]
)
def test_a_tag_mentioned_in_reasoning_opens_no_call(markers):
    model, text = Model(THINKER, markers=markers), "<think>No <tool_call> needed.</think>Hi."
    prepared = model.prepare(tools=TOOLS)
    assert model.allows(prepared.grammar, text)
    assert parse(prepared, model.pieces(text)) == Reply("Hi.", "No <tool_call> needed.")


def test_each_call_has_its_own_id():
    model = model_of("hermes")
    pieces = model.pieces(FORMATS["hermes"].write([("ping", {})] * 2))
    events = model.prepare(tools=TOOLS).parser(0).feed(pieces)
    assert len({event.id for event in events if hasattr(event, "id")}) == 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": NamedTool("other")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": (STOCK, STOCK)}, "tools"),
        ({"tools": (Tool("a\nb"),)}, "tools"),
        ({"tools": (Tool("big", "x" * 2000),)}, "tools"),
        ({"tools": (Tool("list", parameters={"type": "array"}, strict=True),)}, "tools"),
    ],
)
def test_bad_tools_are_refused(fields, param):
    with pytest.raises(InvalidRequestError) as refusal:
        Model(limits=Limits(schema_size=2000)).prepare(**fields)
    assert refusal.value.param == param


GLM_WITHOUT_BREAKS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
    "{% endfor %}{% endfor %}"
)


def test_the_format_and_its_whitespace_come_from_the_template():
    model = Model(GLM_WITHOUT_BREAKS)
    text = "<tool_call>stock<arg_key>sku</arg_key><arg_value>A1</arg_value></tool_call>"
    call = say("assistant", tool_calls=(ToolCall("c1", "stock", '{"sku": "A1"}'),))
    prepared = model.prepare(say("user", "Hi"), call, say("tool", "7"), tools=TOOLS)
    assert model.chat.template.format_name == "glm"
    assert text in prepared.text
    assert model.allows(prepared.grammar, text * 2)


@pytest.mark.parametrize("model", [Model(CHATML), Model(GLM_WITHOUT_BREAKS, tool_format="generic")])
def test_the_generic_format_explains_itself(model):
    text = model.prepare(say("system", "Be brief."), say("user", "Hi"), tools=(STOCK,)).text
    assert "Be brief.\n\nYou can call these functions" in text
    assert json.dumps(STOCK.parameters) in text
    assert '<tool_call>\n{"name": "NAME"' in text


@every_format
@settings(derandomize=True, deadline=None, max_examples=25)
@given(data=st.data())
def test_any_output_parses_and_the_split_never_matters(name, data):
    model, form = model_of(name, data.draw(st.booleans())), FORMATS[name]
    reasoning = model.chat.template.reasoning
    fragments = [named(literal, "stock", "0") for literal in form.literals()]
    fragments += [reasoning.open, reasoning.close, reasoning.answer, *'{}[]",:\\\n <a7']
    call = one(name, "stock_order", note="x", tags=["y"], count=1)
    parts = st.sampled_from(fragments) | st.integers(0, len(call)).map(lambda n: call[:n])
    pieces = model.pieces("".join(data.draw(st.lists(parts, max_size=12))))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(pieces)), max_size=5)))
    batches = [pieces[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    prepared = model.prepare(tools=TOOLS)
    whole = parse(prepared, pieces)
    assert parse(prepared, *batches) == whole
    assert parse(prepared, *([piece] for piece in pieces)) == whole
    # No stand-in for a token may leak: text with one cannot be encoded.
    assert json.dumps(vars(whole), ensure_ascii=False).encode()


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["a", "string", "object", "#"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "properties", "required", "enum", "items", "anyOf", "$ref"]),
            values,
            max_size=3,
        )
    ),
)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(value=JSON_VALUES)
def test_no_schema_of_a_loose_tool_sinks_the_request(name, value):
    shapes = [{"properties": {"a": value}}, value if isinstance(value, dict) else {"type": value}]
    tools = tuple(replace(PING, name=f"t{n}", parameters=shape) for n, shape in enumerate(shapes))
    model = model_of(name)
    assert model.allows(model.prepare(tools=(*tools, PING)).grammar, one(name, "ping"))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm"])
@pytest.mark.parametrize(
    ("target", "good", "bad"),
    [("#", {"size": 1}, {"size": 2}), ("#", {}, []), ("#/properties/size", 1, 2)],
)
def test_a_reference_means_the_same_inside_a_parameter(name, target, good, bad):
    properties = {"size": {"const": 1}, "parts": {"type": "array", "items": {"$ref": target}}}
    tool = Tool("box", strict=True, parameters={"type": "object", "properties": properties})
    model = model_of(name)
    grammar = model.prepare(tools=(tool,), tool_choice="required").grammar
    assert model.allows(grammar, one(name, "box", parts=[good]))
    assert not model.allows(grammar, one(name, "box", parts=[bad]))


def cuts_of_a_call(name):
    """The parser and its events, for a reply that ends after each piece in turn."""
    model = model_of(name)
    prepared, pieces = model.prepare(tools=TOOLS), model.pieces(one(name, "stock", sku="A1"))
    for end in range(len(pieces) + 1):
        parser = prepared.parser(0)
        yield parser, parser.feed(pieces[:end]) + parser.flush()


@every_format
def test_the_parser_knows_when_a_reply_ends_inside_a_call(name):
    for parser, events in cuts_of_a_call(name):
        arguments = "".join(each.text for each in events if isinstance(each, ToolCallArguments))
        assert parser.was_cut_in_call == (parser.called_tools and not arguments.endswith("}"))
    assert parser.called_tools


@every_format
def test_closing_markup_that_is_cut_short_is_not_content(name):
    for parser, events in cuts_of_a_call(name):
        if parser.called_tools:
            assert [each.text for each in events if isinstance(each, TextDelta)] == []


@every_format
@with_and_without_tokens
def test_a_call_that_is_cut_before_its_arguments_is_not_content(name, tokens):
    model, form = model_of(name, tokens), FORMATS[name]
    prepared = model.prepare(tools=TOOLS)
    text = form.write([("stock", {"sku": "A1"})] * (1 if form.single else 2))
    # Until a tag or the name, the text could be the start of an answer.
    tag = prepared.spec.triggers[0] if prepared.spec.triggers and name != "llama4" else ""
    certain = model.pieces(text.partition("stock")[0] + "stock")
    shortest = len(tag) if tag else len(certain)
    pieces = model.pieces(text)
    for end in range(shortest, len(pieces)):
        assert parse(prepared, pieces[:end]).content == "", pieces[:end]


def test_the_same_tools_reuse_their_grammar_and_others_do_not():
    def grammar(text, constant):
        tool = Tool("f", parameters={"properties": {"x": {"const": constant}}})
        return model_of("hermes").prepare(say("user", text), tools=(tool,)).grammar

    assert grammar("First turn", 1) is grammar("Second turn", 1)
    assert grammar("First turn", 1) != grammar("First turn", True)


def test_a_model_that_pads_after_its_call_is_left_only_the_end():
    model = model_of("hermes", False)
    grammar = model.prepare(tools=TOOLS, enable_thinking=False, tool_choice="required").grammar
    call = one("hermes", "stock", sku="a")
    assert model.allows(grammar, call + "\n\n" + call)
    assert model.allows(grammar, call + "\n" * 16)
    assert not model.can_start(grammar, call + "\n" * 16 + "<")
    generic = Model(markers=()).prepare(tools=TOOLS, tool_choice="required").grammar
    assert model.allows(generic, call + "\n" + call)
    assert not model.can_start(generic, call + "\n\n<")
