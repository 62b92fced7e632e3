"""One grammar for a whole reply: reasoning, then content or tool calls."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from app.chat.argument_grammar import argument_grammar
from app.chat.constraints import cannot_enforce, output_expression
from app.chat.grammar.errors import TOO_COMPLEX, GrammarError, bounded_nesting
from app.chat.grammar.parameters import parameters_of
from app.chat.lark import ANY_TEXT, Lark, TextGrammar, either, literal, quote
from app.chat.reply import ReplyShape
from app.chat.specials import STAND_IN
from app.core.requests import ChatRequest, NamedTool, Tool
from app.core.sampling import Grammar

# Models put a line break or two round their reasoning and after their calls.
_GAP = r"/\n{1,2}/?"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.')


def reply_grammar(shape: ReplyShape, request: ChatRequest) -> Grammar:
    """The request's own `output_format` must already be known to compile."""
    output = request.output_format
    param = output.param if output and not shape.tools else "tools"

    def compiled(tools: Iterable[Tool]) -> Grammar:
        tools = tuple(tools)
        grammar = _ReplyGrammar(replace(shape, tools=tools), request).grammar(param)
        pairs = zip(shape.tools, tools, strict=True)
        dropped = [f"{given.name}.parameters" for given, used in pairs if used is not given]
        return Grammar(grammar.source, param, (*grammar.relaxed, *dropped))

    try:
        return compiled(shape.tools)
    except GrammarError as error:
        # Looking for the tool at fault could take that long again for each one.
        if str(error) != TOO_COMPLEX:
            with suppress(GrammarError):
                return compiled(_enforceable(tool, shape) for tool in shape.tools)
    try:
        return compiled(tool if tool.strict else _with_any_arguments(tool) for tool in shape.tools)
    except GrammarError as error:
        raise cannot_enforce(f"'{param}'", error, param) from None


def _enforceable(tool: Tool, shape: ReplyShape) -> Tool:
    lark = Lark()
    try:
        lark.grammar(_arguments(lark, tool, shape), "tools")
    except GrammarError as error:
        if tool.strict:
            raise cannot_enforce(f"The schema of tool `{tool.name}`", error, "tools") from None
        return _with_any_arguments(tool)
    return tool


def _with_any_arguments(tool: Tool) -> Tool:
    return replace(tool, parameters={"type": "object"})


@bounded_nesting()
def _arguments(lark: Lark, tool: Tool, shape: ReplyShape) -> str:
    schema = parameters_of(tool, lark.deadline)
    expression = argument_grammar(lark, shape.specials, schema, shape.format.arguments)
    lark.relaxed += schema.relaxed
    return expression


class _ReplyGrammar:
    def __init__(self, shape: ReplyShape, request: ChatRequest) -> None:
        self._shape = shape
        self._request = request
        self._spell = shape.specials.spell
        self._lark = Lark()
        # Were reasoning also valid as content, a tag mentioned in it would open a call.
        opening = shape.reasoning.open if shape.reasoning else ""
        self._text = TextGrammar(self._lark, shape.specials, barred=opening)

    def grammar(self, param: str) -> Grammar:
        return self._lark.grammar(self._reply(), param)

    def _reply(self) -> str:
        shape, reasoning = self._shape, self._shape.reasoning
        body = self._lark.rule(self._body())
        if reasoning is None or shape.phase == "after":
            return body
        rest = self._text.through(self._spell(reasoning.close))
        rest += f" {body}" if reasoning.answer else f" {_GAP} {body}"
        if shape.phase == "inside":
            return rest
        gap = "" if reasoning.answer else _GAP
        return f"{gap} {self._text.literal(reasoning.open)} {rest} | {body}"

    def _body(self) -> str:
        shape, output = self._shape, self._request.output_format
        if shape.tools and self._request.tool_choice != "auto":
            return self._calls()
        header = shape.reasoning.answer if shape.reasoning and not self._is_mid_answer else ""
        answer = self._text.literal(header)
        if output:
            content = f"{answer} {output_expression(self._lark, output)}"
            return f"{content} | {self._calls()}" if shape.tools else content
        if not shape.format.alone:
            return (
                f"{answer} ({self._text.any(without=shape.trigger)} | {self._calls_after_text()})"
            )
        if self._is_mid_answer:
            return self._text.any()
        if shape.reasoning and shape.reasoning.answer:
            remark = self._text.literal(shape.reasoning.remark)
            remark += " " + self._text.through(self._spell(shape.reasoning.close))
            return f"{answer} {self._text.any()} | ({remark})? {self._calls()}"
        return f"{self._text_that_is_no_call()} | {self._calls()}"

    @property
    def _is_mid_answer(self) -> bool:
        return self._shape.continues and self._shape.phase == "after"

    def _calls(self) -> str:
        form = self._shape.format
        if form.alone:
            return self._lone_call()
        return f"{self._text.literal(form.before + form.open)} {self._calls_from_name()}"

    def _calls_after_text(self) -> str:
        form, trigger = self._shape.format, self._shape.trigger
        rest = self._spell(form.before + form.open).removeprefix(trigger)
        opening = f"{self._text.through(trigger)} {literal(self._shape.specials, rest)}"
        return f"{opening} {self._calls_from_name()}"

    def _calls_from_name(self) -> str:
        shape, form, request = self._shape, self._shape.format, self._request
        middle = self._spell(form.middle)
        call = self._lark.rule(
            " | ".join(
                f"{literal(shape.specials, tool.name + middle)} {self._rest_of_call(tool)}"
                for tool in shape.tools
            )
        )
        is_single = isinstance(request.tool_choice, NamedTool) or not request.parallel_tool_calls
        more = "" if is_single else f"({self._text.literal(form.between + form.open)} {call})*"
        return f"{call} {more} {self._text.literal(form.after)} {_GAP}"

    def _rest_of_call(self, tool: Tool) -> str:
        arguments = _arguments(self._lark, tool, self._shape)
        return self._lark.rule(f"{arguments} {self._text.literal(self._shape.format.close)}")

    def _lone_call(self) -> str:
        return either(
            f"{either(map(self._head, self._heads(tool)))} {self._rest_of_call(tool)}"
            for tool in self._shape.tools
        )

    def _heads(self, tool: Tool) -> list[str]:
        spell = self._spell
        return [spell(start) + tool.name + spell(end) for start, end in self._shape.format.heads]

    def _head(self, spelt: str) -> str:
        # The lexer never goes back, so beside a schema a JSON head is cut where JSON is.
        if self._request.output_format and spelt.startswith("{"):
            return " ".join(map(quote, _JSON_LEXEME.findall(spelt)))
        return literal(self._shape.specials, spelt)

    def _text_that_is_no_call(self) -> str:
        heads = (head for tool in self._shape.tools for head in self._heads(tool))
        # The text ends one character short of a head, where the lexer is left with the call.
        starts = either(quote(head[:-1]) for head in heads if not STAND_IN.search(head))
        text = self._lark.terminal(f"{ANY_TEXT} & ~({starts} {ANY_TEXT})")
        return f"{text} {self._text.after_marker()}"
