import json

import jsonschema
import pytest

from app.chat.grammar.constraints import output_grammar
from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.requests import OutputFormat, Tool
from tests.chat.support import THINKER, Model, parse, schema

MODEL = Model(THINKER)
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
ROOT = {"$ref": "#/$defs/Z"}
TREE = {"type": "object", "properties": {"c": {"$ref": "#/$defs/B"}}, "required": ["c"]}
LEAF = {"enum": ["oak", "elm"]}


def gbnf(text, root="root"):
    return OutputFormat("gbnf", text, "grammar", root)


def regex(text):
    return OutputFormat("regex", text, "regex")


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (schema({"type": "object"}), ['{"a": [1, null]}', "{}"], ["[]", '{"a":1}', "{} "]),
        (schema(ROOT | {"$defs": {"Z": TREE, "B": LEAF}}), ['{"c": "oak"}'], ['{"c": "ash"}']),
        (schema(ROOT | {"$defs": {"B": LEAF, "Z": TREE}}), ['{"c": "elm"}'], ['{"c": "ash"}']),
        (schema({"type": "string", "pattern": r"^\w\d{3}$"}), ['"a123"'], ['"a12"', '"é123"']),
        (schema({"type": "string", "pattern": r"\d{2}"}), ['"ab12c"'], ['"a1b2"']),
        (schema({"type": "integer", "minimum": 3, "multipleOf": 3}), ["9"], ["0", "4"]),
        (schema({"type": "string", "format": "date"}), ['"2024-02-29"'], ['"2024-13-01"']),
        (schema({"$schema": DRAFT_4, "const": 1}), ["1"], ["2"]),
        (schema({"$schema": DRAFT_4, "prefixItems": [{"type": "null"}]}), ["[null]"], ["[1]"]),
        (schema({"items": {"$schema": DRAFT_4, "id": "urn:a", "const": 1}}), ["[1]"], ["[2]"]),
        (schema({"const": {"$schema": "a"}}), ['{"$schema": "a"}'], ["{}"]),
        (schema({"type": "string"}), [r'"Bogot\u00e1"', r'"\uD83D\uDE00"'], [r'"\ud83d"']),
        (schema({"maxLength": 1}), [r'"\ud83d\ude00"'], [r'"\u0041\u0042"']),
        (schema({"type": "object"}), [r'{"d\u00e9j\u00e0": "\u20ac"}'], [r'{"a": "\u20a"}']),
        (schema({"type": "array", "uniqueItems": False}), ["[1, 1]"], ["1"]),
        (regex(r"^\d+/(a|b)$"), ["12/a"], ["12/", "\u0663/a"]),
        (regex("yes|no\n"), ["yes", "no\n"], ["no"]),
        (regex(""), [""], ["a"]),
        (gbnf('root ::= word "x"\nword ::= [a-z]+'), ["abx", "xx"], ["ab", "x"]),
        (gbnf('root ::= "(" root* ")" # nested\r\n'), ["(()())"], ["(()"]),
        (gbnf('root ::= "a" ws "\\n" root?\nws ::= [ \\n]*'), ["a\n", "a \n\na\n"], ["a"]),
        (gbnf('root ::= ("<" | "<=>") "=" root?'), ["<=", "<=>=<="], ["<=>"]),
        (gbnf('root ::= "a"\nstart ::= A a\nA ::= "1"\na ::= "2"', "start"), ["12"], ["a"]),
        (gbnf(r'root ::= "\u00e9\x41\[\\u"'), ["éA[\\u"], ["éA["]),
        (gbnf(r"root ::= [\u0061\-\]&&] ."), ["-\n", "&.", "aa"], ["b."]),
        (gbnf('root ::= ("a" | "b" "c"){2,3} ("\t" |)'), ["abc", "aaa\t"], ["a", "aaaa"]),
    ],
)  # fmt: skip
def test_constraints_hold_alone_and_after_reasoning(output, good, bad):
    alone, in_chat = output_grammar(output, Limits()), MODEL.prepare(output_format=output).grammar
    for grammar, prefix in ((alone, ""), (in_chat, ""), (in_chat, "<think>Hm.</think>\n\n")):
        assert [text for text in good + bad if MODEL.allows(grammar, prefix + text)] == good


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (gbnf('answer ::= "a"'), "no rule called 'root'"),
        (gbnf("root ::= missing"), "no rule called 'missing'"),
        (gbnf('root ::= "a'), "end of input"),
        (gbnf('root ::= "a\\'), "cut short"),
        (gbnf("root ::= " + "(" * 5000), "nested too deeply"),
        (gbnf(r'root ::= "\Uffffffff"'), "cannot be enforced"),
        (regex("(a"), "unclosed group"),
        (regex("a)|(b"), "unopened group"),
        (regex("\ud800"), "invalid Unicode"),
        (schema({"description": "x" * 2**20}), r"limits\.schema_size"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(output, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        output_grammar(output, Limits())
    assert refusal.value.param == output.param


def chain(links):
    definitions = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)}
    return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": definitions | {str(links): {}}}


def test_chains_that_would_overflow_the_compilers_stack_are_refused():
    rules = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(9000)) + 'r9000 ::= "b"'
    for output in (schema(chain(9000)), gbnf(rules, "r0")):
        with pytest.raises(InvalidRequestError, match="too complex"):
            output_grammar(output, Limits())
    assert MODEL.prepare(tools=(Tool("loose", parameters=chain(9000)),)).grammar


def test_a_large_grammar_is_checked_like_a_small_one():
    words = "|".join(f"word{n}" for n in range(3000))
    assert MODEL.allows(output_grammar(regex(words), Limits()), "word2999")
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        output_grammar(regex(f"({words}"), Limits())


def test_whatever_the_grammar_lets_a_model_write_conforms():
    value = {
        "type": "object",
        "properties": {
            "tree": TREE,
            "sizes": {"type": "array", "items": {"type": "integer", "maximum": 9}, "maxItems": 2},
            "note": {"type": ["string", "null"], "maxLength": 4},
        },
        "required": ["tree", "note"],
        "additionalProperties": False,
        "$defs": {"B": LEAF},
    }
    prepared = MODEL.prepare(output_format=schema(value))
    replies = [pieces for seed in range(20) if (pieces := MODEL.babble(prepared.grammar, seed))]
    assert len(replies) > 10
    for pieces in replies:
        jsonschema.validate(json.loads(parse(prepared, pieces).content), value)
