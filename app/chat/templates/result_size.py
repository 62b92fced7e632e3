"""Estimates the size of a template operation's result, to refuse it before it is allocated."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.utils import Namespace

# In characters. A prompt of a million tokens has about a tenth as many.
MAX_LENGTH = 2**25
_ITEM_LENGTH = 8
_MAX_INTEGER_BITS = 4096
# These never print their operands, and templates apply them to all the messages inside loops.
_STRUCTURAL = frozenset({
    "append", "attr", "count", "d", "default", "dictsort", "first", "get", "items", "keys", "last",
    "length", "list", "map", "pop", "reject", "rejectattr", "reverse", "select", "selectattr",
    "update", "values",
})  # fmt: skip
_PADDING = frozenset({"batch", "center", "ljust", "rjust", "round", "slice", "zfill"})
_WIDE_FIELD = re.compile(r"(%(\([^()]*\))?|\{[^{}:]*:.?)[-+#<>^=,. \d]{0,16}(\d{4}|[*{])")


def check_length(length: int, operation: str) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"the result of {operation} is too large")


def printed_length(value: Any) -> int:
    """Estimates a value's length as text.

    It stops counting at the limit, because a list can hold another many times over.
    """
    length, pending = 0, [value]
    while pending and length <= MAX_LENGTH:
        item = pending.pop()
        if isinstance(item, str):
            length += len(item)
        elif isinstance(item, Collection):
            length += _ITEM_LENGTH * len(item)
            pending += item.items() if isinstance(item, Mapping) else item
        elif isinstance(item, Namespace):
            pending.append(item._Namespace__attrs)
    return length


def check_operator(operator: str, left: Any, right: Any) -> None:
    length = 0
    match operator, left, right:
        case "**", int(), int():
            length = left.bit_length() * right * MAX_LENGTH // _MAX_INTEGER_BITS
        case "*", int(), int():
            length = (left.bit_length() + right.bit_length()) * MAX_LENGTH // _MAX_INTEGER_BITS
        case ("*", Collection() as items, int(times)) | ("*", int(times), Collection() as items):
            length = _own_length(items) * times
        case "+", Collection(), Collection():
            length = _own_length(left) + _own_length(right)
        case "%", str(), _:
            length = _formatted_length(left, right)
    check_length(length, operator)


def check_call(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Checks a filter, or a method of `subject`."""
    if name not in _STRUCTURAL:
        check_length(printed_length([subject, arguments]), name)
        check_length(_multiplied_length(name, subject, arguments), name)


def _multiplied_length(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """For the calls whose result can be far larger than their operands together."""
    number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    longest = max(map(printed_length, arguments), default=0)
    if name in _PADDING:
        return number * _ITEM_LENGTH
    match name, arguments:
        case "format" | "format_map", _:
            return _formatted_length(subject, arguments)
        case "replace", [old, new, *_]:
            return str(subject).count(str(old)) * printed_length(new)
        case "join", [separator, *_] if isinstance(subject, Collection):
            return len(subject) * printed_length(separator)
        case "indent", _:
            return (str(subject).count("\n") + 1) * max(number, longest)
        case "expandtabs" | "translate" | "tojson", _:
            per_item = _ITEM_LENGTH if name == "tojson" else 1
            return printed_length(subject) // per_item * max(number, longest)
    return 0


def _own_length(items: Collection[Any]) -> int:
    return len(items) * (1 if isinstance(items, str) else _ITEM_LENGTH)


def _formatted_length(pattern: Any, values: Any) -> int:
    text = str(pattern)
    if _WIDE_FIELD.search(text):
        return MAX_LENGTH + 1
    return (text.count("%") + text.count("{")) * printed_length(values)
