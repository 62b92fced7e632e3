"""Writes the lines of a TOML file."""

import json
import re
from collections.abc import Iterable
from itertools import starmap
from typing import Any

_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)


def toml_header(names: Iterable[str]) -> str:
    return f"[{'.'.join(map(_key, names))}]"


def toml_pair(key: str, value: Any) -> str:
    return f"{_key(key)} = {_value(value)}"


def _key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _value(key)


def _value(value: Any) -> str:
    match value:
        case dict():
            return f"{{{', '.join(starmap(toml_pair, value.items()))}}}"
        case list():
            return f"[{', '.join(map(_value, value))}]"
        case str() | bool():
            return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    # Python writes numbers, dates and times as TOML does.
    return str(value)
