"""Recognises a template's tool format from the way it writes two sample calls."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from app.chat.formats import FORMATS, ID, ID_PATTERN, Call, Tagged, ToolFormat

SAMPLE_CALLS: tuple[Call, ...] = (("first_tool", {"key": "one"}), ("other_tool", {"key": "two"}))


def detect(rendered: str, names: Iterable[str]) -> tuple[str, ToolFormat] | None:
    """The first of the named formats in which `rendered` holds `SAMPLE_CALLS`."""
    for name in names:
        if fitted := _fit(FORMATS[name], rendered):
            return name, fitted
    return None


def _fit(description: ToolFormat, rendered: str) -> ToolFormat | None:
    """The description with a template's own whitespace, if that wrote `SAMPLE_CALLS` so.

    The grammar dictates this whitespace, so it has to be what the model was trained on.
    """
    if description.alone:
        heads = (replace(description, open=o, middle=m) for o, m in description.heads)
        found = any(head.write(SAMPLE_CALLS[:1]) in rendered for head in heads)
        return description if found else None
    match = re.search(_sample_pattern(description), rendered)
    if match is None:
        return None
    seen = match.groupdict()
    arguments = description.arguments
    if isinstance(arguments, Tagged):
        arguments = replace(arguments, middle=seen.pop("tag_middle"), close=seen.pop("tag_close"))
    literals: dict[str, Any] = {k: v for k, v in seen.items() if ID not in getattr(description, k)}
    return replace(description, arguments=arguments, **literals)


def _sample_pattern(d: ToolFormat) -> str:
    """Whitespace between two literals goes to the first, except that none ends `close`."""

    def call(name: str, arguments: Mapping[str, Any], *, capture: bool) -> str:
        def group(field: str, pattern: str) -> str:
            return f"(?P<{field}>{pattern})" if capture else pattern

        if isinstance(tags := d.arguments, Tagged):
            [(key, value)] = arguments.items()
            body = re.escape(tags.open + key) + group("tag_middle", _spaced(tags.middle))
            body += value + group("tag_close", _spaced(tags.close))
        else:
            body = _loose(d.write_arguments(arguments))
        head = group("open", _loose(d.open)) + name + group("middle", _spaced(d.middle))
        return head + body + group("close", r"\s*" + _loose(d.close) if d.close else "")

    before = _loose(d.before) + r"\s*" if d.before else ""
    after = r"\s*" + _loose(d.after) if d.after else ""
    first, second = call(*SAMPLE_CALLS[0], capture=True), call(*SAMPLE_CALLS[1], capture=False)
    between = _spaced(d.between)
    return f"(?P<before>{before}){first}(?P<between>{between}){second}(?P<after>{after})"


def _loose(literal: str) -> str:
    characters = (ID_PATTERN if c == ID else re.escape(c) for c in literal if not c.isspace())
    return r"\s*".join(characters)


def _spaced(literal: str) -> str:
    return rf"\s*{_loose(literal)}\s*"
