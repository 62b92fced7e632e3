"""A custom tool's Lark grammar, rewritten so that its characters can be spelt in any syntax."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from app.chat.grammar.characters import Characters
from app.chat.grammar.errors import Deadline, GrammarError, bounded_nesting
from app.chat.grammar.lark import UNLIMITED, Lark, either, reachable, times_between
from app.chat.grammar.lark_reader import Alternatives, Expression, LarkReader, Repeat
from app.chat.grammar.patterns import Pattern

_START = "start"
# No grammar can write this name.
_WHOLE = "<whole>"


class InputGrammar:
    """The texts that a Lark grammar derives. A terminal need not take the longest match."""

    def __init__(self, source: str) -> None:
        self._deadline = Deadline()
        reader = LarkReader(source, self._deadline)
        definitions = _with_ignored(reader.definitions, reader.ignored)
        uses = reachable(definitions, _WHOLE, _references)
        self._definitions = {name: definitions[name] for name in uses}
        try:
            self._order = list(TopologicalSorter(uses).static_order())
            self.is_recursive = False
        except CycleError:
            self._order, self.is_recursive = list(uses), True
            self._check_that_rules_end()

    def expression(self, lark: Lark, spell: Callable[[Characters], str]) -> str:
        """Adds the definitions, given the terminal for each set of characters, and names the root.

        Without recursion the root is one terminal, which is far faster. With it the root is a rule
        whose terminals are single characters, so that the lexer never has a choice to make.
        """
        names = {name: lark.name() for name in self._order} if self.is_recursive else {}

        def write(expression: Expression) -> str:
            match expression:
                case str():
                    return names[expression]
                case Pattern():
                    return expression.expression(spell)
                case Repeat(item, least, most):
                    return f"({write(item)}){times_between(least, most)}" if most else '""'
            return either(" ".join(map(write, option)) or '""' for option in expression.options)

        for name in self._order:
            lark.deadline.check()
            body = write(self._definitions[name])
            if self.is_recursive:
                lark.define(names[name], body)
            else:
                names[name] = lark.terminal(body)
        return names[_WHOLE]

    def _check_that_rules_end(self) -> None:
        """A model that entered a rule with no way out would run to its token limit."""
        endless = dict(self._definitions)
        while ending := [name for name, each in endless.items() if _can_end(each, endless)]:
            self._deadline.check()
            for name in ending:
                del endless[name]
        if endless:
            name = next(reversed(endless))
            raise GrammarError(f"{name!r} never ends. Give it an alternative without recursion.")


# An agent sends the same tools with every turn.
@lru_cache(maxsize=16)
@bounded_nesting()
def input_grammar(source: str) -> InputGrammar:
    return InputGrammar(source)


def _with_ignored(
    definitions: dict[str, Expression], ignored: list[Expression]
) -> dict[str, Expression]:
    """Adds the root, and allows ignored text before each terminal of a rule and at the end."""
    if not ignored:
        return {**definitions, _WHOLE: _START}
    gap = Repeat(Alternatives(tuple((each,) for each in ignored)), 0, UNLIMITED)

    def spaced(expression: Expression) -> Expression:
        match expression:
            case Repeat(item, least, most):
                return Repeat(spaced(item), least, most)
            case Alternatives(options):
                return Alternatives(tuple(tuple(map(spaced, option)) for option in options))
            case str() if not expression.isupper():
                return expression
        return Alternatives(((gap, expression),))

    rules = {name: spaced(each) for name, each in definitions.items() if not name.isupper()}
    return {**definitions, **rules, _WHOLE: Alternatives(((_START, gap),))}


def _references(expression: Expression) -> Iterator[str]:
    match expression:
        case str():
            yield expression
        case Repeat(item):
            yield from _references(item)
        case Alternatives(options):
            yield from (name for option in options for each in option for name in _references(each))


def _can_end(expression: Expression, endless: dict[str, Expression]) -> bool:
    match expression:
        case str():
            return expression not in endless
        case Repeat(item, least):
            return least == 0 or _can_end(item, endless)
        case Alternatives(options):
            return any(all(_can_end(each, endless) for each in option) for option in options)
    return True
