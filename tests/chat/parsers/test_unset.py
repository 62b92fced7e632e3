"""A model may write `null` for an optional argument, and the client gets the call without it."""

import json

import pytest

from app.core.events import Piece
from app.core.requests import Tool
from tests.chat.parsers.test_tools import (
    calls_of,
    every_format,
    model_of,
    one,
    with_and_without_tokens,
)
from tests.chat.support import collect, parse, parse_at_every_split

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
RANGE = {"type": "object", "properties": {"first": NUMBER, "last": NUMBER}}
READ = Tool(
    "read",
    parameters={
        "type": "object",
        "properties": {
            "size": NUMBER,
            "limit": NUMBER,
            "mode": {"enum": ["text", "hex"]},
            "code": {"type": "string", "minLength": 5},
            "word": {"type": "string", "minLength": 1},
            "find": TEXT,
            "owner": {"type": ["integer", "null"]},
            "lines": RANGE,
            "ranges": {"type": "array", "items": RANGE},
            "then": {"$ref": "#"},
        },
        "required": ["size"],
    },
)
CASES = [
    ({"limit": None, "mode": None, "size": 1}, {"size": 1}),
    ({"size": 1, "code": None, "limit": 2, "lines": None}, {"size": 1, "limit": 2}),
    ({"size": 1, "lines": {"first": None, "last": 2}}, {"size": 1, "lines": {"last": 2}}),
    (
        {"ranges": [{"first": 1}, {"first": 2, "last": None}], "size": 1},
        {"ranges": [{"first": 1}, {"first": 2}], "size": 1},
    ),
    ({"size": 1, "then": {"size": 2, "then": None}}, {"size": 1, "then": {"size": 2}}),
    # These are values.
    ({"size": 1, "owner": None, "find": "null", "word": "None"}, None),
    ({"size": 1, "find": '{"limit": null}, "limit": null', "mode": "hex"}, None),
]


@every_format
@with_and_without_tokens
def test_an_unset_argument_is_allowed_and_left_out(name, tokens):
    model = model_of(name, tokens)
    prepared = model.prepare(tools=(READ,))
    for written, sent in CASES:
        text = one(name, "read", **written)
        assert model.allows(prepared.grammar, text)
        reply = parse(prepared, *([piece] for piece in model.pieces(text)))
        assert calls_of(reply) == [("read", sent or written)], text
    assert not model.allows(prepared.grammar, one(name, "read", size=None))


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ('{"find": null, "size": 1}', '{"size": 1}'),
        ('{"size":1,"find":null,"limit":null,"mode":"hex"}', '{"size":1,"mode":"hex"}'),
        ('{\n  "find": null,\n  "size": 1,\n  "limit": null\n}', '{\n  "size": 1\n}'),
        ('{"size": 1, "lines": {"first": null, "last": null}}', '{"size": 1, "lines": {}}'),
    ],
)
def test_the_rest_keeps_its_layout_at_every_split(written, sent):
    model = model_of("hermes")
    prepared = model.prepare(tools=(READ,))
    text = one("hermes", "read").replace("{}", written)
    assert model.can_write(prepared.grammar, text)
    assert parse_at_every_split(prepared, model.pieces(text)).calls == [("read", sent)]


def test_a_value_still_streams_and_a_cut_loses_nothing():
    prepared = model_of("hermes", tokens=False).prepare(tools=(READ,))
    head = one("hermes", "read").partition("{}")[0]
    assert collect(prepared.parser(0).feed([Piece(head + '{"find": "a')])).calls == [
        ("read", '{"find": "a')
    ]
    for cut in ('{"fi', '{"size": 1, "limit": nu', '{"size": 1, '):
        assert parse(prepared, [Piece(head + cut)]).calls == [("read", cut)]


FILE = {"properties": {"file": TEXT, "limit": NUMBER}, "required": ["file"]}
URL = {"properties": {"url": TEXT}, "required": ["url"]}


def with_source(*branches, **others):
    return {
        "type": "object",
        "properties": {"src": {"type": "object", "anyOf": branches}, **others},
    }


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(
    ("parameters", "is_allowed"),
    [
        (with_source(FILE, URL), True),
        (with_source(FILE, mode={"enum": ["r"]}, note={"anyOf": [TEXT, {"type": "null"}]}), True),
        (with_source(FILE, {"type": "object"}), True),
        # In each of these, a null could be needed, and the call would be invalid without it.
        (
            with_source(FILE, {"properties": {"limit": {"type": "null"}}, "required": ["url"]}),
            False,
        ),
        (with_source(FILE, {"required": ["limit", "url"]}), False),
        (with_source(FILE, {"const": {"limit": None}}), False),
        (with_source(FILE | {"minProperties": 2}), False),
    ],
)
def test_in_a_union_it_is_left_out_or_barred(name, strict, parameters, is_allowed):
    model, parameters = model_of(name), json.loads(json.dumps(parameters))
    prepared = model.prepare(tools=(Tool("read", parameters=parameters, strict=strict),))
    text = one(name, "read", src={"file": "a", "limit": None})
    assert model.allows(prepared.grammar, text.replace("null", "1"))
    assert model.allows(prepared.grammar, text) == is_allowed
    if is_allowed:
        assert calls_of(parse(prepared, model.pieces(text))) == [("read", {"src": {"file": "a"}})]
