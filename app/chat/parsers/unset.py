"""Leaves out the optional arguments that a model wrote as `null`, while their JSON streams."""

import json
from contextlib import suppress
from functools import cached_property

from app.chat.parsers.expected import ExpectedValue
from app.chat.parsers.reader import Reader, Reading, Sink
from app.core.requests import Tool

_MARKS = ('"', "{", "}", "[", "]", ",")


class UnsetFilter:
    """Passes one call's JSON on to `sink`. It holds a name back only until its value begins."""

    def __init__(self, tool: Tool, sink: Sink) -> None:
        self._tool = tool
        self._sink = sink
        self._reader = Reader()
        # The name or the index that is being read, in each open object and array.
        self._path: list[str | int] = []
        self._reading = self._read()

    def feed(self, text: str) -> None:
        self._reader.append(text)
        next(self._reading, None)

    def close(self) -> None:
        self._reader.ended = True
        self.feed("")

    def _read(self) -> Reading[None]:
        reader, path = self._reader, self._path
        while mark := (yield from reader.until(_MARKS, self._sink)):
            reader.position += 1
            if mark == "," and path and isinstance(path[-1], str):
                yield from self._next_name(mark)
                continue
            self._sink(mark)
            if mark == '"':
                yield from reader.rest_of_json_string(self._sink)
            elif mark == "{":
                path.append("")
                yield from self._next_name("")
            elif mark == "[":
                path.append(0)
            elif mark in "}]":
                del path[-1:]
            elif path and isinstance(index := path[-1], int):
                path[-1] = index + 1

    def _next_name(self, comma: str) -> Reading[None]:
        """Reads through the name of the next member that is kept, or to the end of the object."""
        reader = self._reader
        lead = comma + (yield from reader.take(str.isspace))
        while (yield from reader.exactly('"')):
            parts = ['"']
            yield from reader.rest_of_json_string(parts.append)
            name = "".join(parts)
            with suppress(ValueError):
                self._path[-1] = json.loads(name, strict=False)
            head = name + (yield from reader.take(lambda each: each == ":" or each.isspace()))
            is_null = yield from reader.exactly("null")
            if not (is_null and self._may_be_unset()):
                return self._sink(lead + head + "null" * is_null)
            if not (yield from reader.accept(",")):
                return None
            yield from reader.take(str.isspace)
        return self._sink(lead)

    def _may_be_unset(self) -> bool:
        expected = self._arguments
        for step in self._path:
            expected = expected.item(step) if isinstance(step, int) else expected.member(step)
        return expected.may_be_unset

    @cached_property
    def _arguments(self) -> ExpectedValue:
        """Most calls have no null, and never pay for reading the schema."""
        return ExpectedValue.of(self._tool)
