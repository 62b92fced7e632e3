"""Recognises a template's tool format, from how it writes example calls or how it asks for them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from app.core.call_syntax import ID, ID_PATTERN, Call, Pythonic, Tagged, ToolFormat

# With two arguments, the whitespace after each can be told from that before the call's end.
SAMPLE_CALLS: tuple[Call, ...] = (
    ("first_tool", {"key": "first_value", "more": "second_value"}),
    ("other_tool", {"key": "other_value"}),
)

# Some templates offer tools but never write a call. This text in their prompt gives the format.
_ANNOUNCEMENTS = {
    '<tool_call>\n{"name": ': "hermes",
    "<|tool_call|>": "granite3",
    "List of tools: ": "lfm2",
    "\uff5cDSML\uff5c calls>": "deepseek-v4.1",
    "[func_name1(": "llama4",
}


def detect(rendered: str, formats: Mapping[str, ToolFormat]) -> tuple[str, ToolFormat] | None:
    """The first of the formats in which `rendered` holds `SAMPLE_CALLS`."""
    for name, form in formats.items():
        if fitted := _fit(form, rendered):
            return name, fitted
    return None


def announced(prompt: str, formats: Mapping[str, ToolFormat]) -> tuple[str, ToolFormat] | None:
    """The one of the formats that a prompt with tools asks for."""
    for sign, name in _ANNOUNCEMENTS.items():
        if sign in prompt and name in formats:
            return name, formats[name]
    return None


def _fit(form: ToolFormat, rendered: str) -> ToolFormat | None:
    """The format with the template's own whitespace, or None if `rendered` does not use it.

    Earlier calls are shown with this whitespace, and round a bare value the grammar dictates it.
    """
    if form.alone or form.single:
        # Of the templates with Harmony's headers, some write several calls.
        several = [replace(form, single=False)] if form.between else []
        return next((each for each in [*several, form] if _holds_exactly(each, rendered)), None)
    # Some templates write only a message's first call.
    has_both = "other_value" in rendered
    match = re.search(_sample_pattern(form, has_both=has_both), rendered)
    if match is None:
        return None
    seen = match.groupdict()
    arguments = form.arguments
    if isinstance(arguments, Tagged):
        arguments = replace(arguments, middle=seen.pop("tag_middle"), close=seen.pop("tag_close"))
    literals: dict[str, Any] = {k: v for k, v in seen.items() if ID not in getattr(form, k)}
    return replace(form, arguments=arguments, **literals)


def _holds_exactly(form: ToolFormat, rendered: str) -> bool:
    calls = SAMPLE_CALLS[:1] if form.single else SAMPLE_CALLS
    variants = [
        form,
        *(replace(form, open=o, middle=m) for o, m in form.other_heads),
    ]
    written = (re.escape(variant.write(calls, ID)) for variant in variants)
    return any(re.search(text.replace(ID, ID_PATTERN), rendered) for text in written)


def _sample_pattern(form: ToolFormat, *, has_both: bool) -> str:
    """Whitespace between two literals goes to the first, except that none ends `close`."""
    captured: set[str] = set()

    def group(field: str, pattern: str) -> str:
        if field in captured:
            return f"(?P={field})" if field == "tag_close" else pattern
        captured.add(field)
        return f"(?P<{field}>{pattern})"

    def body(arguments: Mapping[str, Any]) -> str:
        if isinstance(tags := form.arguments, Tagged):
            return "".join(
                re.escape(tags.open + key)
                + group("tag_middle", _spaced(tags.middle))
                + value
                + group("tag_close", _spaced(tags.close))
                for key, value in arguments.items()
            )
        pattern = _loose(form.arguments.write(arguments))
        return pattern.replace('"', "[\"']") if isinstance(form.arguments, Pythonic) else pattern

    def call(name: str, arguments: Mapping[str, Any]) -> str:
        head = group("open", _loose(form.open)) + name + group("middle", _spaced(form.middle))
        return (
            head
            + body(arguments)
            + group("close", r"\s*" + _loose(form.close) if form.close else "")
        )

    before = _loose(form.before) + r"\s*" if form.before else ""
    after = r"\s*" + _loose(form.after) if form.after else ""
    calls = call(*SAMPLE_CALLS[0])
    if has_both:
        calls += group("between", _spaced(form.between)) + call(*SAMPLE_CALLS[1])
    return group("before", before) + calls + group("after", after)


def _loose(literal: str) -> str:
    characters = (ID_PATTERN if c == ID else re.escape(c) for c in literal if not c.isspace())
    return r"\s*".join(characters)


def _spaced(literal: str) -> str:
    return rf"\s*{_loose(literal)}\s*"
