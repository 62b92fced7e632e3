"""Jinja as chat templates expect it, in a sandbox and under limits of time and memory.

The size of an operation's result is estimated first, to refuse it before it is allocated.
"""

import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import psutil
from jinja2 import TemplateError, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from app.chat.templates.escaping import MARK
from app.core.errors import ConfigError

_MAX_ADDED_BYTES = 512 * 2**20
# Most renders end sooner, and never pay for a look at the memory.
_SECONDS_BETWEEN_LOOKS = 0.01
# No chat template needs these, and what they make is hard to foresee.
_UNSAFE_METHODS = frozenset({"encode", "to_bytes"})
_UNSAFE_FILTERS = frozenset({"urlize", "wordwrap"})
# Jinja adds these to the calls inside a loop or a block.
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")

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


class RenderError(Exception):
    """The template refused its input, or failed on it."""


class RenderTimeoutError(Exception):
    """The template ran for longer than its time limit."""


def check_syntax(source: str) -> None:
    try:
        _ENVIRONMENT.parse(source)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template has an error on line {error.lineno}: {error.message}"
        ) from None


class Template:
    """A compiled Jinja template, each render of which is limited in time and memory."""

    def __init__(self, source: str, time_limit: float) -> None:
        self._time_limit = time_limit
        tree = _ENVIRONMENT.parse(source)
        self.variables = frozenset(meta.find_undeclared_variables(tree))
        _AddChecks().visit(tree)
        tree.set_lineno(1).set_environment(_ENVIRONMENT)
        self._compiled = _ENVIRONMENT.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        token = _LIMITS.set(_RenderLimits(self._time_limit))
        try:
            return self._compiled.render(variables)
        except RenderTimeoutError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise RenderError(str(error)) from error
        finally:
            _LIMITS.reset(token)


class _RenderLimits:
    """A thread can be neither killed nor given a memory limit, so a render checks its own."""

    def __init__(self, seconds: float) -> None:
        now = time.monotonic()
        self._deadline = now + seconds
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        self._baseline = 0

    def check(self) -> None:
        now = time.monotonic()
        if now > self._deadline:
            raise RenderTimeoutError
        if now > self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            memory = psutil.Process().memory_info().rss
            self._baseline = self._baseline or memory
            if memory - self._baseline > _MAX_ADDED_BYTES:
                raise SecurityError("it uses too much memory")


# Unset while compiling, so that Jinja cannot evaluate a checked expression ahead of a render.
_LIMITS: ContextVar[_RenderLimits] = ContextVar("limits")


class _AddChecks(NodeTransformer):
    """Covers what Jinja's sandbox has no hook for: loops, recursion, `~` and slices."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For() | nodes.Macro():
                node.body.insert(0, nodes.ExprStmt(_filter("checked", nodes.Const(None))))
            case nodes.Concat():
                return _filter("join", nodes.List(node.nodes))
            case nodes.Getitem(arg=nodes.Slice()):
                return _filter("checked", node)
        return node


def _filter(name: str, value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


class _Sandbox(SandboxedEnvironment):
    """Not the immutable one: some templates append to lists, and each render has its own data."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        kept, length = [], 0
        for part in parts:
            kept.append(part)
            length += len(part)
            _check_length(length, "the template")
        return "".join(kept)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _UNSAFE_METHODS and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_operator(operator, left, right)
        return _checked(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja hands out `str.format` in a wrapper.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str | list):
            name, args = function.__name__, tuple(map(_listed, args))
            if name == "join" and args:
                _check_call(name, args[0], [subject])
            else:
                given = [value for key, value in kwargs.items() if key not in _JINJA_KEYWORDS]
                _check_call(name, subject, [*args, *given])
        return _checked(super().call(context, function, *args, **kwargs))


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters take the context or the environment first.
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _LIMITS.get().check()
        subject, *others = args[skipped:]
        subject = _listed(subject) if name in ("join", "sum", "tojson") else subject
        _check_call(name, subject, [*others, *kwargs.values()])
        return function(*args[:skipped], subject, *others, **kwargs)

    return guarded


def _listed(value: Any) -> Any:
    """An iterator cannot be measured without being used up."""
    return list(value) if isinstance(value, Iterator) else value


def _checked(value: Any) -> Any:
    _LIMITS.get().check()
    return value


def _printable(value: Any) -> Any:
    if not isinstance(value, str):
        _check_length(_printed_length(value), "printing")
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and does not escape HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=_jsonable, **options)
    return text.replace(json.dumps(MARK)[1:-1], MARK) if ensure_ascii else text


def _jsonable(value: Any) -> Any:
    if isinstance(value, Undefined):
        return None
    if isinstance(value, Iterator):
        return list(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _check_length(length: int, operation: str) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"the result of {operation} is too large")


def _printed_length(value: Any) -> int:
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


def _check_operator(operator: str, left: Any, right: Any) -> None:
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
    _check_length(length, operator)


def _check_call(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Checks a filter, or a method of `subject`."""
    if name not in _STRUCTURAL:
        _check_length(_printed_length([subject, arguments]), name)
        _check_length(_multiplied_length(name, subject, arguments), name)


def _multiplied_length(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """For the calls whose result can be far larger than their operands together."""
    number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    longest = max(map(_printed_length, arguments), default=0)
    if name in _PADDING:
        return number * _ITEM_LENGTH
    match name, arguments:
        case "format" | "format_map", _:
            return _formatted_length(subject, arguments)
        case "replace", [old, new, *_]:
            return str(subject).count(str(old)) * _printed_length(new)
        case "join", [separator, *_] if isinstance(subject, Collection):
            return len(subject) * _printed_length(separator)
        case "indent", _:
            return (str(subject).count("\n") + 1) * max(number, longest)
        case "expandtabs" | "translate" | "tojson", _:
            per_item = _ITEM_LENGTH if name == "tojson" else 1
            return _printed_length(subject) // per_item * max(number, longest)
    return 0


def _own_length(items: Collection[Any]) -> int:
    return len(items) * (1 if isinstance(items, str) else _ITEM_LENGTH)


def _formatted_length(pattern: Any, values: Any) -> int:
    text = str(pattern)
    if _WIDE_FIELD.search(text):
        return MAX_LENGTH + 1
    return (text.count("%") + text.count("{")) * _printed_length(values)


_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "raise_exception": _raise_exception,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}
_ENVIRONMENT = _Sandbox(
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag],
    finalize=_printable,
)
_ENVIRONMENT.globals.update(_FUNCTIONS)
del _ENVIRONMENT.globals["lipsum"]
_ENVIRONMENT.filters.update(tojson=_to_json, from_json=json.loads)
_ENVIRONMENT.filters = {"checked": _checked} | {
    name: _guarded(name, function)
    for name, function in _ENVIRONMENT.filters.items()
    if name not in _UNSAFE_FILTERS
}
