"""Splits a streaming reply into reasoning, content and tool calls."""

import secrets

from app.chat.arguments import ArgumentReader
from app.chat.formats import Tagged
from app.chat.reader import Reader, Reading
from app.chat.reasoning import ReasoningFormat
from app.chat.reply import ReplyShape
from app.core.events import Piece
from app.core.replies import (
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from app.core.requests import Tool


class ReplyParser:
    """Whatever does not parse is content. Where the input is split never changes the result."""

    def __init__(self, shape: ReplyShape, choice: int) -> None:
        self._shape = shape
        self._choice = choice
        self._spell = shape.specials.spell
        self._reader = Reader()
        self._events: list[ReplyEvent] = []
        self._calls = 0
        # Whitespace that is dropped if a tag follows it, and passed on if text does.
        self._held = ""
        self.was_cut_in_call = False
        self.in_reasoning = shape.phase == "inside"
        self._reading = self._reply()

    @property
    def called_tools(self) -> bool:
        return self._calls > 0

    def feed(self, pieces: list[Piece]) -> list[ReplyEvent]:
        self._reader.append("".join(map(self._shape.specials.read, pieces)))
        return self._advance()

    def flush(self) -> list[ReplyEvent]:
        self._reader.ended = True
        return self._advance()

    def _advance(self) -> list[ReplyEvent]:
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Reading[None]:
        shape, reasoning = self._shape, self._shape.reasoning
        if reasoning and shape.phase == "inside":
            yield from self._reasoning(reasoning, trim_start=not shape.continues)
        elif shape.continues:
            yield from self._content()
        elif reasoning and shape.phase == "before":
            yield from self._optional_reasoning(reasoning)
        while (yield from self._reader.peek()):
            yield from self._message()

    def _message(self) -> Reading[None]:
        reasoning = self._shape.reasoning
        if self._shape.format.alone and (yield from self._tool_calls()):
            return
        if reasoning and reasoning.answer:
            if (yield from self._optional_reasoning(reasoning)):
                return
            if not (yield from self._reader.accept(self._spell(reasoning.answer))):
                yield from self._reader.accept(self._spell(reasoning.remark))
        yield from self._content()

    def _optional_reasoning(self, reasoning: ReasoningFormat) -> Reading[bool]:
        opened = yield from self._reader.accept(self._spell(reasoning.open))
        if opened:
            yield from self._reasoning(reasoning, trim_start=True)
        return opened

    def _reasoning(self, reasoning: ReasoningFormat, *, trim_start: bool) -> Reading[None]:
        reader, close = self._reader, self._spell(reasoning.close)
        self.in_reasoning = True
        if trim_start:
            yield from reader.take(str.isspace)
        closed = yield from reader.until((close,), self._emit_trimmed)
        self._held = ""
        if closed:
            self.in_reasoning = False
            reader.position += len(close)
            yield from reader.take("\n".__eq__)

    def _content(self) -> Reading[None]:
        """Reads to the end of the message, with the calls in it."""
        shape, reader = self._shape, self._reader
        end = self._spell(shape.reasoning.close) if shape.reasoning else None
        stops: tuple[str, ...] = (
            (end,) if end and shape.reasoning and shape.reasoning.answer else ()
        )
        emit = self._emit
        if shape.tools and not shape.format.alone:
            stops, emit = (*stops, shape.trigger), self._emit_trimmed
        while stop := (yield from reader.until(stops, emit)):
            if stop != end and (yield from self._tool_calls()):
                continue
            reader.position += len(stop)
            if stop == end:
                break
            emit(stop)
        held, self._held = self._held, ""
        self._emit(held)

    def _tool_calls(self) -> Reading[bool]:
        reader, form = self._reader, self._shape.format
        for opening, middle in form.heads if self._shape.tools else ():
            if tool := (yield from self._head(opening, middle)):
                break
        else:
            return False
        self._held = ""
        while tool:
            yield from self._call(tool)
            yield from self._closing(form.close)
            tool = yield from self._head(form.between + form.open, form.middle)
        yield from self._closing(form.after)
        yield from reader.take(str.isspace)
        return True

    def _closing(self, markup: str) -> Reading[None]:
        """Markup that the reply's end cut short is no content either."""
        yield from self._reader.accept(self._spell(markup), or_its_start=True)

    def _head(self, opening: str, middle: str) -> Reading[Tool | None]:
        """Reads up to the arguments of a call to a known tool, or reads nothing."""
        reader = self._reader
        start = reader.position
        if (yield from reader.accept(self._spell(opening))):
            yield from reader.take(str.isspace)
            name_start = reader.position
            for tool in sorted(self._shape.tools, key=lambda tool: -len(tool.name)):
                if (yield from reader.exactly(tool.name)) and (yield from self._middle(middle)):
                    return tool
                reader.position = name_start
        reader.position = start
        return None

    def _middle(self, middle: str) -> Reading[bool]:
        reader, form = self._reader, self._shape.format
        if not (yield from reader.accept(self._spell(middle))):
            return False
        yield from reader.take(str.isspace)
        following = yield from reader.peek()
        if isinstance(form.arguments, Tagged):
            return following in (self._spell(form.arguments.open)[0], self._spell(form.close)[0])
        return following == "{"

    def _call(self, tool: Tool) -> Reading[None]:
        index = self._calls
        self._calls += 1
        call_id = f"call_{secrets.token_hex(12)}"
        self._events.append(ToolCallStart(self._choice, index, call_id, tool.name))

        def emit(text: str) -> None:
            if self._events and isinstance(last := self._events[-1], ToolCallArguments):
                self._events[-1] = ToolCallArguments(self._choice, index, last.text + text)
            elif text:
                self._events.append(ToolCallArguments(self._choice, index, text))

        arguments = ArgumentReader(self._reader, self._shape.specials, emit)
        yield from arguments.read(self._shape.format.arguments, tool)
        self.was_cut_in_call = self._reader.ended
        if self.was_cut_in_call:
            # What is left unread is the start of a tag.
            yield from self._reader.take(bool)

    def _emit_trimmed(self, text: str) -> None:
        if body := text.rstrip():
            self._emit(self._held + body)
            self._held = ""
        self._held += text[len(body) :]

    def _emit(self, text: str) -> None:
        if text := self._shape.specials.plain(text):
            kind = ReasoningDelta if self.in_reasoning else TextDelta
            self._events.append(kind(self._choice, text))
