"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import TypeVar

from app.chat.grammar.compile_check import find_fault
from app.chat.grammar.errors import Deadline, GrammarError
from app.core.requests import JsonSchema
from app.core.sampling import Grammar

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = r"/[^\s\S]/"
# Stands for no limit on repetitions. It is the largest count that Lark can write.
UNLIMITED = 2**31 - 2
# llguidance cannot see that an intersection has ended, and panics if a special token is forced
# straight after one. A bare number avoids that with an optional space, but a string cannot.
AFTER_NUMBER = '" "?'
_POSITION = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")
_SOURCE_LISTING = re.compile(r"\n\s+\d+ \|.*", re.DOTALL)
_MAX_REASON_LENGTH = 400

T = TypeVar("T")


class Lark:
    """A grammar under construction. Its methods add definitions and return their names."""

    def __init__(self) -> None:
        self.deadline = Deadline()
        # The keywords of its schemas that the grammar does not enforce.
        self.relaxed: list[str] = []
        # The expression for a marker token, which a free string of JSON may hold as text.
        self.markers = ""
        self._numbers = count()
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends at its first match."""
        return self._define("rule", body, "[lazy]")

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, schema: JsonSchema) -> str:
        """A value that llguidance's own compiler constrains, with no whitespace round it."""
        options = {"whitespace_flexible": False}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def name(self) -> str:
        """Reserves a name for a rule that is used before `define` gives its body."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def include(self, definitions: Iterable[str]) -> None:
        self._lines += definitions

    def grammar(self, start: str, param: str) -> Grammar:
        """Finishes the grammar, and raises `GrammarError` if it does not compile."""
        source = "\n".join([f"start: {start}", *dict.fromkeys(self._lines), ""])
        if fault := find_fault(source):
            reason = _POSITION.sub("", _SOURCE_LISTING.sub("", fault))
            raise GrammarError(" ".join(reason.split())[:_MAX_REASON_LENGTH])
        return Grammar(source, param, tuple(self.relaxed))

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        key = (prefix, body, options)
        if key not in self._names:
            self._names[key] = f"{prefix}_{next(self._numbers)}"
            self.define(self._names[key] + options, body)
        return self._names[key]


def quote(text: str) -> str:
    return json.dumps(text)


def tokens(ids: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for token in sorted(ids):
        if runs and runs[-1][1] == token - 1:
            runs[-1][1] = token
        else:
            runs.append([token, token])
    return "<[" + ",".join(f"{low}-{high}" for low, high in runs) + "]>"


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def is_terminal(expression: str) -> bool:
    """Whether it can be a part of one lexeme. It must quote no text from a request."""
    return "rule_" not in expression


def times_between(least: int, most: int) -> str:
    return f"{{{least},{most if most < UNLIMITED else ''}}}"


def repeated(item: str, separator: str, least: int, most: int) -> str:
    if most == 0:
        return ""
    more = f"{{{max(least - 1, 0)},{most - 1 if most < UNLIMITED else ''}}}"
    items = item if most == 1 else f"{item} ({separator} {item}){more}"
    return items if least else f"({items})?"


def reachable(
    rules: Mapping[str, T], root: str, references: Callable[[T], Iterable[str]]
) -> dict[str, list[str]]:
    """The rules of a caller's grammar that `root` leads to, each with those that it names."""
    uses: dict[str, list[str]] = {}
    pending = [root]
    while pending:
        name = pending.pop()
        if name not in rules:
            raise GrammarError(f"it has no rule called {name!r}")
        if name not in uses:
            uses[name] = list(references(rules[name]))
            pending += uses[name]
    return uses
