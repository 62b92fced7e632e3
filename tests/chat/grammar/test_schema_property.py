"""A tool's grammar against a validator, on random schemas and random ways to write a value."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from app.chat.formats.tools import FORMATS
from app.core.requests import NamedTool, Tool
from tests.chat.support import SPECIAL, Model, parse, schema

NAMES = ["a", "ab", "path", "limit", "año", "名前", "x/y"]
TEXTS = ["", "a", "ab", "Bogotá", "a/b", "😀", "null", "12", 'a"\\', "x\ny", "A-1", "<b>", "abc"]
NUMBERS = [0, 1, -1, 2, 6, 9, 10, -15, 100, 0.5, -2.25, 9.99, 1e-7, 2.5e-5, 2**63 - 1, -(2**63)]
PATTERNS = [
    "^[a-z]+$",
    "b",
    r"^\w",
    r"\d$",
    "^.{1,2}$",
    "^[^/]*$",
    "^(a|ab)$|á",
    r"^[😀-😎]|^A-\d$",
]
SYNTAXES = ["qwen-xml", "deepseek-v4", "glm", "gemma", "lfm2", "minimax-m3"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]


class Chance(random.Random):
    def some(self, **options):
        return {name: make() for name, make in options.items() if self.random() < 0.35}

    def schema(self, depth):
        kinds = [self.string, self.number, self.listed, lambda: {"type": ["boolean", "null"]}]
        if depth:
            kinds += [lambda: self.array(depth - 1), lambda: self.object(depth - 1)] * 2
            kinds += [lambda: {"anyOf": [self.schema(depth - 1) for _ in range(2)]}]
            kinds += [lambda: {"oneOf": [self.schema(depth - 1) for _ in range(2)]}]
            kinds += [lambda: {"allOf": [self.string(), self.string()]}, lambda: {"$ref": "#"}]
        return self.choice(kinds)()

    def string(self):
        return {"type": "string"} | self.some(
            minLength=lambda: self.randint(0, 3),
            maxLength=lambda: self.randint(3, 6),
            pattern=lambda: self.choice(PATTERNS),
        )

    def number(self):
        bounds = self.some(**dict.fromkeys(BOUNDS, lambda: self.choice(NUMBERS)))
        if self.random() < 0.2:
            return {"type": "integer", "multipleOf": 3} | self.some(maximum=lambda: 9)
        return {"type": self.choice(["integer", "number"])} | bounds

    def listed(self):
        return {"enum": self.sample([*TEXTS, 1, 0.5, True, None, [1], {"a": 1, "ab": 2}], 3)}

    def array(self, depth):
        if self.random() < 0.2:
            return {"type": "array", "items": {"enum": self.sample(TEXTS, 3)}, "uniqueItems": True}
        return {"type": "array", "items": self.schema(depth)} | self.some(
            prefixItems=lambda: [self.schema(depth)],
            minItems=lambda: self.randint(0, 2),
            maxItems=lambda: self.randint(1, 3),
        )

    def object(self, depth):
        names = self.sample(NAMES, self.randint(1, 4))
        properties = {name: self.schema(depth) for name in names}
        return {
            "type": "object",
            "properties": properties,
            "required": [
                n for n in names if self.random() < 0.3 and "$ref" not in str(properties[n])
            ],
            "additionalProperties": self.choice([False, False, True, {"type": "integer"}]),
        } | self.choice(
            [{}] * 6
            + [{"minProperties": 1}, {"maxProperties": 2}, {"propertyNames": {"maxLength": 4}}]
            + [{"patternProperties": {"^a": {"type": ["integer", "string"]}}}]
        )

    def value(self, wanted, root, depth=4):
        """Often valid, and often nearly so."""
        if depth == 0 or self.random() < 0.04:
            return self.choice([*TEXTS, *NUMBERS, None, True, [], {}])
        if "$ref" in wanted:
            return self.value(root, root, depth - 1)
        if branches := wanted.get("anyOf") or wanted.get("oneOf") or wanted.get("allOf"):
            return self.value(self.choice(branches), root, depth)
        if "enum" in wanted:
            return self.choice(wanted["enum"])
        if wanted["type"] == "array":
            items = [*wanted.get("prefixItems", []), *[wanted["items"]] * 3]
            return [self.value(each, root, depth - 1) for each in items[: self.randint(0, 3)]]
        if wanted["type"] == "object":
            members = {self.choice(NAMES): self.choice(NUMBERS)} if self.random() < 0.2 else {}
            for name, each in wanted["properties"].items():
                if self.random() < (0.95 if name in wanted["required"] else 0.5):
                    members[name] = self.value(each, root, depth - 1)
                elif self.random() < 0.2:
                    members[name] = None
            return dict(self.sample(list(members.items()), len(members)))
        pools = {"string": TEXTS, "integer": NUMBERS, "number": NUMBERS}
        return self.choice(pools.get(str(wanted["type"]), [None, True, False]))

    def spelling(self, value):
        layout = self.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
        text = json.dumps(value, ensure_ascii=self.random() < 0.5, **layout)
        for plain, escaped in ("/", r"\/"), ("<", r"\u003c"), (r"\u00e1", r"\u00E1"):
            text = text.replace(plain, escaped) if self.random() < 0.5 else text
        return text


def model_for(name):
    specials = SPECIAL.findall("".join(FORMATS[name].literals()))
    return Model(markers=specials, tool_format=name)


def enforced_tool(chance, model):
    """A tool of which no keyword is relaxed, and its request."""
    while True:
        parameters = chance.object(2)
        prepared = model.prepare(
            tools=(Tool("f", parameters=parameters),), tool_choice=NamedTool("f")
        )
        if not prepared.grammar.relaxed:
            return parameters, prepared


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(4))
def test_a_json_call_is_allowed_exactly_if_it_is_valid_or_has_unset_arguments(seed):
    chance, model, verdicts = Chance(seed), model_for("hermes"), []
    for _ in range(25):
        parameters, prepared = enforced_tool(chance, model)
        for _ in range(12):
            value = chance.value(parameters, parameters)
            call = FORMATS["hermes"].write([("f", {})]).replace("{}", chance.spelling(value))
            verdicts.append(Draft202012Validator(parameters).is_valid(value))
            if not model.allows(prepared.grammar, call):
                assert not verdicts[-1], (parameters, call)
                continue
            [(_, arguments)] = parse(prepared, model.pieces(call)).calls
            sent = json.loads(arguments)
            assert Draft202012Validator(parameters).is_valid(sent), (parameters, call)
            assert sent == value if verdicts[-1] else without_nulls(sent) == without_nulls(value)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_valid_call_is_allowed_in_a_format_of_another_syntax(name):
    chance, model, checked = Chance(name), model_for(name), 0
    for _ in range(40):
        parameters, prepared = enforced_tool(chance, model)
        for _ in range(8):
            value = chance.value(parameters, parameters)
            if Draft202012Validator(parameters).is_valid(value):
                call = FORMATS[name].write([("f", value)])
                assert model.allows(prepared.grammar, call), (parameters, call)
                checked += 1
    assert checked > 20


@pytest.mark.parametrize("name", [*SYNTAXES, "minimax"])
@pytest.mark.parametrize(
    ("limit", "texts"),
    [
        ({"maxLength": 8}, ["[todo] a", "{name}", "9 to 5"]),
        ({"minLength": 3}, ["[todo] a", "9 to 5"]),
        ({"pattern": "^[^/]*[.]md$"}, ["[1].md", "2024.md"]),
    ],
)
def test_a_limited_string_bars_no_other_type_of_its_union(name, limit, texts):
    others = [{"type": "array", "items": {"type": "string"}}, {"type": "object"}]
    union = {"anyOf": [{"type": "string", **limit}, {"type": "integer"}, *others]}
    model = model_for(name)
    tool = Tool("f", parameters={"properties": {"path": union}, "required": ["path"]})
    prepared = model.prepare(tools=(tool,), tool_choice=NamedTool("f"))
    values = [*texts, 9, -12, ["a/b.md", "c/d.md"], {"from": "a/b.md"}]
    if name in ("qwen-xml", "glm") and "minLength" not in limit:
        values.append([f"A call ends with {FORMATS[name].arguments.close}"])
    for value in values:
        call = FORMATS[name].write([("f", {"path": value})])
        assert model.allows(prepared.grammar, call), call
        [(_, arguments)] = parse(prepared, model.pieces(call)).calls
        assert json.loads(arguments) == {"path": value}


@pytest.mark.parametrize("name", ["hermes", *SYNTAXES])
def test_whatever_a_call_s_grammar_allows_is_valid(name):
    chance, model, checked = Chance(name), model_for(name), 0
    for seed in range(24):
        parameters, prepared = enforced_tool(chance, model)
        if pieces := model.babble(prepared.grammar, seed):
            for _, arguments in parse(prepared, pieces).calls:
                Draft202012Validator(parameters).validate(json.loads(arguments))
                checked += 1
    assert checked > 7


def test_whatever_a_response_s_grammar_allows_is_valid():
    chance, model, checked = Chance(0), Model(), 0
    for seed in range(24):
        parameters, _ = enforced_tool(chance, model_for("hermes"))
        prepared = model.prepare(output_format=schema(parameters))
        if pieces := model.babble(prepared.grammar, seed):
            Draft202012Validator(parameters).validate(json.loads(parse(prepared, pieces).content))
            checked += 1
    assert checked > 7
