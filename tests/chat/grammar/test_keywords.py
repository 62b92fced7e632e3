"""What each keyword of a JSON schema allows, and what becomes of one that cannot be enforced."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from app.chat.grammar.constraints import output_grammar
from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.requests import Tool
from tests.chat.support import Model, schema

MODEL = Model()
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PAIR = {"properties": {"first": INTEGER, "second": INTEGER}, "type": "object"}


def grammar(value, strict=None):
    return output_grammar(schema(value, strict), Limits())


def text(pattern):
    return {"type": "string", "pattern": pattern}


def formatted(name):
    return {"type": "string", "format": name}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


# A string that starts with a quote is JSON text. Any other value is written out both ways.
@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        (PAIR, [{"second": 1, "first": 2}, {}], [{"third": 3}]),
        ({"items": PAIR}, [[{"first": 1}]], [[{"third": 3}]]),
        (PAIR | {"additionalProperties": STRING}, [{"x": "", "first": 1}], [{"first": ""}]),
        ({"allOf": [PAIR, {"properties": {"x": {}}}]}, [{"x": 1, "first": 2}], [{"y": 1}]),
        (PAIR | {"anyOf": [{"required": ["first"]}, {"required": ["x"]}]}, [{"x": 1}], [{}]),
        (PAIR | {"unevaluatedProperties": STRING}, [{"x": ""}], [{"x": 1}]),
        ({"type": "object", "properties": {}}, [{"x": 1}], [1]),
        ({"type": "object", "propertyNames": STRING}, [{"é": 1}], [1]),
        ({"propertyNames": {"enum": ["a", "é"]}}, [{"é": 1}], [{"b": 1}]),
        ({"minProperties": 2, "required": ["a"]}, [{"b": 1, "a": 1}], [{"a": 1}]),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1, None]),
        ({"not": {"type": "null"}, "if": STRING}, ["a"], [None]),
        ({"properties": {"a": {"not": {}}, "b": {}}}, [{"b": 1}], [{"a": 1}]),
        (Owner.model_json_schema(), [{"pet": {"lives": 1, "kind": "cat"}}], [{"pet": {}}]),
        ({"oneOf": [Cat.model_json_schema(), Dog.model_json_schema()]}, [{"kind": "dog"}], [{}]),
        ({"oneOf": [INTEGER | {"maximum": 0}, INTEGER | {"minimum": 5}]}, [0, 5], [3]),
        ({"items": {"enum": ["a", 1]}, "uniqueItems": True}, [[1, "a"], []], [["a", "a"]]),
        ({"items": [INTEGER, STRING], "additionalItems": False}, [[1, "a"], [1]], [[1, "a", 2]]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63]),
        (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [2**64 - 1], [-1, 2**64]),
        ({"minimum": 0, "maximum": 1.7976931348623157e308}, [0.5, 1e300, 1e-300], [-1e-9]),
        ({"exclusiveMinimum": 1e-5, "maximum": 0.5}, [2e-5, 0.5], [1e-5, 1e-6, 0.51]),
        ({"maximum": 0}, [0, -3e-58], [3e-58]),
        ({"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        ({"multipleOf": 0.01, "maximum": 2**63}, [1.25], [1.255]),
        ({"enum": ["Bogotá", "😀", True]}, ["Bogotá", "😀", True], ["Bogota", 1]),
        ({"enum": ["a", "bb", 1], "type": "string", "maxLength": 1}, ["a"], ["bb", 1]),
        (STRING, [r'"a\/b"', r'"\u0041"'], [r'"\x"']),
        (STRING | {"maxLength": 0}, [""], ["a"]),
        (text("^ab{0}c{0,}$"), ["a", "acc"], ["ab"]),
        (text("^{[a-z]+}$"), ["{ab}"], ["ab"]),
        (text("^[A-Za-zá]+$"), ["Bogotá"], ["Bogotà"]),
        (text(r"^\p{L}+$"), ["Žižek", "東京", "𐐀"], ["a1", "😀"]),
        (text(r"^[\u{1F600}-\u{1F60E}\ud83d\udc4d]$"), ["😀", "😎", "👍"], ["😏"]),
        (text(r"(?i)^(?P<a>ab|c)+?$"), ["ABc"], ["a"]),
        (text(r"(^a$)|(b$)|^[^\s\w-]{2}"), ["a", "xb", "é!x"], ["ax", "-!"]),
        (text(r"^[^]*\.txt$"), ["a\nb.txt"], ["atxt"]),
        (formatted("path"), ["any thing"], [1]),
        (formatted("starts_with") | text("^ab.*"), ["abc"], ["cab"]),
        (formatted("date-time") | text("Z$"), ["2024-01-31T09:30:00Z"], ["tomorrow Z"]),
        ({"type": "number", "enum": [1, 1.5]}, [1, 1.0, 1.5], [1.25]),
        ({"anyOf": [PAIR, {"properties": {"x": STRING}}]}, [{"first": 1, "x": ""}], [{"y": 1}]),
        ({"oneOf": [{"const": f"zone {n}"} for n in range(900)]}, ["zone 899"], ["zone 900"]),
        (formatted("time"), ["23:59:60.5Z"], ["24:00:00Z", "09:30:00", "23:59:60+01:00"]),
        (formatted("date"), ["2000-02-29", "2024-02-29"], ["1900-02-29", "2023-02-29"]),
        (formatted("uri-reference"), ["", "../a?b#c", "//h/p", "a:b"], ["://", "a b", "%x"]),
        (formatted("iri"), ["https://bücher.example/東京"], ["東京", "a://b c"]),
        (formatted("uri-template"), ["/a/{b}{?c,d*}"], ["/a/{b", "{}"]),
        (formatted("json-pointer"), ["", "/a~1b/0"], ["a", "/~2"]),
        (formatted("relative-json-pointer"), ["0#", "2/a"], ["/a", "01"]),
        ({"multipleOf": 0.25}, [1.5, 1.25, 2], [1.3]),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 1}}}, [{"ab": 1}], [{"ab": 0}]),
        (formatted("date-time"), ["2024-01-31T09:30:00Z"], ["2024-04-31T09:30:00Z"]),
        (formatted("duration"), ["P1Y2M3DT4H5M6S", "PT5M", "P2W"], ["P", "PT", "P1H"]),
        (formatted("email"), ["a.b+c@d-e.example"], ["a..b@c", "a@"]),
        (formatted("hostname"), ["a-b.example"], ["-a", "a..b"]),
        (formatted("ipv4"), ["255.0.10.1"], ["256.0.0.1", "01.0.0.1"]),
        (formatted("ipv6"), ["::", "a::b:c", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
        (formatted("uuid"), ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
        (formatted("uri"), ["https://a@b.example:1/c%20?d=e#f", r'"file:\/\/\/a"'], ["a b", "/a"]),
        ({"$ref": "#a", "$defs": {"x": INTEGER | {"$anchor": "a"}}}, [1], ["a"]),
        ({"$id": "urn:a", "items": {"$ref": "urn:a"}, "type": "array"}, [[[]]], [[1]]),
        ({"type": "OBJECT", "properties": [], "required": None, "enum": None}, [{}], [1]),
    ],
)  # fmt: skip
def test_what_has_an_equivalent_is_enforced_exactly(value, good, bad):
    for strict in True, False:
        compiled = grammar(value, strict)
        assert not compiled.relaxed
        for each in good + bad:
            is_text = isinstance(each, str) and each.startswith('"')
            for escapes in True, False:
                written = each if is_text else json.dumps(each, ensure_ascii=escapes)
                is_good = any(each is other for other in good)
                assert MODEL.allows(compiled, written) == is_good, written


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("not", {"const": 1}),
        ("if", {"type": "null"}),
        ("uniqueItems", True),
        ("contains", {"type": "null"}),
        ("dependentRequired", {"a": ["b"]}),
        ("dependentSchemas", {"a": False}),
        ("oneOf", [{"type": "integer"}, {"type": "number"}, {"type": "array"}]),
        ("pattern", "(?=a)"),
        ("pattern", r"\bword"),
        ("pattern", r"(a)\1"),
        ("pattern", "a^b"),
        ("pattern", "(a"),
        ("pattern", "[z-a]"),
        ("pattern", "\\"),
        ("patternProperties", {"(?!a)": {}}),
        ("multipleOf", 1e-12),
        ("multipleOf", 0.07),
        ("minimum", "low"),
        ("enum", []),
        ("type", "text"),
        ("required", "a"),
        ("$ref", "#/$defs/missing"),
        ("$ref", "other.json"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_relaxed_alone_or_refused_by_name(keyword, value):
    inner = {"maxItems": 2, "then": {}, keyword: value}
    whole = {"properties": {"p": inner}, "required": ["p"], "type": "object"}
    loose = grammar(whole)
    assert loose.relaxed == (f"p.{keyword}",)
    assert MODEL.allows(loose, '{"p": [1, 1]}')
    assert not MODEL.allows(loose, '{"p": [1, 2, 3]}')
    assert not MODEL.allows(loose, "{}")
    with pytest.raises(InvalidRequestError, match="set 'strict' to false") as refusal:
        grammar(whole, strict=True)
    assert f"'p.{keyword}'" in refusal.value.message
    assert refusal.value.param == "response_format"


def test_a_relaxed_condition_leaves_room_for_its_properties():
    loose = grammar(PAIR | {"if": {"required": ["first"]}, "then": {"required": ["third"]}})
    assert MODEL.allows(loose, '{"first": 1, "third": 3}')
    assert not MODEL.allows(loose, '{"first": 1, "invented": 3}')


def test_a_relaxed_keyword_takes_with_it_those_that_depend_on_it():
    loose = grammar({"contains": STRING, "unevaluatedItems": False})
    assert set(loose.relaxed) == {"contains", "unevaluatedItems"}
    assert MODEL.allows(loose, '["a"]')


def test_only_the_root_of_a_tools_schema_must_be_an_object():
    tool = Tool("f", parameters={"properties": {"foo": {"$ref": "#"}}})
    compiled = Model(tool_format="hermes").prepare(tools=(tool,)).grammar
    call = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    assert MODEL.allows(compiled, call % '{"foo": false}')
    assert not MODEL.allows(compiled, call % "false")


@pytest.mark.parametrize(
    ("value", "good"),
    [
        (formatted("time") | text(r"^\d\d:\d\d$"), "09:30"),
        (formatted("date") | text(r"^\d{8}$"), "20240229"),
        (formatted("time") | {"maxLength": 5}, "09:30"),
        (formatted("regex") | {"maxLength": 5}, "a+"),
    ],
)
def test_a_format_that_is_contradicted_or_has_no_grammar_is_named_and_never_refused(value, good):
    compiled = grammar(value, strict=True)
    assert compiled.relaxed == ("format",)
    assert MODEL.allows(compiled, json.dumps(good))
    assert not MODEL.allows(compiled, '"2024-02-29"')


def test_a_property_that_no_string_could_fill_is_never_started():
    impossible = text("^a{5}$") | {"maxLength": 3}
    assert MODEL.forced(grammar({"type": "object", "properties": {"x": impossible}})) == "{}"


def test_a_name_from_an_enum_comes_once():
    assert not MODEL.allows(grammar({"propertyNames": {"enum": ["a"]}}), '{"a": 1, "a": 2}')


def test_a_number_above_zero_may_have_any_mantissa():
    assert MODEL.allows(grammar({"type": "number", "exclusiveMinimum": 0}), "0.5e6")


@pytest.mark.parametrize("strict", [True, None, False])
def test_required_properties_keep_their_order_unless_strict_is_false(strict):
    properties = PAIR["properties"] | {"note": INTEGER}
    compiled = grammar(PAIR | {"properties": properties, "required": ["second", "first"]}, strict)
    assert MODEL.allows(compiled, '{"note": 0, "first": 1, "second": 2}')
    assert MODEL.allows(compiled, '{"second": 2, "first": 1}') == (strict is False)


def test_names_and_separators_are_forced():
    for strict in True, False:
        compiled = grammar(PAIR | {"required": ["first", "second"]}, strict)
        assert MODEL.forced(compiled) == ('{"first": ' if strict else '{"')
        assert MODEL.forced(compiled, '{"first": 1,') == ' "second": '


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 1}, "no value is valid"),
        ({"$ref": "#"}, "leads to itself"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "complex"),
        ({"enum": ["a" * 60], "pattern": "^(a|aa|.)*(a*)*b$"}, "complex|no value"),
        (text("(" * 5000), "complex"),
    ],
)
def test_a_schema_that_no_grammar_can_follow_is_refused(value, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        grammar(value)
