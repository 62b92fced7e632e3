"""Gives a type to a value that a format writes as bare text."""

import json

from app.chat.formats import PYTHON_WORDS, dump

_JSON_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}


def typed(text: str, types: frozenset[str]) -> str:
    """The value as JSON. Where a string is allowed too, `7` is a number only if numbers are."""
    written = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(written, parse_constant=int)
    except (ValueError, RecursionError):
        return dump(text)
    return written if "string" not in types or _JSON_TYPES.get(type(value)) in types else dump(text)
