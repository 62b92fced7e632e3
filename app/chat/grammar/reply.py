"""One grammar for a whole reply: reasoning, then content or tool calls."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

import msgspec

from app.chat.formats.reasoning import ReasoningFormat
from app.chat.formats.spec import ReplySpec
from app.chat.formats.specials import STAND_IN
from app.chat.formats.syntax import ID, named
from app.chat.grammar.arguments import argument_grammar
from app.chat.grammar.constraints import output_expression
from app.chat.grammar.errors import CPU_SECONDS, GrammarError, bounded_nesting, cannot_enforce
from app.chat.grammar.input_grammar import input_grammar
from app.chat.grammar.lark import ANY_TEXT, Lark, TextGrammar, either, literal, quote, tokens
from app.chat.grammar.schema import parameters_of
from app.chat.grammar.shapes import Shapes
from app.core.requests import NamedTool, Tool
from app.core.sampling import Grammar

# Models put a line break or two round their reasoning and their calls.
_GAP = r"/\n{1,2}/?"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.')
_TOO_COMPLEX_TOGETHER = "the request's tools are too complex together"


@dataclass(frozen=True, slots=True)
class _CacheKey:
    """A spec is compared by its text, because a schema cannot be hashed and its order matters."""

    text: str
    spec: ReplySpec = field(compare=False)


def reply_grammar(spec: ReplySpec) -> Grammar:
    """Builds the grammar. The spec's `output_format` must already be known to compile."""
    return _build(_CacheKey(repr(spec), spec))


# An agent sends the same tools with every turn.
@lru_cache(maxsize=16)
def _build(key: _CacheKey) -> Grammar:
    spec, output = key.spec, key.spec.output_format
    param = output.param if output and not spec.tools else "tools"

    with suppress(GrammarError):
        return _ReplyGrammar(spec).grammar(param)
    faults = dict(_input_faults(spec))
    if faults:
        with suppress(GrammarError):
            return _without_inputs(spec, faults, param)
    # The compiler does not say which schema was too much, and trying each could take as long.
    loose = frozenset(tool.name for tool in spec.tools if not tool.strict)
    inputs = {t.name: _TOO_COMPLEX_TOGETHER for t in spec.tools if t.input_grammar is not None}
    if loose and inputs.keys() - faults.keys():
        with suppress(GrammarError):
            return _without_inputs(spec, faults, param, loose)
    try:
        return _without_inputs(spec, inputs | faults, param, loose)
    except GrammarError as error:
        raise cannot_enforce(f"'{param}'", error, param) from None


def _input_faults(spec: ReplySpec) -> Iterator[tuple[str, str]]:
    """Names each tool whose Lark grammar cannot be enforced even alone, with the reason."""
    # Elapsed time, because a large grammar is compiled in a child process.
    end = time.monotonic() + 3 * CPU_SECONDS
    for tool in spec.tools:
        if tool.input_grammar is not None and time.monotonic() < end:
            lark = Lark()
            try:
                lark.grammar(_arguments(lark, tool, spec), "tools")
            except GrammarError as error:
                yield tool.name, str(error)


def _without_inputs(
    spec: ReplySpec, faults: dict[str, str], param: str, unchecked: frozenset[str] = frozenset()
) -> Grammar:
    """The grammar in which the tools that `faults` names take any text as their input."""
    tools = tuple(replace(t, input_grammar=None) if t.name in faults else t for t in spec.tools)
    grammar = _ReplyGrammar(replace(spec, tools=tools), unchecked).grammar(param)
    return msgspec.structs.replace(grammar, unenforced=tuple(faults.items()))


@bounded_nesting()
def _arguments(lark: Lark, tool: Tool, spec: ReplySpec) -> str:
    schema = parameters_of(tool, lark.deadline)
    if tool.input_grammar is not None:
        schema.root.properties["input"].grammar = input_grammar(tool.input_grammar)
    expression = argument_grammar(lark, spec.specials, schema, spec.format.arguments)
    lark.relaxed += schema.relaxed
    if spec.format.blank and any(not each.required for each in Shapes(schema).of((schema.root,))):
        return either([expression, quote(spec.format.blank)])
    return expression


class _ReplyGrammar:
    def __init__(self, spec: ReplySpec, unchecked: frozenset[str] = frozenset()) -> None:
        """The tools that `unchecked` names take any arguments."""
        self._unchecked = unchecked
        self._spec = spec
        self._format = spec.format
        self._spell = spec.specials.spell
        self._lark = Lark()
        self._argument_rules: dict[str, str] = {}
        # Were reasoning also valid as content, a tag mentioned in it would open a call.
        self._barred = spec.reasoning.open if spec.reasoning else ""
        self._text = TextGrammar(self._lark, spec.specials, barred=self._barred)

    def grammar(self, param: str) -> Grammar:
        reasoning = self._spec.reasoning
        ending = self._optional([reasoning.end]) if reasoning else ""
        return self._lark.grammar(f"({self._reply()}) {ending}", param)

    def _reply(self) -> str:
        spec, reasoning = self._spec, self._spec.reasoning
        body = self._lark.rule(self._body())
        if reasoning is None or spec.phase == "after":
            return body
        gap = "" if reasoning.answer else _GAP
        rest = self._rest_of_reasoning(reasoning, f"{gap} {body}")
        if spec.phase == "inside":
            return rest
        return f"{gap} {self._one_of(reasoning.opens)} {rest} | {body}"

    def _rest_of_reasoning(self, reasoning: ReasoningFormat, then: str) -> str:
        """Reasoning ends with its closing tag and `then`, or with calls."""
        spec, spell = self._spec, self._spell
        openings = [spell(each) for each in self._format.openings if spec.calls_follow_text]
        triggers = "".join(map(spec.trigger, self._format.openings)) if openings else ""
        text = TextGrammar(self._lark, spec.specials, barred=self._barred + triggers)
        closes = [spell(close) for close in reasoning.closes]
        closed = either(map(text.through, closes))
        if not openings:
            return f"{closed} {then}"
        if self._may_mention(openings, closes):
            closed, called = self._reasoning_with_mentions(text, openings, reasoning)
        else:
            called = either(self._through(text, opening) for opening in openings)
            called += f" {self._calls_from_name()}"
        return f"({closed} {then} | {called} ({self._one_of([reasoning.close])} {_GAP})?)"

    def _may_mention(self, openings: list[str], closes: list[str]) -> bool:
        """Whether calls open with one marker, which reasoning could also hold as a mere word."""
        specials, marker = self._spec.specials, openings[0][0]
        return (
            all(STAND_IN.match(close) for close in closes)
            and all(STAND_IN.findall(each) == [each[0]] == [marker] for each in openings)
            and not any(ID in each for each in openings)
            and specials.id(marker) in specials.marker_ids
        )

    def _reasoning_with_mentions(
        self, text: TextGrammar, openings: list[str], reasoning: ReasoningFormat
    ) -> tuple[str, str]:
        """The marker opens a call if a tool's name follows it, and is otherwise only a word."""
        marker = tokens([self._spec.specials.id(openings[0][0])])
        heads = either(quote(o[1:] + tool.name) for o in openings for tool in self._spec.tools)
        mention = self._lark.terminal(f"{ANY_TEXT} & ~({heads} {ANY_TEXT})")
        thought = self._lark.rule(f"{text.any()} ({marker} {mention} {text.after_marker()})*")
        calls = either(self._calls_from_name(lead=opening[1:]) for opening in openings)
        return f"{thought} {self._one_of(reasoning.closes)}", f"{thought} {marker} {calls}"

    def _body(self) -> str:
        spec, reasoning, output = self._spec, self._spec.reasoning, self._spec.output_format
        wrappers = reasoning.wrappers if reasoning else ()
        opening = self._optional(pair[0] for pair in wrappers)
        closing = self._optional(pair[1] for pair in wrappers)
        calls = f"{opening} {closing} {self._calls()}" if spec.tools else ""
        if spec.tools and self._spec.tool_choice != "auto":
            return calls
        if reasoning and reasoning.answer and not self._is_mid_answer:
            opening = self._one_of(reasoning.answers)
        if output:
            content = f"{opening} {output_expression(self._lark, output)} {closing}"
            return f"{content} | {calls}" if spec.tools else content
        if not self._format.alone:
            text = self._text.any(without="".join(map(spec.trigger, self._format.openings)))
            enclosed = f"{text} {closing} ({self._calls()})?" if closing else text
            return f"{opening} ({enclosed} | {self._calls_after_text()})"
        if self._is_mid_answer:
            return self._text.any()
        if reasoning and reasoning.answer:
            remark = self._text.literal(reasoning.remark)
            remark += " " + self._text.through(self._spell(reasoning.close))
            return f"{opening} {self._text.any()} | ({remark})? {calls}"
        return f"{self._text_that_is_no_call()} | {calls}"

    @property
    def _is_mid_answer(self) -> bool:
        return self._spec.continues and self._spec.phase == "after"

    def _one_of(self, literals: Iterable[str]) -> str:
        return either(self._text.literal(each) or '""' for each in literals)

    def _optional(self, markup: Iterable[str]) -> str:
        """Optional markup that starts with a special token. Free text can spell any other."""
        kept = list(filter(self._spec.specials.is_token_first, markup))
        return f"{self._one_of(kept)}?" if kept else ""

    def _through(self, text: TextGrammar, spelt: str) -> str:
        """Free text through `spelt`, split at an id because one lexeme cannot hold both."""
        lead, has_id, rest = spelt.partition(ID)
        return f"{text.through(lead)} {literal(self._spec.specials, has_id + rest)}"

    def _calls(self) -> str:
        form = self._format
        if form.alone:
            first = either(map(self._lone_call, self._spec.tools))
            return f"{first} {self._closing()} {self._further_calls()}"
        calls = f"{self._one_of(form.openings)} {self._calls_from_name()}"
        if form.bare:
            calls += f" | {self._bare_call()} {self._further_calls()}"
        return self._lark.rule(f"{_GAP} ({calls})")

    def _lone_call(self, tool: Tool) -> str:
        """A call that starts a message.

        Heads share their common starts, because llguidance can follow only so many options at once.
        """
        middles: dict[str, list[str]] = {}
        for opening, middle in self._format.heads:
            middles.setdefault(opening, []).append(middle)
        heads = (
            self._head(self._name(opening, tool, own[0]))
            if len(own) == 1
            else f"{self._head(self._name(opening, tool, ''))} {self._lark.rule(self._one_of(own))}"
            for opening, own in middles.items()
        )
        return f"{either(heads)} {self._arguments(tool)}"

    def _calls_after_text(self) -> str:
        spec, form, specials = self._spec, self._format, self._spec.specials
        starts = []
        for opening in form.openings:
            trigger = spec.trigger(opening)
            rest = self._spell(opening).removeprefix(trigger)
            starts.append(f"{self._through(self._text, trigger)} {literal(specials, rest)}")
        calls = self._calls_from_name()
        if form.no_call:
            no_call = form.write([(form.no_call, {})]).removeprefix(form.openings[0])
            calls = f"({calls} | {self._text.literal(no_call)} /(?s:.+)/)"
        options = [f"{either(starts)} {calls}"]
        if form.bare:
            # Code can hold such a tag too, so only a whole head, with a tool's name, opens a call.
            barred = self._barred + spec.trigger(form.openings[0])
            text = TextGrammar(self._lark, specials, barred=barred)
            bare = either(
                f"{text.through(self._name(form.bare[0], tool))} {self._arguments(tool)}"
                for tool in spec.tools
            )
            options.append(f"{bare} {self._bare_closing()} {self._further_calls()}")
        return either(options)

    def _calls_from_name(self, lead: str = "") -> str:
        return f"{self._call(lead)} {self._closing()} {self._further_calls()}"

    def _further_calls(self) -> str:
        form, spec = self._format, self._spec
        ending = f"{self._text.literal(form.after)} {'' if form.alone else _GAP}"
        is_named = isinstance(spec.tool_choice, NamedTool)
        if form.single or is_named or not spec.parallel_tool_calls:
            return ending
        call = f"{self._one_of(form.continuations)} {self._call()} {self._closing()}"
        if form.bare:
            call += f" | {self._bare_call(form.between)}"
        return self._lark.rule(f"({call})* {ending}")

    def _call(self, lead: str = "") -> str:
        """A call from its name to its arguments' end. `lead` shares a lexeme with the name."""
        specials = self._spec.specials
        return self._lark.rule(
            " | ".join(
                f"{literal(specials, self._name(lead, tool))} {self._arguments(tool)}"
                for tool in self._spec.tools
            )
        )

    def _name(self, lead: str, tool: Tool, middle: str | None = None) -> str:
        spelt = self._spell(self._format.middle if middle is None else middle)
        return self._spell(lead) + tool.name + named(spelt, tool.name)

    def _closing(self) -> str:
        return self._one_of(self._format.closes)

    def _bare_call(self, before: str = "") -> str:
        assert self._format.bare
        return f"{self._call(before + self._format.bare[0])} {self._bare_closing()}"

    def _bare_closing(self) -> str:
        """A model that forgot the opening tag may still write the closing one."""
        assert self._format.bare
        close = self._format.bare[1]
        outer = self._format.close.partition(close)[2]
        return f"{self._text.literal(close)} {self._one_of([outer])}?"

    def _arguments(self, tool: Tool) -> str:
        if tool.name not in self._argument_rules:
            self._argument_rules[tool.name] = self._lark.rule(self._enforceable(tool))
        return self._argument_rules[tool.name]

    def _enforceable(self, tool: Tool) -> str:
        if tool.name not in self._unchecked:
            try:
                return _arguments(self._lark, tool, self._spec)
            except GrammarError as error:
                if tool.input_grammar is not None:
                    raise
                if tool.strict:
                    subject = f"The schema of tool `{tool.name}`"
                    raise cannot_enforce(subject, error, "tools") from None
        self._lark.relaxed.append(f"{tool.name}.parameters")
        return _arguments(self._lark, replace(tool, parameters={"type": "object"}), self._spec)

    def _head(self, spelt: str) -> str:
        # The lexer never goes back, so beside a schema a JSON head is cut where JSON is.
        if self._spec.output_format and spelt.startswith("{"):
            return " ".join(map(quote, _JSON_LEXEME.findall(spelt)))
        return literal(self._spec.specials, spelt)

    def _text_that_is_no_call(self) -> str:
        heads = (
            self._name(opening, tool, middle).partition(ID)[0]
            for tool in self._spec.tools
            for opening, middle in self._format.heads
        )
        # The text ends one character short of a head, where the lexer is left with the call.
        starts = [quote(head[:-1]) for head in heads if not STAND_IN.search(head)]
        if not starts:
            return self._text.any()
        text = self._lark.terminal(f"{ANY_TEXT} & ~({either(starts)} {ANY_TEXT})")
        return f"{text} {self._text.after_marker()}"
