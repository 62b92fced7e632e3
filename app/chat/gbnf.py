"""GBNF to Lark. llguidance parses it; its own writer knows only `root` and merges rule names."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as ast

from app.chat.lark import GrammarError

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def translate(text: str, root: str) -> tuple[str, list[str]]:
    """The root's new name, and the definitions of the rules that it uses."""
    try:
        rules = ast.GrammarParser().parse(_ESCAPE.sub(_respell, text.removeprefix("\ufeff")))
        return _write(rules, root)
    except (ast.GbnfToLarkError, ValueError) as error:
        raise GrammarError(str(error)) from None
    except (IndexError, RecursionError):
        raise GrammarError("it is cut short or nested too deeply") from None


def _write(rules: dict[str, ast.RuleNode], root: str) -> tuple[str, list[str]]:
    uses = _reachable(rules, root)
    # As a terminal, a rule without recursion is one regular expression, which is far faster.
    regular = set(_non_recursive(uses))
    names = {name: f"{'GBNF' if name in regular else 'gbnf'}_{n}" for n, name in enumerate(uses)}
    for name in uses:
        for node in _walk(rules[name]):
            _adapt(node, names)
    definitions = [f"{names[name]}: {rules[name].alternatives.simplify()}" for name in uses]
    return names[root], definitions


def _respell(escape: re.Match[str]) -> str:
    """llguidance drops the leading zeros of \\u escapes, and does not know \\-."""
    code = escape[1]
    if len(code) == 1:
        return r"\x2d" if code == "-" else escape[0]
    point = int(code[1:], 16)
    if 0xD800 <= point <= 0xDFFF or point > sys.maxunicode:
        raise ValueError(f"{escape[0]} is not a character")
    return rf"\x{point:02x}" if point < 0x80 else chr(point)


def _reachable(rules: dict[str, ast.RuleNode], root: str) -> dict[str, set[str]]:
    uses: dict[str, set[str]] = {}
    pending = [root]
    while pending:
        name = pending.pop()
        if name not in rules:
            raise GrammarError(f"it has no rule called {name!r}")
        if name not in uses:
            nodes = _walk(rules[name])
            uses[name] = {node.name for node in nodes if isinstance(node, ast.RuleRefNode)}
            pending += sorted(uses[name])
    return uses


def _non_recursive(uses: dict[str, set[str]]) -> Iterator[str]:
    sorter = TopologicalSorter(uses)
    # After a cycle is found, the sorter still gives every rule that does not depend on one.
    with suppress(CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)


def _walk(node: ast.ASTNode) -> Iterator[ast.ASTNode]:
    yield node
    for child in node.children():
        yield from _walk(child)


def _adapt(node: ast.ASTNode, names: dict[str, str]) -> None:
    match node:
        case ast.RuleRefNode():
            node.name = names[node.name]
        case ast.LiteralNode():
            node.value = _printable(_ESCAPE.sub(_without_bracket_escape, node.value))
        case ast.RegexNode(rx="."):
            node.rx = "(?s:.)"
        case ast.RegexNode():
            # Doubled, these are set operators in Rust's character classes.
            node.rx = _printable(node.rx).replace("&", r"\&").replace("~", r"\~")


def _without_bracket_escape(escape: re.Match[str]) -> str:
    return escape[1] if escape[1] in "[]" else escape[0]


def _printable(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: rf"\x{ord(found[0]):02x}", text)
