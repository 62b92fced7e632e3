"""What the front accepts does not exhaust the engine's matcher on a real vocabulary."""

import random

import numpy as np
import pytest

from app.chat.grammar.constraints import output_grammar
from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.requests import OutputFormat
from app.engine.sampling.constraint import new_matcher
from tests.chat.support import schema
from tests.chat.turns import vocabularies


def matching(*patterns, **more):
    return {"type": "string", "allOf": [{"pattern": each} for each in patterns], **more}


def follow(grammar):
    """Takes random tokens, through the engine's own matcher."""
    tokenizer = vocabularies.real("qwen2", ()).grammar_tokenizer()
    matcher, chance = new_matcher(grammar, tokenizer), random.Random(0)
    for _ in range(20):
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        assert not matcher.is_error(), matcher.get_error()
        if matcher.is_stopped():
            return
        matcher.consume_token(int(chance.choice(allowed)))


@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"type": "integer", "multipleOf": 123456789}, "multipleOf"),
        ({"type": "number", "multipleOf": 1234.56789, "minimum": 1}, "multipleOf"),
        (matching("[a-z]", "[A-Z]", r"\d", "[!?#]", minLength=8), "minLength"),
        (matching(*(f"{letter}.{{{n}}}x" for n, letter in enumerate("abcd", 12))), "pattern"),
    ],
)
def test_a_keyword_that_costs_too_much_is_relaxed_or_refused_by_name(value, keyword):
    loose = output_grammar(schema(value), Limits())
    assert keyword in loose.relaxed
    follow(loose)
    with pytest.raises(InvalidRequestError, match=f"Remove '{keyword}'"):
        output_grammar(schema(value, strict=True), Limits())


@pytest.mark.parametrize(
    "value",
    [
        {"type": "integer", "multipleOf": 86400},
        {"type": "integer", "multipleOf": 1_000_000},
        matching("[a-z]", "[A-Z]", r"\d", minLength=8, maxLength=64),
        {"patternProperties": {f"{each}.{{24}}z": {} for each in "abc"}},
        {"type": "string", "format": "email", "maxLength": 254},
        {"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083},
        {"type": "string", "format": "iri-reference"},
    ],
)
def test_what_ordinary_schemas_ask_is_enforced(value):
    follow(output_grammar(schema(value, strict=True), Limits()))


def test_patterns_that_exclude_each_other_leave_no_string_however_costly_they_are():
    impossible = matching(*(f"{letter}.{{20}}$" for letter in "abcd"))
    with pytest.raises(InvalidRequestError, match="no value is valid"):
        output_grammar(schema(impossible), Limits())
    follow(output_grammar(schema({"type": "object", "properties": {"a": impossible}}), Limits()))


def test_a_pattern_of_very_many_optional_parts_is_refused():
    with pytest.raises(InvalidRequestError, match="too complex"):
        output_grammar(OutputFormat("regex", "a?" * 5000, param="regex"), Limits())
