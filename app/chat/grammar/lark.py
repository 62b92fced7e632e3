"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable
from itertools import count

from app.chat.formats.specials import STAND_IN, Specials
from app.chat.formats.syntax import ID, ID_PATTERN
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
_NO_FORCING = '%llguidance {"no_forcing": true}'
_POSITION = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")
_SOURCE_LISTING = re.compile(r"\n\s+\d+ \|.*", re.DOTALL)
_MAX_REASON_LENGTH = 400


class Lark:
    """A grammar under construction. Its methods add definitions and return their names."""

    def __init__(self) -> None:
        self.deadline = Deadline()
        # The keywords of its schemas that the grammar does not enforce.
        self.relaxed: list[str] = []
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


class TextGrammar:
    """Builds rules for free text, which may also hold any marker token but those in `barred`."""

    def __init__(self, lark: Lark, specials: Specials, barred: str = "") -> None:
        self._lark = lark
        self._specials = specials
        self._barred = specials.spell(barred)

    def literal(self, text: str) -> str:
        return literal(self._specials, self._specials.spell(text))

    def any(self, without: str = "") -> str:
        """Any text that lacks the special tokens in `without`, which `Specials` has spelt."""
        return f"{self._lark.terminal(ANY_TEXT)} {self.after_marker(without)}"

    def after_marker(self, without: str = "") -> str:
        """Nothing, or the rest of such a text from its first marker on."""
        markers = self._markers(without)
        return f"({tokens(markers)} {self._lark.terminal(ANY_TEXT)})*" if markers else ""

    def through(self, spelt: str) -> str:
        """Any text up to and including the first `spelt`."""
        lead, *rest = STAND_IN.split(spelt, maxsplit=1)
        text = self._lark.terminal(ANY_TEXT)
        if not rest:
            last = self._lark.lazy(f"{text} {quote(lead)}")
        else:
            last = self._lark.terminal(f"{text} {quote(lead)}") if lead else text
            last += " " + literal(self._specials, "".join(rest))
        markers = self._markers("".join(rest[:1]))
        return self._lark.rule(f"({text} {tokens(markers)})* {last}" if markers else last)

    def matching(self, characters: str, spelt: str) -> str:
        """Text that fits the terminal `characters`, and then `spelt`, which it cannot hold."""
        lead, *rest = STAND_IN.split(spelt, maxsplit=1)
        if not rest:
            # Any bytes, not any text, so that the lexer sees at once that a match is the end.
            holding = f"~{NO_TEXT} {quote(lead.strip())} ~{NO_TEXT}"
            characters = f"({characters} & ~({holding}))"
        elif not lead and "&" in characters:
            self._lark.include([_NO_FORCING])
        # One lexeme, since the lexer would otherwise read on into the closing text.
        text = self._lark.terminal(f"{characters} {quote(lead)}")
        return f"{text} {literal(self._specials, ''.join(rest))}"

    def by_character(self, spelt: str) -> str:
        """`spelt` with a lexeme for each character, to follow a rule that is written that way."""
        return " ".join(literal(self._specials, character) for character in spelt)

    def _markers(self, without: str) -> frozenset[int]:
        barred = map(self._specials.id, STAND_IN.findall(self._barred + without))
        return self._specials.marker_ids.difference(barred)


def quote(text: str) -> str:
    return json.dumps(text)


def literal(specials: Specials, spelt: str) -> str:
    """The expression for text in which `specials` has replaced the special tokens."""
    parts = [
        tokens([specials.id(part)]) if index % 2 else _with_ids(part)
        for index, part in enumerate(STAND_IN.split(spelt))
        if part
    ]
    return " ".join(parts)


def _with_ids(text: str) -> str:
    return f" /{ID_PATTERN}/ ".join(quote(part) if part else "" for part in text.split(ID))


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


def times_between(least: int, most: int) -> str:
    return f"{{{least},{most if most < UNLIMITED else ''}}}"


def repeated(item: str, separator: str, least: int, most: int) -> str:
    if most == 0:
        return ""
    more = f"{{{max(least - 1, 0)},{most - 1 if most < UNLIMITED else ''}}}"
    items = item if most == 1 else f"{item} ({separator} {item}){more}"
    return items if least else f"({items})?"
