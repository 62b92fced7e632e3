"""GBNF to Lark, through llguidance's parser.

Its own writer is not used, because it changes what some grammars accept: it makes lexemes of
simple rules, and a lexeme takes all it can, so `ws "\\n"` would never end.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as ast

from app.chat.grammar.errors import GrammarError
from app.chat.grammar.lark import either, reachable
from app.chat.grammar.trial import has_unwieldy_terminal

_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_CHARACTER = re.compile(r"\\x..|\\.|.")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def translate(text: str, root: str) -> tuple[str, list[str]]:
    """The root's new name, and the definitions of the rules that it uses."""
    try:
        rules = ast.GrammarParser().parse(_ESCAPE.sub(_respell, text.removeprefix("\ufeff")))
        uses = reachable(rules, root, _references)

        def written(prefix: str, order: Iterable[str]) -> tuple[str, list[str]]:
            names = {name: f"{prefix}_{number}" for number, name in enumerate(order)}
            return names[root], [
                f"{names[n]}: {_write(rules[n].alternatives, names)}" for n in names
            ]

        # Without recursion, the whole grammar can be one lexeme, which is far faster.
        with suppress(CycleError):
            start, terminals = written("GBNF", TopologicalSorter(uses).static_order())
            if not has_unwieldy_terminal(terminals):
                return start, terminals
        return written("gbnf", uses)
    except (ast.GbnfToLarkError, ValueError) as error:
        raise GrammarError(str(error)) from None
    except (IndexError, RecursionError):
        raise GrammarError("it is cut short or nested too deeply") from None


def _respell(escape: re.Match[str]) -> str:
    """The parser drops the leading zeros of \\u escapes, and does not know \\-."""
    code = escape[1]
    if len(code) == 1:
        return r"\x2d" if code == "-" else escape[0]
    point = int(code[1:], 16)
    if 0xD800 <= point <= 0xDFFF or point > sys.maxunicode:
        raise ValueError(f"{escape[0]} is not a character")
    return rf"\x{point:02x}" if point < 0x80 else chr(point)


def _references(node: ast.ASTNode) -> Iterator[str]:
    if isinstance(node, ast.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _write(node: ast.ASTNode, names: dict[str, str]) -> str:
    """No terminal is longer than one character, so the lexer never has a choice to make."""
    parts = [_write(child, names) for child in node.children()]
    match node:
        case ast.RuleRefNode(name):
            return names[name]
        case ast.LiteralNode(value):
            characters = _CHARACTER.findall(_printable(value))
            parts = [f'"{c[1]}"' if c in (r"\[", r"\]") else f'"{c}"' for c in characters]
        case ast.RegexNode("."):
            return "/(?s:.)/"
        case ast.RegexNode(characters_allowed):
            # Doubled, these are set operators in Rust's character classes.
            return "/" + re.sub("[&~]", r"\\\g<0>", _printable(characters_allowed)) + "/"
        case ast.RepetitionNode(_, least, most):
            return f"({parts[0]}){{{least},{'' if most is None else most}}}"
        case ast.AlternativeNode() if len(parts) > 1:
            return either(parts)
    return " ".join(parts) or '""'


def _printable(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: rf"\x{ord(found[0]):02x}", text)
