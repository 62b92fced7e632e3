"""Small tools for text: decoding it from bytes, and searching it for many words at once."""

import os.path
import re
from collections.abc import Iterable
from itertools import groupby

import webencodings

# Not ASCII, which senders declare by default whatever they send, and which UTF-8 covers.
_CHARSET = re.compile(r'charset="?(?!(?:us-)?ascii)([\w-]+)', re.IGNORECASE)


def decode_text(data: bytes, content_type: str = "", errors: str = "strict") -> str:
    """Reads UTF-8, unless a byte-order mark or the type's charset says otherwise."""
    text: str = webencodings.decode(data, declared_encoding(content_type), errors)[0]
    return text


def declared_encoding(content_type: str) -> webencodings.Encoding:
    declared = _CHARSET.search(content_type)
    return (declared and webencodings.lookup(declared[1])) or webencodings.UTF8


def any_of(words: Iterable[str], between: str = "") -> str:
    """A pattern for the longest word that matches. It is a trie, so thousands cost no more.

    The pattern `between` follows each of a word's characters.
    """
    ordered = sorted(set(words))
    if not ordered:
        return "(?!)"
    shared = os.path.commonprefix(ordered)  # noqa: RUF071
    rests = [word.removeprefix(shared) for word in ordered]
    groups = groupby(filter(None, rests), lambda rest: rest[0])
    branches = [any_of(group, between) for _, group in groups]
    start = "".join(re.escape(character) + between for character in shared)
    optional = "" if rests[0] else "?"
    return start + (f"(?:{'|'.join(branches)}){optional}" if branches else "")
