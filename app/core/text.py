"""Small tools for text: decoding it from bytes, and searching it for many words at once."""

import json
import os.path
import re
from collections.abc import Iterable
from itertools import groupby


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    # The detection relies only on the first characters being ASCII or a mark.
    return data.decode(json.detect_encoding(data)).lstrip("\ufeff")


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest word that matches. It is a trie, so thousands cost no more."""
    ordered = sorted(set(words))
    if not ordered:
        return "(?!)"
    shared = os.path.commonprefix(ordered)  # noqa: RUF071
    rests = [word.removeprefix(shared) for word in ordered]
    branches = [any_of(group) for _, group in groupby(filter(None, rests), lambda rest: rest[0])]
    optional = "" if rests[0] else "?"
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")
