"""Splits a streaming reply into reasoning, content and tool calls."""

import secrets
from collections.abc import Iterable, Sequence

from app.chat.formats.reasoning import Headers, ReasoningFormat
from app.chat.formats.spec import ReplySpec
from app.chat.parsers.arguments import JsonParser
from app.chat.parsers.elements import ElementParser
from app.chat.parsers.expected import ExpectedValue
from app.chat.parsers.pythonic import PythonicParser
from app.chat.parsers.reader import Reader, Reading
from app.chat.parsers.tagged import TaggedParser
from app.chat.parsers.unset import UnsetFilter
from app.core.call_syntax import Braced, Elements, Head, Json, Pythonic, Tagged, is_untagged, named
from app.core.events import Piece
from app.core.replies import ReasoningDelta, ReplyEvent, TextDelta, ToolCallArguments, ToolCallStart
from app.core.requests import Tool


class ReplyParser:
    """Parses one choice as its pieces arrive. Call `feed` for each delta, and `flush` at the end.

    Whatever does not parse is content. Where the input is split never changes the result.
    """

    def __init__(self, spec: ReplySpec, choice: int) -> None:
        self._spec = spec
        self._choice = choice
        self._spell = spec.specials.spell
        self._reader = Reader()
        self._events: list[ReplyEvent] = []
        self._calls = 0
        # Whitespace that is dropped if a tag follows it, and passed on if text does.
        self._held = ""
        self._has_reasoned = False
        self.was_cut_in_call = False
        self.in_reasoning = spec.phase == "inside"
        self._reading = self._reply()

    @property
    def called_tools(self) -> bool:
        return self._calls > 0

    @property
    def _has_headers(self) -> bool:
        return bool(self._spec.reasoning and self._spec.reasoning.answer)

    def feed(self, pieces: list[Piece]) -> list[ReplyEvent]:
        self._reader.append("".join(map(self._spec.specials.read, pieces)))
        return self._advance()

    def flush(self) -> list[ReplyEvent]:
        self._reader.ended = True
        return self._advance()

    def _advance(self) -> list[ReplyEvent]:
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Reading[None]:
        spec, reasoning = self._spec, self._spec.reasoning
        if reasoning and spec.phase == "inside":
            yield from self._reasoning(reasoning, trim_start=not spec.continues)
        elif spec.continues:
            yield from self._content()
        else:
            # Only a pattern or a grammar can make a line break the start of an answer.
            if spec.answers_in_json or ((reasoning or spec.is_padded) and not spec.output_format):
                yield from self._reader.exactly(" " * spec.is_padded)
                yield from self._reader.take("\n".__eq__)
            if reasoning and spec.phase == "before" and not reasoning.answer:
                yield from self._optional_reasoning(reasoning)
        while (yield from self._reader.peek()):
            yield from self._message()

    def _message(self) -> Reading[None]:
        reasoning = self._spec.reasoning
        if (yield from self._tool_calls(self._spec.heads_at_start)):
            return
        if reasoning and reasoning.answer:
            if (yield from self._optional_reasoning(reasoning)):
                return
            if header := (yield from self._one_of([*reasoning.answers, reasoning.remark])):
                yield from self._reader.exactly(header[len(header.rstrip()) :])
            elif reasoning.headers and (yield from self._is_other_thought(reasoning.headers)):
                yield from self._reasoning(reasoning, trim_start=True)
                return
        yield from self._content()

    def _is_other_thought(self, headers: Headers) -> Reading[bool]:
        """Reads a header that the format does not list, if there is one."""
        if not (start := (yield from self._one_of(headers.starts))):
            return False
        rest, end = yield from self._reader.before(self._spell(headers.end))
        self._reader.position += len(end or "")
        return self._spell(headers.thought) in self._spell(start) + rest

    def _optional_reasoning(self, reasoning: ReasoningFormat) -> Reading[bool]:
        if (yield from self._one_of(reasoning.opens)):
            yield from self._reasoning(reasoning, trim_start=True)
            return True
        # With nothing to think about, some models write only the closing tag.
        if not reasoning.answer and (yield from self._one_of([reasoning.close])):
            yield from self._reader.take("\n".__eq__)
        return False

    def _reasoning(self, reasoning: ReasoningFormat, *, trim_start: bool) -> Reading[None]:
        reader, heads = self._reader, self._spec.tagged_heads
        self.in_reasoning = self._has_reasoned = True
        if trim_start:
            yield from reader.take(str.isspace)
        stops = self._stops(reasoning.closes, heads)
        while stop := (yield from reader.until(stops, self._emit_trimmed)):
            if (yield from self._tool_calls(heads)):
                yield from self._one_of([reasoning.close], or_its_start=True)
            elif not (yield from self._one_of(reasoning.closes, or_its_start=True)):
                reader.position += len(stop)
                self._emit_trimmed(stop)
                continue
            self.in_reasoning = False
            break
        self._held = ""
        yield from reader.take("\n".__eq__)

    def _content(self) -> Reading[None]:
        """Reads to the end of the message, with the calls in it."""
        spec, reader = self._spec, self._reader
        ends, dropped = self._message_ends(), (yield from self._enclosing_markup())
        heads = spec.heads_in_text
        stops = self._stops([*ends, *dropped], heads)
        emit = self._emit_trimmed if heads or dropped else self._emit
        while stop := (yield from reader.until(stops, emit)):
            if (yield from self._tool_calls(heads)):
                continue
            markup = yield from self._one_of([*ends, *dropped], or_its_start=True)
            if markup in ends:
                break
            if markup:
                self._held = ""
                yield from reader.take(str.isspace)
            else:
                reader.position += len(stop)
                emit(stop)
        held, self._held = self._held, ""
        self._emit(held)

    def _message_ends(self) -> list[str]:
        reasoning = self._spec.reasoning
        # Without reasoning or tools, a reply is one message.
        has_several = reasoning and reasoning.answer and (reasoning.open or self._spec.tools)
        return [reasoning.close] if reasoning and has_several else []

    def _enclosing_markup(self) -> Reading[list[str]]:
        """Reads the tag that opens an answer, and returns the markup that may follow the answer."""
        reasoning = self._spec.reasoning
        if reasoning is None:
            return []
        markup = [reasoning.end] if reasoning.end else []
        for opening, closing in reasoning.wrappers:
            if not opening:
                markup.append(closing)
            elif self._spec.specials.is_token_first(opening):
                markup += [opening, closing]
            # A tag of plain text could be part of an answer, unless reasoning calls for it.
            elif self._has_reasoned and (yield from self._one_of([opening])):
                markup.append(closing)
        return markup

    def _stops(self, markup: Iterable[str], heads: Iterable[Head]) -> tuple[str, ...]:
        """The texts at which to look for markup.

        Each is only the markup's first token, so that markup which is cut short does not leak.
        """
        starts = (self._spell(self._spec.specials.first_token(each)) for each in markup)
        triggers = (self._spec.trigger(opening) for opening, _ in heads)
        return tuple(dict.fromkeys([*starts, *triggers]))

    def _one_of(
        self, literals: Iterable[str], *, or_its_start: bool = False
    ) -> Reading[str | None]:
        """With `or_its_start`, it also reads markup that the end of the reply cut short."""
        for each in literals:
            if (yield from self._reader.accept(self._spell(each), or_its_start=or_its_start)):
                return each
        return None

    def _tool_calls(self, heads: Sequence[Head]) -> Reading[bool]:
        """Reads calls if one of `heads` comes next."""
        reader, form = self._reader, self._spec.format
        if not heads:
            return False
        start = reader.position
        tool = yield from self._head(heads)
        if reader.position == start and not (yield from self._no_call()):
            return False
        self._held, self.in_reasoning = "", False
        later = [(form.between + o, middle) for o, middle in (*form.later_heads, *form.bare_heads)]
        while tool:
            yield from self._call(tool)
            yield from self._one_of([*form.closes, *(form.bare or ())[1:]], or_its_start=True)
            tool = None if form.single else (yield from self._head(later))
        yield from self._one_of(sorted(form.afters, key=len, reverse=True), or_its_start=True)
        yield from reader.take(str.isspace)
        return True

    def _no_call(self) -> Reading[bool]:
        form = self._spec.format
        if not form.no_call:
            return False
        return (yield from self._reader.accept(self._spell(form.write([(form.no_call, {})]))))

    def _head(self, heads: Sequence[Head]) -> Reading[Tool | None]:
        """Reads up to the arguments of a call to a known tool, or reads nothing.

        If the reply ends in what can only be a head, that is dropped.
        """
        reader, is_cut = self._reader, False
        start = reader.position
        for opening, middle in heads:
            # Without a tag or an earlier call, the text could be an answer until it names a tool.
            is_certain = self._calls > 0 and bool((yield from self._next_character()))
            if not is_untagged(opening) and not self._spec.format.alone:
                is_certain |= yield from reader.accept(self._spec.trigger(opening))
            reader.position, reader.ran_out = start, False
            if (yield from reader.accept(self._spell(opening))):
                yield from reader.take(str.isspace)
                name_start = reader.position
                for tool in sorted(self._spec.tools, key=lambda tool: -len(tool.name)):
                    if (yield from reader.exactly(tool.name)):
                        if (yield from self._middle(named(self._spell(middle), tool.name))):
                            return tool
                        is_cut |= reader.ran_out and (bool(opening) or self._has_headers)
                    reader.position = name_start
            is_cut |= reader.ran_out and is_certain
            reader.position = start
        if is_cut:
            yield from reader.take(bool)
        return None

    def _next_character(self) -> Reading[str]:
        yield from self._reader.take(str.isspace)
        return (yield from self._reader.peek())

    def _middle(self, spelt: str) -> Reading[bool]:
        reader, form = self._reader, self._spec.format
        if not (yield from reader.accept(spelt)):
            return False
        following = yield from self._next_character()
        match form.arguments:
            case Json() | Braced():
                return following == "{"
            case Tagged(opening):
                return following in (self._spell(opening)[0], self._spell(form.close).lstrip()[0])
        return bool(following)

    def _call(self, tool: Tool) -> Reading[None]:
        index = self._calls
        self._calls += 1
        call_id = f"call_{secrets.token_hex(12)}"
        self._events.append(ToolCallStart(self._choice, index, call_id, tool.name))

        def emit(text: str) -> None:
            if self._events and isinstance(last := self._events[-1], ToolCallArguments):
                last.text += text
            elif text:
                self._events.append(ToolCallArguments(self._choice, index, text))

        reader, specials, form = self._reader, self._spec.specials, self._spec.format
        unset = UnsetFilter(tool, emit)
        sink = unset.feed
        match form.arguments:
            case Json():
                yield from JsonParser(reader, specials, sink).read(None)
            case Braced(quote):
                yield from JsonParser(reader, specials, sink).read(self._spell(quote))
            case Tagged() as tags:
                expected = ExpectedValue.of(tool)
                yield from TaggedParser(reader, specials, sink).read(tags, form.close, expected)
            case Pythonic():
                yield from PythonicParser(reader, specials, sink).read()
            case Elements(tag):
                yield from ElementParser(reader, specials, sink, tag).read(ExpectedValue.of(tool))
        unset.close()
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
        if text := self._spec.specials.plain(text):
            kind = ReasoningDelta if self.in_reasoning else TextDelta
            self._events.append(kind(self._choice, text))
