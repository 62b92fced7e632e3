"""Terminals for the characters of a string, without its quotes."""

from collections.abc import Callable
from functools import partial

from app.chat.grammar import characters
from app.chat.grammar.characters import Characters
from app.chat.grammar.lark import UNLIMITED, Lark, either, times_between
from app.chat.grammar.patterns import Pattern
from app.chat.grammar.shapes import Shape

_Spell = Callable[[Characters], str]


class Strings:
    """Builds the bodies of terminals for strings. `spell` says how one syntax writes characters."""

    def __init__(self, lark: Lark, spell: _Spell, spell_fully: _Spell | None = None) -> None:
        """`spell_fully` gives every spelling. Barred text needs it, or an odd escape would pass."""
        self._lark = lark
        self._spell = spell
        self._spell_fully = spell_fully or spell

    def literal(self, text: str) -> str:
        return _spelt(text, self._spell)

    def of(self, shape: Shape) -> str:
        """The body of a terminal, or the name of a rule if the shape `is_recursive_string`."""
        if shape.grammar:
            return shape.grammar.expression(self._lark, partial(self._one_of, spell=self._spell))
        if shape.values is not None:
            return either(self.literal(each) for each in shape.values if isinstance(each, str))
        conditions = [self._matching(pattern, self._spell) for pattern in shape.patterns]
        least, most = shape.lengths("string")
        if most == 0:
            conditions.append('""')
        elif not conditions or (least, most) != (0, UNLIMITED):
            conditions.append(
                self._one_of(characters.ALL, self._spell) + times_between(least, most)
            )
        return f"({' & '.join(conditions)})"

    def unlisted_name(self, shape: Shape, names: list[Shape], matched: tuple[Pattern, ...]) -> str:
        """A name that `shape` does not list, and that fits none of its patterns but `matched`."""
        conditions = [either(map(self.of, names))]
        if shape.keys:
            conditions.append("~" + either(_spelt(key, self._spell_fully) for key in shape.keys))
        for pattern in shape.key_patterns:
            if pattern in matched:
                conditions.append(self._matching(pattern, self._spell))
            else:
                conditions.append("~" + self._matching(pattern, self._spell_fully))
        return f"({' & '.join(conditions)})"

    def _matching(self, pattern: Pattern, spell: _Spell) -> str:
        return pattern.expression(partial(self._one_of, spell=spell), self._lark.terminal)

    def _one_of(self, members: Characters, spell: _Spell) -> str:
        return self._lark.terminal(f"/{spell(members)}/")


def _spelt(text: str, spell: _Spell) -> str:
    return "/" + "".join(spell(characters.single(each)) for each in text) + "/" if text else '""'
