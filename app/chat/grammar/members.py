"""The members of an object, or the unique items of an array, in any order.

A rule for each order would make the grammar grow with the permutations. Instead the rules take
a parameter, in which each member that has been written sets a bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.chat.grammar.lark import UNLIMITED, Lark, either, repeated

BITS = 64


@dataclass(frozen=True, kw_only=True)
class Members:
    """The members that an object or an array may have, each as a Lark expression."""

    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    # These may come any number of times.
    others: Sequence[str] = ()
    separator: str = ""
    # Whether the required members keep their order. The rest may still come anywhere, so that
    # a model never loses one by writing it late.
    ordered: bool = False
    least: int = 0
    most: int = UNLIMITED

    @property
    def can_be_counted(self) -> bool:
        """Whether `least` and `most` can be enforced.

        The parameter can count optional members or other members, but not both.
        """
        is_free = self.least <= len(self.required) and self.most == UNLIMITED
        if is_free or not (self.optional or self.others):
            return True
        if self.optional:
            return not self.others and len(self.required) + len(self.optional) <= BITS
        counted = self.least if self.most == UNLIMITED else self.most
        return not self.required or len(self.required) + counted.bit_length() <= BITS

    def expression(self, lark: Lark) -> str:
        required, separator = self.required, self.separator
        if len(required) + len(self.optional) > BITS:
            return self._with_too_many(lark)
        if not (self.optional or self.others) and (self.ordered or len(required) < 2):
            return f" {separator} ".join(required)
        if not (required or self.optional):
            return repeated(lark.rule(either(self.others)), separator, self.least, self.most)
        return self._in_any_order(lark)

    def _with_too_many(self, lark: Lark) -> str:
        """Optional members that get no bit may repeat, and required ones come first, in order."""
        room = BITS - len(self.required)
        if room >= 0:
            others = [*self.optional[room:], *self.others]
            return replace(self, optional=self.optional[:room], others=others).expression(lark)
        first = f" {self.separator} ".join(self.required)
        if not (self.optional or self.others):
            return first
        rest = replace(self, required=[first], ordered=False)
        return rest.expression(lark)

    def _in_any_order(self, lark: Lark) -> str:
        member, rest = lark.name(), lark.name()
        required, listed = len(self.required), len(self.required) + len(self.optional)
        least, most = self.least - required, self.most - required
        # These bits show how many members that are not required have been written.
        spare = f"[{required}:{BITS}]"
        count = "bit_count_" if self.optional else ""
        has_room = [f"{count}lt({spare}, {most})"] if self._is_limited else []
        is_complete = [f"is_ones([0:{required}])"] if required else []
        is_complete += [f"{count}ge({spare}, {least})"] if least > 0 else []

        options = []
        for bit, each in enumerate([*self.required, *self.optional]):
            conditions = [f"bit_clear({bit})", *(has_room if bit >= required else [])]
            conditions += [f"bit_set({bit - 1})"] if self.ordered and 0 < bit < required else []
            options.append(_when(f"{each} {rest}::set_bit({bit})", conditions))
        if self.others:
            step = f"incr({spare})" if self._is_limited or least > 0 else "_"
            options.append(_when(f"{lark.rule(either(self.others))} {rest}::{step}", has_room))

        # A separator is allowed only if some member can follow it.
        spare_left = has_room + ([] if self.others else [f"not(is_ones([{required}:{listed}]))"])
        can_go_on = [f"not(is_ones([0:{required}]))"] if required else []
        can_go_on += [_all(spare_left)] if self.optional or self.others else []
        going_on = can_go_on[0] if len(can_go_on) == 1 else f"or({', '.join(can_go_on)})"
        lark.define(f"{member}::_", " | ".join(options))
        lark.define(
            f"{rest}::_",
            f"{_when(_EMPTY, is_complete)} | {self.separator} {member}::_ %if {going_on}",
        )
        start = lark.rule(f"{member}::0")
        return start if required or least > 0 else f"{start}?"

    @property
    def _is_limited(self) -> bool:
        possible = UNLIMITED if self.others else len(self.required) + len(self.optional)
        return self.most < possible


_EMPTY = '""'


def _when(option: str, conditions: list[str]) -> str:
    return f"{option} %if {_all(conditions)}" if conditions else option


def _all(conditions: list[str]) -> str:
    if len(conditions) < 2:
        return conditions[0] if conditions else "true"
    return f"and({conditions[0]}, {_all(conditions[1:])})"
