"""Ranges of numbers, and the terminals that write them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction

_INTEGER = r"(0|[1-9][0-9]*)"
_DECIMAL = _INTEGER + r"(\.[0-9]+)?"
_ANY_FRACTION = r"(\.[0-9]+)?"
_INFINITY = Decimal("Infinity")
# Beyond this a number is not a double.
_LARGEST_EXPONENT = 308
_EXACT = Context(prec=2 * _LARGEST_EXPONENT + 40)


@dataclass(frozen=True, slots=True)
class Range:
    """An interval of numbers. `&` intersects two, and an empty one is false."""

    low: Decimal = -_INFINITY
    high: Decimal = _INFINITY
    excludes_low: bool = False
    excludes_high: bool = False

    def __and__(self, other: "Range") -> "Range":
        low, excludes_low = max((each.low, each.excludes_low) for each in (self, other))
        high, includes_high = min((each.high, not each.excludes_high) for each in (self, other))
        return Range(low, high, excludes_low, not includes_high)

    def __neg__(self) -> "Range":
        low, high = self.high.copy_negate(), self.low.copy_negate()
        return Range(low, high, self.excludes_high, self.excludes_low)

    def __bool__(self) -> bool:
        is_open = self.excludes_low or self.excludes_high
        return self.low < self.high or (self.low == self.high and not is_open)

    def __contains__(self, number: Decimal) -> bool:
        return bool(self & Range(number, number))

    def multiples(self, step: Fraction) -> "Range":
        """The narrowest range with the same multiples of `step`."""
        return Range(_first_multiple(self, step), _first_multiple(-self, step).copy_negate())


def common_step(steps: list[Fraction]) -> Fraction:
    """The least common multiple."""
    numerators, denominators = zip(*(step.as_integer_ratio() for step in steps), strict=True)
    return Fraction(math.lcm(*numerators), math.gcd(*denominators))


def _first_multiple(allowed: Range, step: Fraction) -> Decimal:
    if allowed.low.is_infinite():
        return allowed.low
    steps = Fraction(allowed.low) / step
    first = step * (math.floor(steps) + 1 if allowed.excludes_low else math.ceil(steps))
    return _EXACT.divide(first.numerator, first.denominator)


def terminal(allowed: Range, *, is_integer: bool) -> str:
    """The body of a Lark terminal for the numbers in a range, which must not be empty."""
    if allowed == Range():
        return f"/-?{_INTEGER}/" if is_integer else f"/-?{_DECIMAL}([eE][+-]?[0-9]+)?/"
    zero = Decimal(0)
    sides = {'""': allowed & Range(zero), '"-"': -allowed & Range(zero, excludes_low=True)}
    return " | ".join(
        f"{sign} ({' | '.join(_magnitudes(side, is_integer))})"
        for sign, side in sides.items()
        if side
    )


def _magnitudes(allowed: Range, is_integer: bool) -> Iterator[str]:
    conditions = [
        f"/{_INTEGER if is_integer else _DECIMAL}/",
        _above(allowed.low, or_equal=not allowed.excludes_low),
    ]
    if allowed.high.is_finite():
        conditions.append("~" + _above(allowed.high, or_equal=allowed.excludes_high))
    yield " & ".join(conditions)
    if not is_integer and allowed.high > 0:
        yield from _scientific(allowed)


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """A pattern for the unsigned decimals above `bound`. It may also match what is no decimal."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    options = [f"[0-9]{{{len(whole) + 1},}}{_ANY_FRACTION}"]
    for index, digit in enumerate(whole):
        if digit != "9":
            rest = f"[0-9]{{{len(whole) - index - 1}}}"
            options.append(f"{whole[:index]}[{int(digit) + 1}-9]{rest}{_ANY_FRACTION}")
    for index, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*")
    options.append(rf"{whole}\.{fraction}" + ("[0-9]*" if or_equal else "0*[1-9][0-9]*"))
    if or_equal and not fraction:
        options.append(whole)
    return "/" + "|".join(options) + "/"


def _scientific(allowed: Range) -> Iterator[str]:
    """Numbers such as `2.5e-3`. Without these, a model that writes one is cut off at `2.5`."""
    if not allowed.low and allowed.high.is_infinite():
        yield f"(/{_DECIMAL}/ & {_above(allowed.low, or_equal=False)}) /[eE][+-]?[0-9]{{1,2}}/"
    first = allowed.low.adjusted() if allowed.low else -_LARGEST_EXPONENT
    last = allowed.high.adjusted() if allowed.high.is_finite() else _LARGEST_EXPONENT
    first, last = min(first, last), max(first, last)
    # Only the exponent of a bound restricts the digits before it.
    for exponent in sorted({first, last}):
        low, high = allowed.low.scaleb(-exponent), allowed.high.scaleb(-exponent)
        scaled = Range(low, high, allowed.excludes_low, allowed.excludes_high)
        if digits := scaled & Range(Decimal(1), Decimal(10), excludes_high=True):
            decimal = next(_magnitudes(digits, is_integer=False))
            yield f"({decimal}) /[eE]/ {_exponents(exponent, exponent)}"
    if last - first > 1:
        yield f"/[1-9]{_ANY_FRACTION}[eE]/ {_exponents(first + 1, last - 1)}"


def _exponents(first: int, last: int) -> str:
    sides = {r"/\+?0?/": (max(first, 0), last), "/-0?/": (max(-last, 1), -first)}
    options = (
        f"{sign} ({next(_magnitudes(Range(Decimal(low), Decimal(high)), is_integer=True))})"
        for sign, (low, high) in sides.items()
        if low <= high
    )
    return "(" + " | ".join(options) + ")"
