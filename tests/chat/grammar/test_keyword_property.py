"""Every keyword, in random company, against a validator: each is enforced, or named as relaxed."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from app.chat.formats.tools import FORMATS
from app.core.errors import InvalidRequestError
from app.core.requests import NamedTool, Tool
from tests.chat.support import Model, schema

MODEL = Model(tool_format="hermes")
NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 6, -3, 0.5, 7.25, "", "a", "b", "ab", "bab", "12", "é/"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^.?$", r"\d", "^(?!a)"]


class Chance(random.Random):
    def value(self, depth=2):
        kind = self.random() if depth else 1
        if kind < 0.45:
            return {n: self.value(depth - 1) for n in self.sample(NAMES, self.randint(0, 3))}
        if kind < 0.65:
            return [self.value(depth - 1) for _ in range(self.randint(0, 3))]
        return self.choice(SCALARS)

    def schema(self, depth, *, is_member=False):
        """Only a member refers to the root, or a validator would never finish."""

        def inner(**options):
            return self.random() < 0.6 if self.random() < 0.2 else self.schema(depth - 1, **options)

        def member():
            return inner(is_member=True)

        def by(names, make):
            return {name: make() for name in self.sample(names, self.randint(1, 2))}

        def names():
            return self.sample(NAMES, self.randint(1, 2))

        counts = [end + of for end in ("min", "max") for of in ("Length", "Items", "Properties")]
        makers = {
            **dict.fromkeys(counts, lambda: self.randint(0, 2)),
            **dict.fromkeys(["minimum", "exclusiveMaximum"], lambda: self.choice([0, 1, 2.5])),
            "type": lambda: self.sample(TYPES, self.randint(1, 5)),
            "enum": lambda: [self.value(1) for _ in range(5)],
            "multipleOf": lambda: self.choice([2, 0.25, 2**-20, 123456789]),
            "pattern": lambda: self.choice(PATTERNS),
            "uniqueItems": lambda: True,
            "required": names,
            "dependentRequired": lambda: by(NAMES, names),
        } | ({"$ref": lambda: "#"} if is_member else {})
        members = "items contains additionalProperties unevaluatedProperties unevaluatedItems"
        nesting = {
            **dict.fromkeys([*members.split(), "propertyNames"], member),
            **dict.fromkeys(["not", "if", "then", "else"], inner),
            **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()]),
            "prefixItems": lambda: [member()],
            "patternProperties": lambda: by(PATTERNS, member),
            "dependentSchemas": lambda: by(NAMES, inner),
        }
        chosen = self.sample(list(makers.items()), self.randint(0, 2))
        chosen += self.sample(list(nesting.items()), self.randint(1, 3) if depth > 0 else 0)
        made = {keyword: make() for keyword, make in chosen}
        if depth >= 0 and self.random() < 0.4:
            made["properties"] = by(NAMES, member)
        return made


def opened(part):
    """The same schema, but it lists every name wherever it lists some, so that none is barred."""
    if isinstance(part, list):
        return [opened(each) for each in part]
    if not isinstance(part, dict):
        return part
    copy = {keyword: opened(each) for keyword, each in part.items()}
    if "properties" in copy:
        copy["properties"] = dict.fromkeys(NAMES, True) | copy["properties"]
    return copy


def is_excused(error, relaxed):
    """Whether the validator's complaint comes from a keyword that was named."""
    path = {"if" if each in ("then", "else") else each for each in error.absolute_schema_path}
    # The validator does not say what failed inside these.
    is_vague = error.validator in (None, "unevaluatedItems", "unevaluatedProperties")
    if path & relaxed or (is_vague and relaxed):
        return True
    branches = {each.relative_schema_path[0] for each in error.context if each.relative_schema_path}
    return any(
        all(is_excused(e, relaxed) for e in error.context if branch in list(e.schema_path)[:1])
        for branch in branches
    )


def verdicts(contents, values, *, is_tool):
    """Each value, with whether the grammar allows it and the validator's unexcused complaints."""
    try:
        fields = {"tools": (Tool("f", parameters=contents),), "tool_choice": NamedTool("f")}
        fields = fields if is_tool else {"output_format": schema(contents, strict=False)}
        grammar = MODEL.prepare(**fields).grammar
    except InvalidRequestError:
        grammar = None
    relaxed = {name.rpartition(".")[2] for name in grammar.relaxed} if grammar else set()
    for value in values:
        if not is_tool or (isinstance(value, dict) and "parameters" not in relaxed):
            text = json.dumps(value)
            text = FORMATS["hermes"].write([("f", {})]).replace("{}", text) if is_tool else text
            errors = list(Draft202012Validator(contents).iter_errors(value))
            silent = [error.message for error in errors if not is_excused(error, relaxed)]
            yield value, bool(grammar) and MODEL.allows(grammar, text), not errors, silent


@pytest.mark.parametrize("is_tool", [False, True])
def test_no_fault_passes_in_silence_and_no_valid_value_is_barred(is_tool, seed=0):
    chance, valid = Chance(seed), []
    for _ in range(30):
        contents, values = chance.schema(2), [chance.value() for _ in range(15)]
        for value, is_allowed, _, silent in verdicts(contents, values, is_tool=is_tool):
            assert not (is_allowed and silent), (contents, value)
        for value, is_allowed, is_valid, _ in verdicts(opened(contents), values, is_tool=is_tool):
            assert is_allowed or not is_valid, (opened(contents), value)
            valid.append(is_valid)
    assert 0.1 < sum(valid) / len(valid) < 0.9
