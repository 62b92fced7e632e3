"""One grammar for a whole reply: reasoning, then content or tool calls."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

import msgspec

from app.chat.formats.reasoning import ReasoningFormat
from app.chat.formats.spec import STAND_IN, ReplySpec
from app.chat.grammar.arguments import argument_grammar
from app.chat.grammar.calls import CallGrammar
from app.chat.grammar.constraints import output_expression
from app.chat.grammar.errors import CPU_SECONDS, GrammarError, bounded_nesting, cannot_enforce
from app.chat.grammar.input_grammar import input_grammar
from app.chat.grammar.lark import Lark, either
from app.chat.grammar.schema import parameters_of
from app.chat.grammar.text import SPACE, TextGrammar
from app.core.requests import Tool
from app.core.sampling import Grammar

# Models put line breaks after their reasoning. The parser drops them.
_GAP = r"/\n{1,4}/?"
_PADDING = r"/[ \n]\n{0,3}/?"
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
    expression = argument_grammar(lark, spec.specials, schema, spec.format)
    lark.relaxed += schema.relaxed
    return expression


class _ReplyGrammar:
    def __init__(self, spec: ReplySpec, unchecked: frozenset[str] = frozenset()) -> None:
        """The tools that `unchecked` names take any arguments."""
        self._unchecked = unchecked
        self._spec = spec
        self._format = spec.format
        self._spell = spec.specials.spell
        self._lark = lark = Lark()
        self._argument_rules: dict[str, str] = {}
        self._calls = CallGrammar(lark, spec, self._arguments)
        # Were reasoning also valid as content, a tag mentioned in it would open a call.
        self._barred = "".join(spec.reasoning.opens) if spec.reasoning else ""
        self._text = TextGrammar(lark, spec.specials, self._barred)
        # A model that forgets a closing quote is stopped at the end of its call.
        lark.markers = TextGrammar(lark, spec.specials, "".join(spec.format.closes)).markers()

    def grammar(self, param: str) -> Grammar:
        spec = self._spec
        ending = self._optional([spec.reasoning.end if spec.reasoning else "", spec.format.end])
        return self._lark.grammar(f"({self._reply()}) {ending}", param)

    def _reply(self) -> str:
        spec, reasoning = self._spec, self._spec.reasoning
        body = self._lark.rule(self._body())
        gap = "" if reasoning and reasoning.answer else _GAP
        if reasoning and spec.phase == "inside":
            return self._rest_of_reasoning(reasoning, f"{gap} {body}")
        # A line break that only a call could follow would force one on the model.
        is_free = reasoning and spec.phase == "before"
        lead = gap if spec.answers_in_json and (spec.tools or is_free) else ""
        if spec.answers_in_json and spec.is_padded:
            lead = _PADDING
        if reasoning is None or spec.phase == "after":
            return f"{lead} {body}"
        rest = self._rest_of_reasoning(reasoning, f"{gap} {body}")
        if reasoning.answer:
            return f"{self._one_of(reasoning.opens)} {rest} | {body}"
        # With nothing to think about, some models write only the closing tag.
        closed = f"{self._first([reasoning.close])} {gap} {body}"
        return f"{self._first(reasoning.opens)} {rest} | {closed} | {lead} {body}"

    def _first(self, tags: Iterable[str]) -> str:
        """One of the tags at the reply's start. Free text gives way to it, token or not."""
        spec, options = self._spec, []
        is_free = spec.tool_choice == "auto" and not spec.output_format
        for tag in map(self._spell, tags):
            start = f"{_PADDING} {self._text.exact(tag)}"
            options.append(
                self._lark.lazy(start) if is_free and not STAND_IN.search(tag) else start
            )
        return either(options)

    def _rest_of_reasoning(self, reasoning: ReasoningFormat, then: str) -> str:
        """Reasoning ends with its closing tag and `then`, or with calls."""
        spec, lark, then = self._spec, self._lark, self._lark.rule(then)
        text = TextGrammar(lark, spec.specials, "".join([*reasoning.closes, *spec.triggers]))
        after_calls = f"({self._one_of([reasoning.close])} {_GAP})?"
        after = {trigger: lark.name() for trigger in spec.triggers}

        def reasons_on(unless: str = "") -> str:
            ends = {self._spell(close): then for close in reasoning.closes} | after
            return either(
                f"{text.through(end, unless=unless)} {rest}" for end, rest in ends.items()
            )

        for trigger, name in after.items():
            lark.define(name, self._calls.in_reasoning(trigger, reasons_on, after_calls))
        return reasons_on()

    def _body(self) -> str:
        spec, reasoning, output = self._spec, self._spec.reasoning, self._spec.output_format
        wrappers = reasoning.wrappers if reasoning else ()
        opening = self._optional(pair[0] for pair in wrappers)
        closing = self._optional(pair[1] for pair in wrappers)
        calls = f"{opening} {closing} {self._calls.alone()}" if spec.tools else ""
        if calls and reasoning and reasoning.remark:
            # Some templates write an empty remark before every call.
            calls = f"({self._text.literal(reasoning.remark + reasoning.close)})? {calls}"
        if spec.tools and spec.tool_choice != "auto":
            return calls if self._format.alone else f"{SPACE}? {calls}"
        if reasoning and reasoning.answer and not self._is_mid_answer:
            opening = self._one_of(reasoning.answers)
        if output:
            content = f"{opening} {output_expression(self._lark, output)} {closing}"
            content += f" {_GAP}" if spec.answers_in_json and spec.ends_with_break else ""
            return f"{content} | {calls}" if spec.tools else content
        if not self._format.alone:
            return f"{opening} {self._text_and_calls(closing)}"
        if self._is_mid_answer:
            return self._text.any()
        if reasoning and reasoning.answer:
            remark = self._text.literal(reasoning.remark)
            remark += " " + self._text.through(self._spell(reasoning.close))
            return f"{opening} {self._text.any()} | ({remark})? {calls}"
        text = TextGrammar(self._lark, spec.specials, self._barred + "".join(self._format.openings))
        return self._calls.at_start(lambda unless: text.any(unless=unless))

    def _text_and_calls(self, closing: str) -> str:
        """`closing` is the optional tag that ends the text of an answer."""
        spec, lark = self._spec, self._lark
        text = TextGrammar(lark, spec.specials, self._barred + "".join(spec.triggers))
        after = {spec.trigger(opening): lark.name() for opening, _ in spec.heads_in_text}
        ending = f"{closing} {self._calls.alone()}?" if closing else ""

        def goes_on(unless: str = "") -> str:
            exits = (f"{text.through(each, unless=unless)} {name}" for each, name in after.items())
            return either([f"{text.any(unless=unless)} {ending}", *exits])

        then = ""
        if self._format.text_after:
            then = lark.rule(goes_on() if spec.parallel_tool_calls else text.any(*after))
        for trigger, name in after.items():
            lark.define(name, self._calls.in_text(trigger, goes_on, then))
        return lark.rule(self._calls.at_start(goes_on, then))

    @property
    def _is_mid_answer(self) -> bool:
        return self._spec.continues and self._spec.phase == "after"

    def _one_of(self, literals: Iterable[str]) -> str:
        return either(self._text.literal(each) or '""' for each in literals)

    def _optional(self, markup: Iterable[str]) -> str:
        """Optional markup that starts with a special token. Free text can spell any other."""
        kept = list(map(self._spell, filter(self._spec.specials.is_token_first, markup)))
        return f"{either(map(self._text.loose, kept))}?" if kept else ""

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
