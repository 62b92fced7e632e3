"""Describes a validation failure in one line that names the key, the cause and the fix."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from app.config.settings import Settings

_TABLE = "expected a table, as in config.example.toml"
_CAUSES = {
    "missing": "this key is required",
    "model_type": _TABLE,
    "dict_type": _TABLE,
    "int_parsing": "expected a whole number, such as 8192",
    "byte_size": 'expected a size such as "512MB" or "1.5 GiB"',
    "tuple_type": "expected a list",
    "string_type": "expected text in quotes",
    "path_type": "expected a path in quotes",
}
_SECRETS = {"api_key", "api_keys", "admin_key", "metrics_key", "token"}


def all_keys(section: type[BaseModel] = Settings) -> Iterator[tuple[str, ...]]:
    """Yield the path of every table and key. NAME stands for a table that the operator names."""
    for name, field in section.model_fields.items():
        yield (name,)
        named = get_args(field.annotation)
        inner, prefix = (named[-1], (name, "NAME")) if named else (field.annotation, (name,))
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            yield from ((*prefix, *key) for key in all_keys(inner))


def describe(problem: ErrorDetails) -> str:
    location = tuple(part for part in problem["loc"] if isinstance(part, str))
    key = ".".join(location)
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], dict) and "source" in problem["input"] and location[2:]:
            name = ".".join(location[1:])
            return f'{key}: a model name with a dot needs quotes, as in [models."{name}"].'
        return f"{key}: unknown key.{_suggestion(location)}"
    cause = _CAUSES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    shown = "" if _SECRETS.intersection(location) else _shown(problem["input"])
    return f"{key}{shown}: {cause[0].lower()}{cause[1:]}."


def _shown(value: Any) -> str:
    is_scalar = isinstance(value, str | int | float)
    return f" = {json.dumps(value, ensure_ascii=False)[:80]}" if is_scalar else ""


def _suggestion(location: tuple[str, ...]) -> str:
    *table, typed = location
    typed = typed.strip().lower().replace("-", "_")
    keys = list(all_keys())
    siblings = [
        key[-1]
        for key in keys
        if len(key) == len(location)
        and all(part in (given, "NAME") for part, given in zip(key, table, strict=False))
    ]
    homes = [f"[{'.'.join(key[:-1])}]" for key in keys if key[-1] == typed and len(key) > 1]
    if homes and typed not in siblings:
        return f" It belongs in {' or '.join(homes)}."
    if close := get_close_matches(typed, siblings, n=1):
        return f" Did you mean {close[0]}?"
    return " config.example.toml lists every key."
