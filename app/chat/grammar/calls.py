"""The grammar of a reply's tool calls, from the markup that opens them to the markup after them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product

from app.chat.formats.spec import STAND_IN, ReplySpec
from app.chat.grammar.lark import Lark, either, quote
from app.chat.grammar.text import ANY_SPACE, SPACE, TextGrammar
from app.core.call_syntax import Head, is_untagged, named
from app.core.requests import NamedTool, Tool

_EMPTY = '""'
# Shorter than the whitespace that may end a reply. A model that is kept from prose after its call
# pads instead, and must then be left with the end token, and not with one more call.
_GAP = r"/[ \t\r\n]{1,15}/"
# A model that was never trained to call nearly always wants prose, and starts it with a blank line.
_GENERIC_GAP = r"/[ \n]/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|[^":,\[{]+|.')
_AFTER_PUNCTUATION = re.compile(r'(?<=[{:,]) ?(?="|\Z)')

# Gives the free text that may stand in place of a call, and does not start as its argument does.
Text = Callable[[str], str]


class CallGrammar:
    """Each public method gives the calls as they begin in one place: alone, or after some text.

    `arguments` gives the rule for a tool's arguments.
    """

    def __init__(self, lark: Lark, spec: ReplySpec, arguments: Callable[[Tool], str]) -> None:
        self._lark = lark
        self._spec = spec
        self._format = spec.format
        self._spell = spec.specials.spell
        self._arguments = arguments
        self._markup = TextGrammar(lark, spec.specials)
        # A message's header has no whitespace but its own.
        self._space = "" if spec.format.alone else f"{SPACE}?"

    def alone(self) -> str:
        """Calls where the reply cannot be free text."""
        form = self._format
        # The parser finds a call by its trigger, so that has no other whitespace.
        first = [
            f"{self._markup.exact(t)} {self._one_call(form.heads, t)}" for t in self._spec.triggers
        ]
        first += self._untagged([h for h in form.heads if form.alone or is_untagged(h[0])])
        options = [f"{either(first)} {self._rest()}"]
        if form.bare:
            bare = either(self._untagged(form.bare_heads))
            options.append(f"{bare} {self._rest(is_bare=True)}")
        return self._lark.rule(" | ".join(options))

    def at_start(self, text: Text, then: str = "") -> str:
        """`text`, or the calls that are known only by starting an answer, and `then`."""
        form = self._format
        if not form.alone:
            heads = [h for h in form.bare_heads if is_untagged(h[0]) and not self._spec.continues]
            return self._if_named(heads, "", text, then, is_bare=True)
        tokens = [head for head in form.heads if STAND_IN.search(self._spell("".join(head)))]
        typed = self._if_named([h for h in form.heads if h not in tokens], "", text, then)
        return f"{typed} | {self._one_call(tokens)} {self._rest()}" if tokens else typed

    def in_text(self, trigger: str, text: Text, then: str) -> str:
        """What follows a trigger in an answer. One that code or a list could hold may be text."""
        form = self._format
        if trigger in self._spec.triggers:
            return f"{self._after_trigger(trigger)} {then}"
        if any(is_untagged(opening) for opening in form.openings if opening.startswith(trigger)):
            return self._if_named(form.heads, trigger, text, then)
        return self._if_named(form.bare_heads, trigger, text, then, is_bare=True)

    def in_reasoning(self, trigger: str, text: Text, then: str) -> str:
        """What follows a trigger in reasoning, which may use a single tag as a mere word."""
        form = self._format
        rests = "".join(self._grouped(form.heads, trigger))
        if not self._spec.specials.is_text(trigger) or STAND_IN.search(rests) or trigger in rests:
            return f"{self._after_trigger(trigger)} {then}"
        return self._if_named(form.heads, trigger, text, then)

    def _after_trigger(self, trigger: str) -> str:
        form = self._format
        calls = f"{self._one_call(form.heads, trigger)} {self._rest()}"
        if form.no_call:
            no_call = self._spell(form.write([(form.no_call, {})]))
            for opening in map(self._spell, form.openings):
                if opening.startswith(trigger):
                    rest = opening + no_call.removeprefix(self._spell(form.openings[0]))
                    calls += f" | {self._markup.loose(rest.removeprefix(trigger))} /(?s:.+)/"
        return self._lark.rule(calls)

    def _if_named(
        self, heads: Iterable[Head], after: str, text: Text, then: str, *, is_bare: bool = False
    ) -> str:
        """Calls and `then` if a head with a tool's name comes next, and otherwise `text`."""
        groups, lark = self._grouped(heads, after), self._lark
        if not groups:
            return text("")
        loose = partial(self._markup.loose, space=ANY_SPACE)
        middles = list(dict.fromkeys(middle for each in groups.values() for middle in each))
        # A name could start a longer word, so its lexeme takes in what follows it.
        is_typed = all(each.strip() and not STAND_IN.search(each) for each in middles)
        names, calls = [], []
        for tool in self._spec.tools:
            name, rest = f"{ANY_SPACE}? {quote(tool.name)}", self._middle(middles, tool)
            if is_typed:
                typed = (loose(named(each, tool.name).rstrip()) for each in middles)
                name, rest = f"{name} {lark.terminal(either(typed))}", f"{SPACE}?"
            names.append(lark.terminal(name))
            calls.append(f"{names[-1]} {rest} {self._arguments(tool)}")
        unnamed = text(lark.terminal(either(names)))
        options = lark.rule(f"{either(calls)} {self._rest(is_bare=is_bare)} {then} | {unnamed}")
        if openings := [loose(each.strip()) for each in groups if each.strip()]:
            opened = f"{lark.lazy(f'{ANY_SPACE}? {either(openings)}')} {options}"
            return f"{opened} | {text('') if all(map(str.strip, groups)) else options}"
        return options

    def _one_call(self, heads: Iterable[Head], after: str = "") -> str:
        """A call through its arguments. `after` is a start of its head that is already written.

        Heads share their common starts, because llguidance can follow only so many options at once.
        """
        options = []
        loose = self._markup.loose
        for opening, middles in self._grouped(heads, after).items():
            # Another header may start like this one, so its lexeme has to include the name.
            shared, own = ("", opening) if self._format.alone else (opening, "")
            names = either(
                f"{loose(own + tool.name)} {self._middle(middles, tool)} {self._arguments(tool)}"
                for tool in self._spec.tools
            )
            space = self._space if self._markup.has_joint(after, opening) else ""
            options.append(f"{space} {loose(shared)} {self._lark.rule(names)}")
        return self._lark.rule(" | ".join(options))

    def _untagged(self, heads: Sequence[Head]) -> Iterator[str]:
        """First calls that have no trigger, and so may start as the JSON of an answer does."""
        spec = self._spec
        is_shared = spec.output_format and spec.tool_choice == "auto"
        shared = [h for h in heads if is_shared and self._spell(h[0]).startswith(("{", "["))]
        if others := [head for head in heads if head not in shared]:
            yield self._one_call(others)
        # These have the answer's lexemes and layout. With whitespace that only a call could have,
        # a model that meant to answer would be left with a call.
        for (opening, middle), tool in product(shared, spec.tools):
            head = self._spell(opening) + tool.name + named(self._spell(middle), tool.name)
            lexemes = " ".join(map(self._markup.exact, _JSON_LEXEME.findall(head)))
            yield f"{lexemes} {self._arguments(tool)}"

    def _grouped(self, heads: Iterable[Head], after: str = "") -> dict[str, list[str]]:
        """The spelt middles of each opening that starts with `after`, by the rest of it."""
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for head in heads:
            for opening, middle in _layouts(*map(self._spell, head)):
                if opening.startswith(after) and middle not in groups[opening[len(after) :]]:
                    groups[opening[len(after) :]].append(middle)
        return groups

    def _middle(self, middles: list[str], tool: Tool) -> str:
        options = (self._markup.loose(named(middle, tool.name)) or _EMPTY for middle in middles)
        return self._lark.rule(either(options))

    def _rest(self, *, is_bare: bool = False) -> str:
        """All that follows the arguments of a first call."""
        form, spec, space = self._format, self._spec, self._space
        # A model that forgot the opening tag may still write the closing one.
        close, bare_close = map(self._one_of, (form.closes, [*form.closes, *(form.bare or ())[1:]]))
        further, is_named = "", isinstance(spec.tool_choice, NamedTool)
        if spec.parallel_tool_calls and not form.single and not is_named:
            call = f"{self._one_call(form.later_heads)} {close}"
            # After a tagged call, JSON is more often a result that the model makes up.
            if form.bare and (is_bare or not is_untagged(form.bare[0])):
                call += f" | {self._one_call(form.bare_heads)} {bare_close}"
            gap = space and f"{_GENERIC_GAP if spec.is_generic else _GAP}?"
            further = self._lark.rule(f"({self._one_of([form.between])} {gap} ({call}))*")
        ending = f"{self._one_of(form.afters)} {space}"
        return self._lark.rule(f"{bare_close if is_bare else close} {further} {ending}")

    def _one_of(self, literals: Iterable[str]) -> str:
        """Markup after a call's arguments, and any whitespace before it."""
        options = (self._markup.loose(self._spell(each).strip()) for each in literals)
        return either(f"{SPACE}? {each}" if each else _EMPTY for each in options)


def _layouts(opening: str, middle: str) -> Iterator[Head]:
    """A head of JSON also without spaces, and indented. Each is forced once it has begun."""
    yield opening, middle
    if '{"' in opening and opening.endswith(': "'):
        yield _AFTER_PUNCTUATION.sub("", opening), _AFTER_PUNCTUATION.sub("", middle)
        yield opening.replace('{"', '{\n"').replace(', "', ',\n"'), middle.replace(', "', ',\n"')
