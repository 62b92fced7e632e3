"""Regular expressions for a set of characters, as plain text or as JSON spells them."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from app.core.call_syntax import ENTITIES

# Sorted, inclusive ranges of code points. None is a surrogate.
Characters = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
ALL: Characters = ((0, 0xD7FF), (0xE000, LAST))

_UNESCAPED: Characters = ((0x20, 0x21), (0x23, 0x5B), (0x5D, LAST))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
# No encoder escapes these. With one way to write a name, its tokens are forced and not sampled.
_NEVER_ESCAPED = re.compile(r"[\w .,:()-]", re.ASCII)


def single(character: str) -> Characters:
    return ((ord(character), ord(character)),)


def as_text(characters: Characters) -> str:
    """A character class."""
    parts = (_code(low) + ("" if low == high else "-" + _code(high)) for low, high in characters)
    return f"[{''.join(parts)}]"


@lru_cache(maxsize=4096)
def as_json(characters: Characters, *, every_escape: bool = False) -> str:
    """Any of the ways to write one of the characters in a JSON string."""
    first, last = characters[0][0], characters[-1][1]
    if first == last and not every_escape and _NEVER_ESCAPED.match(chr(first)):
        return _code(first)
    return _spellings(characters, _UNESCAPED, _SHORT_ESCAPES)


def as_python(characters: Characters, quote: str) -> str:
    """The same between Python's quotes. Templates write line breaks there as they are."""
    mark = ord(quote)
    unescaped = ((0, mark - 1), (mark + 1, 0x5B), (0x5D, LAST))
    return _spellings(characters, unescaped, {**_SHORT_ESCAPES, "'": "'"})


def as_attribute(characters: Characters) -> str:
    """The same in an XML attribute, where a model may also leave a character unescaped."""
    entities = (text for each, text in ENTITIES.items() if common(characters, single(each)))
    return "(" + "|".join([as_text(characters), *entities]) + ")"


def _spellings(characters: Characters, unescaped: Characters, escapes: Mapping[str, str]) -> str:
    options = []
    if plain := common(characters, unescaped):
        options.append(as_text(plain))
    for character, letter in escapes.items():
        if common(characters, single(character)):
            options.append(r"\\" + _code(ord(letter)))
    units = [_hexadecimal(*each) for each in common(characters, ((0, 0xFFFF),))]
    for low, high in common(characters, ((0x10000, LAST),)):
        units += _surrogate_pairs(low - 0x10000, high - 0x10000)
    return "(" + "|".join([*options, r"\\u(" + "|".join(units) + ")"]) + ")"


def _code(point: int) -> str:
    """Nothing in this has a meaning of its own, to Lark or in a regular expression."""
    return chr(point) if point < 0x80 and chr(point).isalnum() else f"\\x{{{point:x}}}"


def common(characters: Characters, others: Characters) -> Characters:
    overlaps = ((max(a, c), min(b, d)) for a, b in characters for c, d in others)
    return tuple((low, high) for low, high in overlaps if low <= high)


def _surrogate_pairs(low: int, high: int) -> Iterator[str]:
    for leads, trails in _blocks(low, high, 0x400):
        lead = _hexadecimal(0xD800 + leads[0], 0xD800 + leads[1])
        trail = _hexadecimal(0xDC00 + trails[0], 0xDC00 + trails[1])
        yield rf"({lead})\\u({trail})"


def _hexadecimal(low: int, high: int, width: int = 4) -> str:
    """The numbers of a range, in `width` digits of either case."""
    if width == 0:
        return ""
    if (low, high) == (0, 16**width - 1):
        return f"[0-9a-fA-F]{{{width}}}"
    options = []
    for (first, last), rest in _blocks(low, high, 16 ** (width - 1)):
        digits = "0123456789abcdef"[first : last + 1]
        tail = _hexadecimal(*rest, width - 1)
        head = "[" + "".join(sorted({*digits, *digits.upper()})) + "]"
        options.append(head + (f"({tail})" if "|" in tail else tail))
    return "|".join(options)


def _blocks(low: int, high: int, size: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Splits a range so that each part is a range of quotients by a range of remainders."""
    (first, start), (last, end) = divmod(low, size), divmod(high, size)
    if first == last:
        yield (first, first), (start, end)
        return
    if start > 0:
        yield (first, first), (start, size - 1)
        first += 1
    if end < size - 1:
        yield (last, last), (0, end)
        last -= 1
    if first <= last:
        yield (first, last), (0, size - 1)
