"""Jinja as chat templates expect it, in a sandbox and under a time limit."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, meta, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from app.chat.escaping import MARK

# Not an identifier, so that no template can assign to it.
_DEADLINE = "the deadline"
_MAX_REPEATED_LENGTH = 2**20
_MAX_POWER_BITS = 4096


class RenderError(Exception):
    """The template refused its input, or failed on it."""


class RenderTimeoutError(Exception):
    pass


class Template:
    def __init__(self, source: str, time_limit: float) -> None:
        self._time_limit = time_limit
        tree = _ENVIRONMENT.parse(source)
        self.variables = frozenset(meta.find_undeclared_variables(tree))
        # A template can only run long by looping or recursing, and a thread cannot be killed.
        blocks: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For)]
        blocks += tree.find_all(nodes.Macro)
        for block in blocks:
            check = nodes.Filter(nodes.Const(None), "check_deadline", [], [], None, None)
            block.body.insert(0, nodes.ExprStmt(check, lineno=block.lineno))
        tree.set_environment(_ENVIRONMENT)
        self._compiled = _ENVIRONMENT.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        deadline = time.monotonic() + self._time_limit
        try:
            return self._compiled.render({**variables, _DEADLINE: deadline})
        except RenderTimeoutError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise RenderError(str(error)) from error


class _Sandbox(SandboxedEnvironment):
    """Not the immutable one: some templates append to lists, and each render has its own data."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_huge(operator, left, right):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _is_huge(operator: str, left: Any, right: Any) -> bool:
    match operator, left, right:
        case "**", int(), int():
            return bool(left.bit_length() * right > _MAX_POWER_BITS)
        case ("*", Sized() as items, int(times)) | ("*", int(times), Sized() as items):
            return len(items) * times > _MAX_REPEATED_LENGTH
    return False


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@pass_context
def _check_deadline(context: Context, _: None) -> None:
    if time.monotonic() > context[_DEADLINE]:
        raise RenderTimeoutError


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


_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "raise_exception": _raise_exception,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}
_ENVIRONMENT = _Sandbox(
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag],
)
_ENVIRONMENT.globals.update(_FUNCTIONS)
_ENVIRONMENT.filters.update(tojson=_to_json, from_json=json.loads, check_deadline=_check_deadline)
