"""Keeps a caller's text from becoming control tokens on its way through a template.

A mark goes after every character of the caller's that could begin a control token. Whatever the
template then joins, trims or removes, a token that begins at a mark is known to be the caller's.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from app.core.prompt import Image, Segment, Text
from app.core.text import any_of

# Printable, so that JSON and repr() leave it alone. A digit after it gives its meaning.
MARK = "\u2bd1"
_ITSELF = MARK + "0"
_CALLERS = MARK + "1"
IMAGE = MARK + "2"
CUT = MARK + "3"
# The text of an assistant's turn that is there only to satisfy the template.
BRIDGE = MARK + "4"
SPLICE = MARK + "5"
# Says which of the client's messages the text round it came from.
LABEL = MARK + "6"

_BRACKETS = "<["
_TAG = re.compile(r"</?[\w:|]+>|\[/?[A-Z_]+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Escaper:
    """Marks a caller's text before rendering, and splits the result into trusted and untrusted."""

    def __init__(self, protected: Iterable[str], template_source: str) -> None:
        tokens = sorted(set(filter(None, protected)))
        # Templates search messages for their own tags, such as </think>, so those stay whole.
        tags = set(_TAG.findall(template_source))
        kept = {tag for tag in tags if not any(token.startswith(tag) for token in tokens)}
        brackets = {token[0] for token in tokens}.intersection(_BRACKETS)
        others = [token for token in tokens if token[0] not in _BRACKETS]
        self._opener = re.compile(
            f"(?={any_of([*brackets, *others])})(?!{any_of(kept)})(.)", re.DOTALL
        )
        marked = any_of(tokens, between=f"(?:{_CALLERS})?")
        self._special = re.compile(f"({IMAGE}|(?=.{_CALLERS}){marked})", re.DOTALL)

    def escape_text(self, text: str) -> str:
        # JSON can spell half of a surrogate pair, which is not text and cannot be encoded.
        text = _SURROGATE.sub("\ufffd", text).replace(MARK, _ITSELF)
        return self._opener.sub(rf"\1{_CALLERS}", text)

    def escape(self, value: Any) -> Any:
        """A copy of any JSON value with its strings and keys escaped."""
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def segments(self, rendered: str, images: Iterator[Image]) -> list[Segment]:
        """Splits a rendered prompt, taking one of `images` for each `IMAGE` in it."""
        return [
            next(images) if part == IMAGE else Text(unescape(part), trusted=index % 2 == 0)
            for index, part in enumerate(self._special.split(rendered))
            if part
        ]


def unescape(text: str) -> str:
    return text.replace(_CALLERS, "").replace(_ITSELF, MARK)
