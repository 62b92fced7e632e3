"""Reads the Lark grammar of a custom tool, in the subset that OpenAI documents.

llguidance reads Lark too, but keeps the result to itself. A tool's input sits inside a call, where
its characters must be escaped as the model's syntax requires, so the rules are needed here.
"""

import json
import re
from dataclasses import dataclass

from app.chat.grammar.errors import Deadline, GrammarError
from app.chat.grammar.lark import UNLIMITED
from app.chat.grammar.patterns import Pattern

_TOKEN = re.compile(
    r"""
      (?P<space>[ \t\r]+ | \\\r?\n | (?://|\#)[^\n]*)
    | (?P<newline>\n)
    | (?P<string>"(?:\\.|[^"\\\n])*"i?)
    | (?P<regex>/(?:\\.|[^/\\\n])+/[imslux]*)
    | (?P<name>[A-Za-z_](?:\w|-(?!>))*)
    | (?P<number>[0-9]+)
    | (?P<mark>%\w+ | -> | \.\. | .)
    """,
    re.VERBOSE,
)
_REPEATS = {"?": (0, 1), "*": (0, UNLIMITED), "+": (1, UNLIMITED)}
_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_FLOAT = rf"(?:\d+[eE][+-]?\d+|{_DECIMAL}(?:[eE][+-]?\d+)?)"
# What `%import common` offers.
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": rf"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


@dataclass(frozen=True, slots=True)
class Repeat:
    """An expression that occurs from `least` to `most` times."""

    item: "Expression"
    least: int
    most: int


@dataclass(frozen=True, slots=True)
class Alternatives:
    """Sequences of expressions, of which one must match."""

    options: tuple[tuple["Expression", ...], ...]


# A string is the name of a rule or a terminal.
Expression = str | Pattern | Repeat | Alternatives


class LarkReader:
    """Parses a grammar into `definitions` and `ignored`, or raises `GrammarError`."""

    def __init__(self, source: str, deadline: Deadline) -> None:
        self.definitions: dict[str, Expression] = {}
        # What `%ignore` allows between terminals.
        self.ignored: list[Expression] = []
        self._source = source
        self._deadline = deadline
        # Two line breaks, since a backslash at the very end swallows one.
        self._tokens = [t for t in _TOKEN.finditer(source + "\n\n") if not t["space"]]
        self._at = 0
        while self._at < len(self._tokens):
            if not self._skip("\n"):
                self._statement()
                self._expect("\n")

    def _statement(self) -> None:
        if self._skip("%import"):
            self._import()
        elif self._skip("%ignore"):
            self.ignored.append(self._alternatives())
        else:
            # These prefixes only shape a parse tree.
            self._skip("!")
            self._skip("?")
            name = self._take("name")
            self._expect(":")
            self._define(name, self._alternatives())

    def _import(self) -> None:
        self._expect("common")
        if self._skip("."):
            name = self._take("name")
            names = {self._take("name") if self._skip("->") else name: name}
        else:
            self._expect("(")
            names = {}
            while not names or self._skip(","):
                name = self._take("name")
                names[name] = name
            self._expect(")")
        for alias, name in names.items():
            if name not in _COMMON:
                raise GrammarError(f"`common` has no terminal called {name!r}")
            self._define(alias, self._pattern(_COMMON[name]))

    def _define(self, name: str, expression: Expression) -> None:
        if name in self.definitions:
            raise GrammarError(f"it defines {name!r} twice")
        self.definitions[name] = expression

    def _alternatives(self) -> Alternatives:
        options = [self._sequence()]
        while self._skip_to_bar():
            options.append(self._sequence())
        return Alternatives(tuple(options))

    def _skip_to_bar(self) -> bool:
        """A definition goes on if a later line starts with a bar."""
        before = self._at
        while self._skip("\n"):
            pass
        if self._skip("|"):
            return True
        self._at = before
        return False

    def _sequence(self) -> tuple[Expression, ...]:
        items = []
        while self._tokens[self._at][0] not in ("\n", "|", ")", "]", "->"):
            self._deadline.check()
            items.append(self._repeated(self._atom()))
        if self._skip("->"):
            self._take("name")
        return tuple(items)

    def _repeated(self, item: Expression) -> Expression:
        for mark, counts in _REPEATS.items():
            if self._skip(mark):
                return Repeat(item, *counts)
        if self._skip("~"):
            least = self._count()
            most = self._count() if self._skip("..") else least
        elif self._skip("{"):
            least = most = self._count(default=0)
            if self._skip(","):
                most = self._count(default=UNLIMITED)
            self._expect("}")
        else:
            return item
        if least > most:
            raise GrammarError(f"a repetition runs backwards, from {least} to {most}")
        return Repeat(item, least, most)

    def _count(self, default: int | None = None) -> int:
        if default is not None and not self._tokens[self._at]["number"]:
            return default
        return min(int(self._take("number")[:18]), UNLIMITED)

    def _atom(self) -> Expression:
        token = self._tokens[self._at]
        if self._skip("(") or self._skip("["):
            inner = self._alternatives()
            self._expect(")" if token[0] == "(" else "]")
            return inner if token[0] == "(" else Repeat(inner, 0, 1)
        if token["regex"]:
            source, _, flags = self._take("regex")[1:].rpartition("/")
            return self._pattern(source, flags)
        return self._literal() if token["string"] else self._take("name")

    def _literal(self) -> Pattern:
        written = self._take("string")
        text = _unquoted(written)
        if not self._skip(".."):
            return self._pattern(_escaped(text), "i" if written.endswith("i") else "")
        last = _unquoted(self._take("string"))
        if len(text) != 1 or len(last) != 1 or text > last:
            raise GrammarError(f"the range from {written} needs two characters, in order")
        return self._pattern(f"[{_escaped(text)}-{_escaped(last)}]")

    def _pattern(self, source: str, flags: str = "") -> Pattern:
        if unknown := set(flags) - set("isu"):
            raise GrammarError(f"the regular expression flag `{min(unknown)}` is not supported")
        return Pattern(f"^(?{flags}:{source})$", self._deadline)

    def _skip(self, text: str) -> bool:
        found = self._at < len(self._tokens) and self._tokens[self._at][0] == text
        self._at += found
        return found

    def _expect(self, text: str) -> None:
        if not self._skip(text):
            raise self._unexpected()

    def _take(self, kind: str) -> str:
        token = self._tokens[self._at]
        if not token[kind]:
            raise self._unexpected()
        self._at += 1
        return token[0]

    def _unexpected(self) -> GrammarError:
        token = self._tokens[self._at]
        line = self._source.count("\n", 0, token.start()) + 1
        if token["newline"]:
            return GrammarError(f"line {line} ends too soon")
        return GrammarError(f"`{token[0][:40]}` on line {line} is misplaced or not supported")


def _unquoted(written: str) -> str:
    # JSON has all of Lark's escapes but this one.
    spelt = re.sub(r"\\(x|.)", lambda e: r"\u00" if e[1] == "x" else e[0], written.rstrip("i"))
    try:
        text: str = json.loads(spelt, strict=False)
        text.encode()
    except ValueError:
        raise GrammarError(f"the string {written[:40]} has an unknown escape") from None
    return text


def _escaped(text: str) -> str:
    return re.sub(r"[\\^$.|?*+()\[\]{}-]", r"\\\g<0>", text)
