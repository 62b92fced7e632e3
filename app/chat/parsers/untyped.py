"""Gives a type to a value that a format writes as bare text."""

import json
from contextlib import suppress

from app.chat.formats.tools import PYTHON_WORDS, dump
from app.chat.grammar.errors import GrammarError
from app.chat.grammar.parameters import Expected


def typed(text: str, expected: Expected) -> str:
    """The value as JSON. Where a string is allowed too, `7` is a number only if that is valid."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, ArithmeticError, RecursionError, GrammarError):
        value = json.loads(written, parse_constant=int)
        if "string" not in expected.types:
            return written
        if not (isinstance(value, str) or expected.lists(text)) and expected.admits(value):
            return written
    return dump(text)
