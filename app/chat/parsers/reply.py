"""Splits a streaming reply into reasoning, content and tool calls."""

import secrets
from collections.abc import Iterable, Sequence

from app.chat.formats.reasoning import Headers, ReasoningFormat
from app.chat.formats.spec import ReplySpec
from app.chat.formats.syntax import ID, Braced, Elements, Json, Pythonic, Tagged, named
from app.chat.parsers.arguments import JsonParser, TaggedParser
from app.chat.parsers.elements import ElementParser
from app.chat.parsers.expected import ExpectedValue
from app.chat.parsers.pythonic import PythonicParser
from app.chat.parsers.reader import Reader, Reading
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
        elif reasoning and spec.phase == "before" and not reasoning.answer:
            yield from self._optional_reasoning(reasoning)
        while (yield from self._reader.peek()):
            yield from self._message()

    def _message(self) -> Reading[None]:
        reasoning = self._spec.reasoning
        if self._spec.format.alone and (yield from self._tool_calls()):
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
        reader, spec = self._reader, self._spec
        self.in_reasoning = self._has_reasoned = True
        if trim_start:
            yield from reader.take(str.isspace)
        heads = [self._spell(head).partition(ID)[0] for head in spec.heads_in_reasoning]
        stops = self._stops(reasoning.closes, spec.format.openings if heads else ())
        while stop := (yield from reader.until(stops, self._emit_trimmed)):
            if (yield from self._is_at(heads)) and (yield from self._tool_calls()):
                yield from self._closing(reasoning.close)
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
        spec, reader, form = self._spec, self._reader, self._spec.format
        ends, dropped = self._message_ends(), (yield from self._enclosing_markup())
        openings = [*form.openings, *(form.bare or ())[:1]] if spec.calls_follow_text else []
        stops = self._stops([*ends, *dropped], openings)
        emit = self._emit_trimmed if openings or dropped else self._emit
        while stop := (yield from reader.until(stops, emit)):
            if openings and (yield from self._tool_calls()):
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

    def _stops(self, markup: Iterable[str], openings: Iterable[str]) -> tuple[str, ...]:
        """The texts at which to look for markup.

        Each is only the markup's first token, so that markup which is cut short does not leak.
        """
        starts = (self._spell(self._spec.specials.first_token(each)) for each in markup)
        triggers = (self._spec.trigger(opening).partition(ID)[0] for opening in openings)
        return tuple(dict.fromkeys([*starts, *triggers]))

    def _one_of(
        self, literals: Iterable[str], *, or_its_start: bool = False
    ) -> Reading[str | None]:
        for each in literals:
            if (yield from self._reader.accept(self._spell(each), or_its_start=or_its_start)):
                return each
        return None

    def _is_at(self, spelt: Iterable[str]) -> Reading[bool]:
        start = self._reader.position
        for each in spelt:
            if (yield from self._reader.exactly(each)):
                self._reader.position = start
                return True
        return False

    def _tool_calls(self) -> Reading[bool]:
        reader, form = self._reader, self._spec.format
        if not self._spec.tools:
            return False
        bare = [(form.bare[0], form.middle)] if form.bare else []
        tool = yield from self._head([*form.heads, *bare])
        if not tool and not (yield from self._no_call()):
            return False
        self._held, self.in_reasoning = "", False
        later = [*((opening, form.middle) for opening in form.continuations), *bare]
        while tool:
            yield from self._call(tool)
            yield from self._one_of([*form.closes, *(form.bare or ())[1:]], or_its_start=True)
            tool = None if form.single else (yield from self._head(later))
        yield from self._closing(form.after)
        yield from reader.take(str.isspace)
        return True

    def _no_call(self) -> Reading[bool]:
        form = self._spec.format
        if not form.no_call:
            return False
        return (yield from self._reader.accept(self._spell(form.write([(form.no_call, {})]))))

    def _closing(self, markup: str) -> Reading[None]:
        """Reads closing markup, even if the end of the reply cut it short."""
        yield from self._reader.accept(self._spell(markup), or_its_start=True)

    def _head(self, heads: Sequence[tuple[str, str]]) -> Reading[Tool | None]:
        """Reads up to the arguments of a call to a known tool, or reads nothing."""
        reader = self._reader
        start = reader.position
        for opening, middle in heads:
            if (yield from reader.accept(self._spell(opening))):
                yield from reader.take(str.isspace)
                name_start = reader.position
                for tool in sorted(self._spec.tools, key=lambda tool: -len(tool.name)):
                    if (yield from reader.exactly(tool.name)) and (
                        yield from self._middle(named(self._spell(middle), tool.name))
                    ):
                        return tool
                    reader.position = name_start
            reader.position = start
        return None

    def _middle(self, spelt: str) -> Reading[bool]:
        reader, form = self._reader, self._spec.format
        if not (yield from reader.accept(spelt)):
            return False
        yield from reader.take(str.isspace)
        following = yield from reader.peek()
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

        reader, specials = self._reader, self._spec.specials
        match self._spec.format.arguments:
            case Json():
                yield from JsonParser(reader, specials, emit).read(None)
            case Braced(quote):
                yield from JsonParser(reader, specials, emit).read(self._spell(quote))
            case Tagged() as tags:
                yield from TaggedParser(reader, specials, emit).read(tags, ExpectedValue.of(tool))
            case Pythonic():
                yield from PythonicParser(reader, specials, emit).read()
            case Elements(tag):
                yield from ElementParser(reader, specials, emit, tag).read(ExpectedValue.of(tool))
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
