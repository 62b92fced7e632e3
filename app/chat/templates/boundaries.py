"""Finds where each of the client's messages begins in a rendered prompt.

The conversation is rendered a second time, with a label in each message. The labels show where
the template put things, but the prompt itself always comes from the render without them.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from app.chat.templates.escaping import IMAGE, LABEL, unescape
from app.core.loading import VocabularyInfo
from app.core.prompt import Boundary
from app.core.requests import Message, count_instructions, newest_user_index
from app.core.text import any_of

_LABEL = re.compile(rf"{LABEL}(\d*);")
# Templates trim a text, and test whether it starts or ends with a tag, so labels stay inside these.
_LONGEST_TAG = 40
_TAG = rf"<[^<>]{{1,{_LONGEST_TAG}}}>"
_OPENING, _CLOSING = re.compile(rf"\s*(?:{_TAG}\s*)?"), re.compile(rf"{_TAG}\Z")


class Label(NamedTuple):
    """A place in the escaped prompt that belongs to this one of the client's messages, if any."""

    offset: int
    message: int | None


def label(source: int | None) -> str:
    return f"{LABEL};" if _reported(source) is None else f"{LABEL}{source};"


def labelled(text: str, source: int | None) -> str:
    """Escaped text with a label near each end, since a template may keep only one of them."""
    end = len(text.rstrip())
    if not end:
        return text
    opening = _OPENING.match(text)
    assert opening
    start, mark = min(opening.end(), end), label(source)
    if closing := _CLOSING.search(text, max(start, end - _LONGEST_TAG - 2), end):
        end = closing.start()
    return text[:start] + mark + text[start:end] + mark + text[end:]


def find_labels(prompt: str, with_labels: str) -> list[Label]:
    """The labels' places in `prompt`. Where they changed what the template wrote, they are lost."""
    parts = _LABEL.split(with_labels)
    chunks, messages = parts[::2], [int(each) if each else None for each in parts[1::2]]
    leading, start = [], 0
    for chunk, message in zip(chunks, messages, strict=False):
        if not prompt.startswith(chunk, start):
            break
        start += len(chunk)
        leading.append(Label(start, message))
    trailing, end = [], len(prompt)
    for chunk, message in zip(reversed(chunks), reversed(messages[len(leading) :]), strict=False):
        if not prompt.endswith(chunk, start, end):
            break
        end -= len(chunk)
        trailing.append(Label(end, message))
    return leading + trailing[::-1]


class BoundaryFinder:
    """Turns labels into boundaries, by giving each message the markup that opens it."""

    def __init__(self, vocabulary: VocabularyInfo) -> None:
        self._closers = [
            re.compile(any_of(tokens))
            for tokens in (list(filter(None, vocabulary.end_tokens)), vocabulary.control_tokens)
            if tokens
        ]

    def find(
        self, prompt: str, labels: Sequence[Label], messages: Sequence[Message]
    ) -> list[Boundary]:
        """The boundaries of an escaped prompt, with offsets into its unescaped text."""
        starts = list(self._starts(prompt, [each for each in labels if each.offset <= len(prompt)]))
        # Other conversations share the instructions. Templates rewrite what follows the newest user
        # message, without its reasoning, when the next one comes.
        opening = count_instructions(messages)
        indexes = (opening, newest_user_index(messages) + 1)
        anchors = {_reported(messages[at].source) for at in indexes if 0 < at < len(messages)}
        instructions = {None, *(_reported(message.source) for message in messages[:opening])}
        has_reply = any(message.role == "assistant" for message in messages)
        boundaries: list[Boundary] = []
        done = offset = 0
        for start, message in starts:
            offset += len(unescape(prompt[done:start].replace(IMAGE, "")))
            done = start
            follows_tools = bool(boundaries) and boundaries[-1].message is None
            is_anchor = message is not None and (message in anchors or follows_tools)
            is_first_turn = not has_reply and message not in instructions
            boundaries.append(Boundary(offset, message, is_anchor, is_first_turn))
        return boundaries

    def _starts(self, prompt: str, labels: Sequence[Label]) -> Iterator[Label]:
        if not labels:
            return
        yield labels[0]
        for previous, current in pairwise(labels):
            if current.message != previous.message:
                # With no markup between them, the text before the tools is their heading.
                default = previous if current.message is None else current
                closed = self._closed_at(prompt, previous.offset, current.offset)
                yield Label(closed or default.offset, current.message)
        yield Label(self._closed_at(prompt, labels[-1].offset, len(prompt)) or len(prompt), None)

    def _closed_at(self, prompt: str, start: int, end: int) -> int | None:
        """The end of the first end-of-turn token in the range, or else of any control token."""
        matches = (pattern.search(prompt, start, end) for pattern in self._closers)
        return next((match.end() for match in matches if match), None)


def _reported(source: int | None) -> int | None:
    return source if source is not None and source >= 0 else None
