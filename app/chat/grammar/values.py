"""The grammar of the JSON values that a schema allows."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import partial

from app.chat.grammar import numbers
from app.chat.grammar.characters import as_json, as_text
from app.chat.grammar.errors import GrammarError
from app.chat.grammar.lark import UNLIMITED, Lark, either, quote, repeated
from app.chat.grammar.members import BITS, Members
from app.chat.grammar.numbers import Range
from app.chat.grammar.patterns import matchings
from app.chat.grammar.schema import ANY, Node, Scalar, Schema
from app.chat.grammar.shapes import Nodes, Shape, Shapes, type_of
from app.chat.grammar.strings import Strings
from app.chat.grammar.trial import try_out
from app.core.requests import JsonSchema

# llguidance enforces `multipleOf`. It holds bounds as doubles, so wider ones are narrowed to these.
_EXACT_DOUBLES = Range(Decimal(-(2**53)), Decimal(2**53))
_FINEST_STEP = 10**6
# It searches the remainders of a step's digits with no limit on fuel, unless a zero soon ends that.
_CHEAP_STEP = re.compile(r"\d{1,5}|([125]|25)0{,7}")


@dataclass(frozen=True, slots=True)
class Layout:
    """Regular expressions for the whitespace inside brackets, and after a comma or a colon."""

    inside: str
    after: str


# With one way to write each separator, the tokens between values are forced and never sampled.
ONE_LINE = Layout(inside="", after=" ")
# Compact, spaced or indented. It is bounded, so that a model which is held back cannot pad forever.
_GAP = r"( |\r?\n[ \t]{0,40})?"
ANY_LAYOUT = Layout(inside=_GAP, after=_GAP)


class JsonGrammar:
    """Builds Lark expressions for the JSON values that a schema allows.

    Another syntax overrides the methods that write a string, a scalar, an item or an object.
    """

    def __init__(
        self, lark: Lark, schema: Schema, layout: Layout = ANY_LAYOUT, *, ordered: bool = False
    ) -> None:
        self.lark = lark
        self.schema = schema
        self.shapes = Shapes(schema)
        self.escaped = Strings(lark, as_json, partial(as_json, every_escape=True))
        self.unescaped = Strings(lark, as_text)
        self._layout = layout
        self._ordered = ordered
        self._rules: dict[Nodes, str] = {}
        self._undefined: list[Nodes] = []
        self._is_defining = False

    def possible(self, nodes: Nodes) -> list[Shape]:
        if shapes := self.shapes.of(nodes):
            return shapes
        raise GrammarError("no value is valid under it")

    def value(self, nodes: Nodes) -> str:
        shapes = self.possible(nodes)
        if not any(shape.types & {"array", "object"} for shape in shapes):
            return self.union(shapes)
        nodes = tuple(node for node in nodes if node is not ANY)
        if nodes not in self._rules:
            self._rules[nodes] = self.lark.name()
            self._undefined.append(nodes)
            self._define_rules()
        return self._rules[nodes]

    def _define_rules(self) -> None:
        """Only the outermost call does the work, so that nesting takes no stack."""
        if self._is_defining:
            return
        self._is_defining = True
        while self._undefined:
            nodes = self._undefined.pop()
            self.lark.define(self._rules[nodes], self.union(self.shapes.of(nodes)))
        self._is_defining = False

    def union(self, shapes: list[Shape], without: str = "") -> str:
        """A value of any of the shapes, and of any type but `without`."""
        self.schema.deadline.check()
        return either(option for shape in shapes for option in self._options(shape, without))

    def _options(self, shape: Shape, without: str) -> Iterator[str]:
        types = shape.types - {without}
        if "string" in types:
            yield self.string(shape)
        if shape.values is not None:
            if others := [self.scalar(v) for v in shape.values if not isinstance(v, str)]:
                # Beside 1.5, a model that writes 1.0 would otherwise be forced to 1.5.
                if "number" in types:
                    others += [quote(f"{v:.1f}") for v in shape.values if type_of(v) == "integer"]
                yield self._bare(self.lark.terminal(either(others)))
            return
        if "null" in types:
            yield self._bare(self.scalar(None))
        if "boolean" in types:
            yield self._bare(either(map(self.scalar, (True, False))))
        if types & {"integer", "number"}:
            yield self._bare(self._number(shape, "number" if "number" in types else "integer"))
        if "array" in types:
            yield self._bracketed("[", self._items(shape), "]")
        if "object" in types:
            yield self._bracketed("{", self._object(shape), "}")

    def string(self, shape: Shape) -> str:
        text = self.escaped.of(shape)
        if shape.is_any_string:
            return self.any_string('"', text)
        return f"{_QUOTE} {text} {_QUOTE}" if shape.is_recursive_string else self._quoted(text)

    def any_string(self, mark: str, text: str) -> str:
        """A free string in these quotes. A marker token in it counts as its text."""
        mark, marker = quote(mark), self.lark.markers
        whole = self.lark.terminal(f"{mark} {text} {mark}")
        if not marker:
            return whole
        first, middle, last = map(self.lark.terminal, (f"{mark} {text}", text, f"{text} {mark}"))
        return self.lark.rule(f"{whole} | {first} {marker} ({middle} {marker})* {last}")

    def scalar(self, value: Scalar) -> str:
        """The spellings of a constant that is not a string."""
        if isinstance(value, bool | str | None):
            return quote(json.dumps(value))
        spellings = {json.dumps(value), f"{Decimal(repr(value)):f}"}
        if value == int(value):
            spellings.add(str(int(value)))
        return either(map(quote, sorted(spellings)))

    def _bare(self, scalar: str) -> str:
        """A value that has no quotes or brackets to end it."""
        return scalar

    def _item(self, value: str) -> str:
        return value

    def _number(self, shape: Shape, kind: str) -> str:
        step = shape.step(kind)
        allowed = shape.numbers.multiples(step) if step else shape.numbers
        if step and step != 1:
            if _multiples(kind, step, allowed):
                # For a step of 0.25 it takes 1.50 but not 1.5, which a step of 0.5 then adds.
                places = (Fraction(1, 10**n) for n in range(1, 6) if 10**n % step.denominator)
                steps = dict.fromkeys([step, *(numbers.common_step([step, p]) for p in places)])
                schemas = (_multiples(kind, each, allowed) for each in steps)
                return either(map(self.lark.json, filter(None, schemas)))
            reason = "it has too many digits, as written, as a binary fraction or beside the bounds"
            self.shapes.relax(shape, "multipleOf", reason, lambda node: node.step)
        is_integer = step is not None and step.denominator == 1
        return self.lark.terminal(numbers.terminal(allowed, is_integer=is_integer))

    def _items(self, shape: Shape) -> str:
        least, most = shape.lengths("array")
        comma = self.after(",")
        if most > 1 and any(node.unique for node in shape.nodes):
            if choices := self._choices(shape):
                members = Members(optional=choices, separator=comma, least=least, most=most)
                return members.expression(self.lark)
            reason = f"it can be enforced only on an 'enum' of up to {BITS} values"
            self.shapes.relax(shape, "uniqueItems", reason, lambda node: node.unique)
        places = range(min(shape.first_item_count + 1, most))
        most = next((n for n in places if not self.shapes.of(shape.item(n))), most)
        first, rest = min(shape.first_item_count, most), ""
        if most > first:
            item = self.lark.rule(self._item(self.value(shape.item(first))))
            rest = repeated(item, comma, max(least - first, 1), _less(most, first))
        # From the last back, since an item can only follow the one before it.
        for index in reversed(range(first)):
            following = f"({comma} {rest}){'' if index + 1 < least else '?'}" if rest else ""
            rest = self.lark.rule(f"{self._item(self.value(shape.item(index)))} {following}")
        return f"({rest}){'' if least else '?'}" if rest else ""

    def _choices(self, shape: Shape) -> list[str]:
        """An expression for each value that an item can have, if they are few."""
        shapes = self.shapes.of(shape.item(0))
        if shape.first_item_count or any(each.values is None for each in shapes):
            return []
        distinct = Shape((Node(values=[v for each in shapes for v in each.values or []]),)).values
        if not distinct or not shape.lengths("array")[0] <= len(distinct) <= BITS:
            return []
        return [self._item(self.union([Shape((Node(values=[each]),))])) for each in distinct]

    def _object(self, shape: Shape) -> str:
        def member(name: str, value: Nodes) -> str:
            return f"{self._quoted(name)} {self.after(':')} {self.value(value)}"

        return self.members(shape, self.escaped, member, self.after(","))

    def members(
        self,
        shape: Shape,
        strings: Strings,
        write: Callable[[str, Nodes], str],
        separator: str,
        other_names: str = "",
    ) -> str:
        """An object's members, as `write` makes each from its name's characters and its value.

        `other_names` is a terminal for the unlisted names that the syntax can hold.
        """
        least, most = shape.lengths("object")
        has_room = most > len(shape.required)
        listed = {
            name: write(strings.literal(name), self.shapes.writable(shape, name))
            for name in shape.keys
            if name in shape.required or (has_room and self.shapes.can_hold(shape, name))
        }
        others = []
        if has_room and (names := self.shapes.unlisted_names(shape)):
            for matched in matchings(shape.key_patterns):
                if self.shapes.of(value := shape.unlisted_value(matched)):
                    name = strings.unlisted_name(shape, names, matched)
                    others.append(
                        write(f"({name} & {other_names})" if other_names else name, value)
                    )
        members = Members(
            required=[each for name, each in listed.items() if name in shape.required],
            optional=[each for name, each in listed.items() if name not in shape.required],
            others=others,
            separator=separator,
            ordered=self._ordered,
            least=least,
            most=most,
        )
        if not members.can_be_counted:
            reason = "listed and other properties cannot be counted together"
            self.shapes.relax(shape, "minProperties", reason, lambda node: node.least.get("object"))
            self.shapes.relax(shape, "maxProperties", reason, lambda node: "object" in node.most)
            members = replace(members, least=0, most=UNLIMITED)
        return members.expression(self.lark)

    def after(self, mark: str) -> str:
        return self.lark.terminal(f"/{mark}{self._layout.after}/")

    def _quoted(self, text: str) -> str:
        return self.lark.terminal(f"{_QUOTE} {text} {_QUOTE}")

    def _bracketed(self, opening: str, body: str, closing: str) -> str:
        inside = self._layout.inside
        start, end = rf"/\{opening}{inside}/", rf"/{inside}\{closing}/"
        return f"{self.lark.terminal(start)} {body} {self.lark.terminal(end)}"


_QUOTE = quote('"')


def _multiples(kind: str, step: Fraction, allowed: Range) -> JsonSchema | None:
    """The schema with which llguidance can enforce a step, if there is one."""
    digits = f"{Decimal(step.numerator) / step.denominator:f}".replace(".", "").lstrip("0")
    exact = (allowed & _EXACT_DOUBLES).multiples(step)
    if not (exact and step.denominator <= _FINEST_STEP and _CHEAP_STEP.fullmatch(digits)):
        return None
    bounds = {"minimum": (allowed.low, exact.low), "maximum": (allowed.high, exact.high)}
    keywords = {k: float(bound) for k, (given, bound) in bounds.items() if given.is_finite()}
    schema = {"type": kind, "multipleOf": float(step), **keywords}
    return schema if try_out(f"start: %json {json.dumps(schema)}") == "fine" else None


def _less(count: int, taken: int) -> int:
    return count if count == UNLIMITED else count - taken
