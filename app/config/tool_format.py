"""Reads a `tool_format` table, which describes a model's tool calls as the built-in formats do."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from app.core.call_syntax import (
    ID,
    NAME,
    Braced,
    Elements,
    Json,
    Pythonic,
    Syntax,
    Tagged,
    ToolFormat,
    is_untagged,
)

T = TypeVar("T")

_SYNTAXES: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Json, Tagged, Braced, Pythonic, Elements)
}
# A table with one of these fields need not name its syntax.
_SIGNS = {"open": "tagged", "quote": "braced", "prefix": "elements"}


def read_format(value: Mapping[str, Any]) -> ToolFormat:
    """Raises a `ValueError` that names the field if the table has a mistake."""
    table = {key: _with_placeholders(each) for key, each in value.items()}
    form = _built(ToolFormat, table | {"arguments": _syntax(table.get("arguments", {}))})
    for mistake in _mistakes(form):
        raise ValueError(mistake)
    return form


def _check(value: Any) -> Any:
    if isinstance(value, Mapping):
        read_format(value)
    elif not isinstance(value, str):
        raise ValueError("expected a format's name in quotes, or a table")
    return value


def _syntax(value: Any) -> Syntax:
    table = dict(value) if isinstance(value, Mapping) else {"syntax": value}
    name = table.pop("syntax", next((_SIGNS[key] for key in table if key in _SIGNS), "json"))
    if not (kind := _SYNTAXES.get(str(name).lower())):
        raise ValueError(
            '`arguments` must be "json", "pythonic", or a table with `open`, `quote` or `prefix`'
        )
    syntax: Syntax = _built(kind, table, "arguments.")
    return syntax


def _built(kind: type[T], table: Mapping[str, Any], path: str = "") -> T:
    known = {each.name: each for each in fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in table.items():
        if key not in known:
            close = get_close_matches(key, known, n=1) or list(known) or ["syntax"]
            raise ValueError(f"`{path}{key}` is no field of a format. Use {', '.join(close)}")
        try:
            values[key] = TypeAdapter(get_type_hints(kind)[key]).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"`{path}{key}`: {error.errors()[0]['msg'].lower()}") from None
    for key, field in known.items():
        if field.default is MISSING and key not in values:
            raise ValueError(f"`{path}{key}` is required")
    return kind(**values)


def _with_placeholders(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("{id}", ID).replace("{name}", NAME)
    if isinstance(value, Mapping):
        return {key: _with_placeholders(each) for key, each in value.items()}
    return list(map(_with_placeholders, value)) if isinstance(value, list) else value


def _mistakes(form: ToolFormat) -> Iterator[str]:
    """What would leave the parser unable to find where a call or one of its parts ends."""
    for opening, middle in (*form.heads, *form.bare_heads):
        if not form.alone and not opening.partition(ID)[0].strip():
            yield "`before` or `open` must start a call with some text, unless `alone` is set"
        if (form.alone or is_untagged(opening)) and not middle:
            yield "`middle` must have some text to end the name, since no tag opens the call"
    middles = {middle for _, middle in form.heads}
    if any(NAME in each for each in set(form.literals()) - middles):
        yield "{name} can stand only in `middle`. The name itself comes between `open` and `middle`"
    match form.arguments:
        case Tagged(open, middle, close) if not (open.strip() and middle.strip() and close.strip()):
            yield "`arguments.open`, `arguments.middle` and `arguments.close` must have some text"
        case Tagged() | Elements() if not form.close.strip():
            yield "`close` must have some text, to end a list of tagged arguments"
        case Braced(quote) if not quote.strip():
            yield "`arguments.quote` must have some text"
        case Pythonic() if not form.close.startswith(")"):
            yield '`close` must start with ")", to end Python\'s arguments'


ToolFormatSetting = Annotated[str | dict[str, Any], BeforeValidator(_check)]
