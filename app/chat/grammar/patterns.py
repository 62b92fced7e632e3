"""A schema's `pattern`, taken apart so that its characters can be spelt in any syntax.

llguidance can enforce a pattern itself, but then bars the escapes that models write, such as
`\\u00e1`, and knows no syntax but JSON's.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from typing import TypeVar

import regex

from app.chat.grammar import characters
from app.chat.grammar.characters import Characters
from app.chat.grammar.errors import TOO_COMPLEX, Deadline, GrammarError
from app.chat.grammar.lark import NO_TEXT, UNLIMITED, either, quote, times_between
from app.chat.grammar.trial import Outcome, try_out

_TOKEN = re.compile(
    r"""
      (?P<start>\^|\\A) | (?P<end>\$|\\[zZ])
    | (?P<unsupported>\(\?<?[=!]|\\[bBGkK1-9])
    | \(\?(?P<flags>[isu]+)\)
    | (?P<open>\((?:\?(?:(?P<group_flags>[isu]*):|P?<\w+>))?) | (?P<close>\)) | (?P<bar>\|)
    | (?P<repeat>[*+?]|\{\d{1,9}(?:,\d{0,9})?\})\??
    | (?P<atom>
          \[\^?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]
        | \\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w
        | \\(?:[pPux]\{[^}]*\}|[pP].|u\w{4}|U\w{8}|x\w\w|.)
        | .
      )
    """,
    re.VERBOSE | re.DOTALL,
)
_CODE_POINT = re.compile(
    r"\\[ux]\{([\da-f]{1,6})\}|\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})|\\.", re.I | re.A
)
_MATCH_SECONDS = 0.1
_MOST_OVERLAPPING = 3

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Repeat:
    part: "_Part"
    # As Lark and regular expressions both write it.
    times: str


@dataclass(frozen=True, slots=True)
class _Group:
    options: tuple[tuple["_Part", ...], ...]


# A string is the anchor "start" or "end".
_Part = Characters | _Repeat | _Group | str
_ANYTHING = _Repeat(characters.ALL, "*")


class Pattern:
    """A parsed regular expression. Raises `GrammarError` if it is malformed or not regular."""

    def __init__(self, source: str, deadline: Deadline) -> None:
        self.source = source
        parsed = _Parser(source, deadline).group("", is_whole=True)
        # A pattern is a search, so any text may stand beside an end that has no anchor.
        self._whole = _padded(parsed, before=(_ANYTHING,), after=(_ANYTHING,))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and other.source == self.source

    def __hash__(self) -> int:
        return hash(self.source)

    def expression(
        self, spell: Callable[[Characters], str], terminal: Callable[[str], str] = "({})".format
    ) -> str:
        """The body of a Lark terminal, given the terminal for each set of characters.

        If `terminal` names each group, one that recurs is written only once.
        """
        return _written(self._whole, lambda each: spell(each) if each else NO_TEXT, group=terminal)

    def matches(self, text: str) -> bool:
        source = _written(self._whole, _python_class, gap="", group="(?:{})".format, empty="")
        try:
            return regex.fullmatch(source, text, timeout=_MATCH_SECONDS) is not None
        except TimeoutError:
            raise GrammarError(TOO_COMPLEX) from None


class _Parser:
    def __init__(self, source: str, deadline: Deadline) -> None:
        self._tokens = _TOKEN.finditer(source)
        self._deadline = deadline

    def group(self, flags: str, *, is_whole: bool = False) -> _Group:
        options: list[list[_Part]] = [[]]
        for token in self._tokens:
            self._deadline.check()
            parts = options[-1]
            if token["unsupported"]:
                raise GrammarError(f"`{token[0]}` is not supported")
            if token["flags"]:
                flags += token["flags"]
            elif token["open"]:
                parts.append(self.group(flags + (token["group_flags"] or "")))
            elif token["close"]:
                if is_whole:
                    raise GrammarError("a `)` closes no group")
                break
            elif token["bar"]:
                options.append([])
            elif token["repeat"]:
                parts.append(_repeated(parts, token["repeat"]))
            elif token["atom"]:
                parts.append(_characters(token["atom"], flags))
            else:
                parts.append("start" if token["start"] else "end")
        else:
            if not is_whole:
                raise GrammarError("a group is not closed")
        return _Group(tuple(map(tuple, options)))


def _repeated(parts: list[_Part], times: str) -> _Part:
    counts = [int(count) for count in re.findall(r"\d+", times)]
    if not parts or isinstance(parts[-1], _Repeat | str) or counts != sorted(counts):
        raise GrammarError(f"`{times}` is out of place")
    repeated = parts.pop()
    # Lark has no way to say "zero times".
    return _Group(((),)) if re.fullmatch(r"\{0+(,0+)?\}", times) else _Repeat(repeated, times)


# What may stand beside a part that is at an end of the pattern. Elsewhere it is None.
_Padding = tuple[_Part, ...] | None


def _padded(part: _Part, before: _Padding, after: _Padding) -> _Part:
    """The part without anchors, and with the padding at each end that had none."""
    match part:
        case str():
            raise GrammarError("an anchor is not at an end")
        case _Group(options):
            return _Group(tuple(_padded_parts(option, before, after) for option in options))
        case _Repeat(repeated, times):
            part = _Repeat(_padded(repeated, None, None), times)
    return _Group(((*(before or ()), part, *(after or ())),)) if before or after else part


def _padded_parts(parts: tuple[_Part, ...], before: _Padding, after: _Padding) -> tuple[_Part, ...]:
    while before is not None and parts[:1] == ("start",):
        parts, before = parts[1:], ()
    while after is not None and parts[-1:] == ("end",):
        parts, after = parts[:-1], ()
    return tuple(
        _padded(part, before if index == 0 else None, after if index == len(parts) - 1 else None)
        for index, part in enumerate(parts)
    ) or (before or ()) + (after or ())


def _written(
    part: _Part,
    spell: Callable[[Characters], str],
    *,
    gap: str = " ",
    group: Callable[[str], str],
    empty: str = '""',
) -> str:
    def write(part: _Part) -> str:
        match part:
            case _Group(options):
                return group("|".join(gap.join(map(write, o)) or empty for o in options))
            case _Repeat(repeated, times):
                return write(repeated) + times
        assert not isinstance(part, str)
        return spell(part)

    return write(part)


def _python_class(members: Characters) -> str:
    ranges = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in members)
    return f"[{ranges}]" if ranges else r"[^\s\S]"


@lru_cache(maxsize=1024)
def _characters(atom: str, flags: str) -> Characters:
    """What a class, an escape or a lone character matches, found by trying every character."""
    if len(atom) == 1 and atom not in ".[\\" and "i" not in flags:
        return characters.single(atom)
    source = _CODE_POINT.sub(_python_escape, {"[^]": r"[\s\S]", "[]": r"[^\s\S]"}.get(atom, atom))
    has_property = bool(re.search(r"\\[pP]", source))
    options = regex.ASCII if re.search(r"\\[dwDW]", source) and not has_property else 0
    options |= (regex.IGNORECASE if "i" in flags else 0) | (regex.DOTALL if "s" in flags else 0)
    # Most atoms treat all characters past U+FFFF alike, so that the first can stand for them.
    is_wide = has_property or "\\U" in source or max(source) > "\uffff"
    tried = _alphabet(characters.LAST if is_wide else 0x10000)
    try:
        runs = regex.finditer(
            f"(?:{regex.escape(atom) if atom in '{}' else source})+", tried, options
        )
    except (regex.error, ValueError, OverflowError):
        raise GrammarError(f"`{atom[:20]}` is not understood") from None
    spans = ((r.start(), characters.LAST if r.end() == len(tried) else r.end() - 1) for r in runs)
    return characters.common(tuple(spans), characters.ALL)


def _python_escape(escape: re.Match[str]) -> str:
    braced, lead, trail = escape.groups()
    if lead:
        return bytes.fromhex(lead + trail).decode("utf-16-be")
    return f"\\U{int(braced, 16):08x}" if braced else escape[0]


@cache
def _alphabet(last: int) -> str:
    return "".join(map(chr, range(last + 1)))


def matchings(patterns: Sequence[T]) -> list[tuple[T, ...]]:
    """The sets of patterns that a property's name may match at once. Each costs a terminal."""
    sizes = range(len(patterns) + 1 if len(patterns) <= _MOST_OVERLAPPING else 2)
    return [each for size in sizes for each in combinations(patterns, size)]


@lru_cache(maxsize=1024)
def try_string(
    patterns: tuple[Pattern, ...], least: int, most: int, key_patterns: tuple[Pattern, ...]
) -> Outcome:
    """Tries the JSON strings that match all of `patterns` and have such a length.

    A property's name must also be told apart by which of `key_patterns` it matches.
    """
    names: dict[str, str] = {}

    def terminal(body: str) -> str:
        return names.setdefault(body, f"PART_{len(names)}")

    def spell(members: Characters) -> str:
        return terminal(f"/{characters.as_json(members)}/")

    conditions = [each.expression(spell, terminal) for each in patterns]
    if (least, most) != (0, UNLIMITED):
        conditions.append(spell(characters.ALL) + times_between(least, most))
    if keys := [terminal(each.expression(spell, terminal)) for each in key_patterns]:
        options = (
            " & ".join(k if k in some else f"~{k}" for k in keys) for some in matchings(keys)
        )
        conditions.append(either(options))
    mark = quote('"')
    start = terminal(f"{mark} ({' & '.join(conditions)}) {mark}")
    return try_out("\n".join([f"start: {start}", *(f"{n}: {body}" for body, n in names.items())]))
