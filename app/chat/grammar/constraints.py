"""Turns a caller's JSON schema, GBNF grammar or regular expression into an llguidance grammar."""

import json
from collections.abc import Mapping
from typing import Any

from app.chat.grammar.errors import GrammarError, bounded_nesting, cannot_enforce
from app.chat.grammar.lark import Lark
from app.chat.grammar.schema import Schema
from app.chat.grammar.values import ONE_LINE, JsonGrammar
from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.requests import OutputFormat
from app.core.sampling import Grammar

_NAMES = {"json_schema": "JSON schema", "gbnf": "grammar", "regex": "regular expression"}


def output_grammar(output: OutputFormat, limits: Limits) -> Grammar:
    """The grammar of a reply that holds nothing but the constrained text."""
    check_size(output.value, limits, output.param)
    lark = Lark()
    try:
        return lark.grammar(output_expression(lark, output), output.param)
    except GrammarError as error:
        raise cannot_enforce(f"The {_NAMES[output.kind]}", error, output.param) from None


@bounded_nesting()
def output_expression(lark: Lark, output: OutputFormat) -> str:
    if isinstance(output.value, Mapping):
        schema = Schema(output.value, "", lark.deadline, strict=bool(output.strict))
        json_grammar = JsonGrammar(lark, schema, ONE_LINE, ordered=output.strict is not False)
        expression = json_grammar.value((schema.root,))
        lark.relaxed += schema.relaxed
        return expression
    # Imported here, so that a server which is never asked for a constraint never loads it.
    from llguidance import regex_to_lark

    from app.chat.grammar import gbnf

    if output.kind == "regex":
        return lark.terminal(f"/{regex_to_lark(output.value, 'dw')}/" if output.value else '""')
    root, definitions = gbnf.translate(output.value, output.grammar_root)
    lark.include(definitions)
    return root


def check_size(value: Any, limits: Limits, param: str) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidRequestError(f"'{param}' holds invalid Unicode.", param=param) from None
    if size > limits.schema_size:
        raise InvalidRequestError(
            f"'{param}' takes {size} bytes, and the limit is {limits.schema_size:d}. "
            "Send less, or raise limits.schema_size.",
            param=param,
        )
