"""Finds where a text can be cut without changing its tokens.

llama.cpp takes time quadratic in the number of added tokens, such as <|im_start|>, in one call. It
tokenises the text between two of them by itself, so cutting just before one changes nothing.
"""

import re
from collections.abc import Iterator, Mapping

from app.core.text import any_of

_TOKENS_PER_CALL = 256
_ASCII_SPACE = " \t\n\v\f\r"


class AddedTokens:
    """A vocabulary's added tokens: for each spelling, whether it swallows the space before it."""

    def __init__(self, strips_space: Mapping[str, bool]) -> None:
        self._strips_space = strips_space
        self._pattern = re.compile(any_of(strips_space))
        self._longest = max(map(len, strips_space), default=0)

    def cuts(self, text: str) -> Iterator[int]:
        count = previous_end = 0
        for match in self._pattern.finditer(text):
            count += 1
            # Where spellings overlap, llama.cpp may read another one, so the cut is put off. It
            # cannot be put off for ever, as in an endless run of a token made of spaces.
            is_due = count > _TOKENS_PER_CALL
            if is_due and (count > 2 * _TOKENS_PER_CALL or not self._is_overlapped(match)):
                before = text[previous_end : match.start()]
                if self._strips_space[match.group()]:
                    before = before.rstrip(_ASCII_SPACE)
                yield previous_end + len(before)
                count = 1
            previous_end = match.end()

    def _is_overlapped(self, match: re.Match[str]) -> bool:
        return any(
            (other := self._pattern.match(match.string, start)) and other.end() > edge
            for edge in match.span()
            for start in range(max(0, edge - self._longest), edge)
        )
