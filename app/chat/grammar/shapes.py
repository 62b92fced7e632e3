"""Expands a schema's references and unions into shapes, which have neither."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, reduce
from itertools import permutations
from operator import and_

from app.chat.grammar.errors import TOO_COMPLEX, TOO_COSTLY, GrammarError
from app.chat.grammar.lark import UNLIMITED
from app.chat.grammar.numbers import Range, common_step
from app.chat.grammar.patterns import Pattern, matchings, try_string
from app.chat.grammar.schema import NOTHING, TYPES, Node, Scalar, Schema

# A value must be valid under all of these.
Nodes = tuple[Node, ...]

_MOST_SHAPES = 4096
# How far into required properties to look for what tells two branches of a `oneOf` apart.
_EXCLUSION_DEPTH = 3
_NULL = Node(types=frozenset({"null"}))
_OVERLAP = "one value could meet two of its branches"


class Shape:
    """One form that a value may take: the restrictions of several nodes, with no unions left."""

    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        self.required = dict.fromkeys(name for node in nodes for name in node.required)
        self.patterns = [pattern for node in nodes for pattern in node.patterns]
        self.grammar = next((node.grammar for node in nodes if node.grammar), None)
        self.string_lengths = self._lengths("string")
        # `minProperties` cannot be met without unlisted properties.
        self.lists_too_few = False
        # A format only describes a string, so it gives way where the other keywords rule it out.
        formats = [pattern for node in nodes for pattern in node.format]
        if formats and self._some_string_fits([*self.patterns, *formats]):
            self.patterns += formats
        self.types = reduce(and_, (node.types for node in nodes), TYPES)
        self.types -= {kind for kind in self.types if not self._has_room_for(kind)}
        self.values = self._values()
        if self.values is not None:
            self.types = frozenset(map(type_of, self.values))

    @cached_property
    def numbers(self) -> Range:
        return reduce(and_, (node.numbers for node in self.nodes), Range())

    def step(self, kind: str) -> Fraction | None:
        """What each number of this type is a multiple of."""
        steps = [node.step for node in self.nodes if node.step]
        steps += [Fraction(1)] if kind == "integer" else []
        return common_step(steps) if steps else None

    def lengths(self, kind: str) -> tuple[int, int]:
        """A string's are stored, because `Shapes` drops those that cost too much."""
        return self.string_lengths if kind == "string" else self._lengths(kind)

    def _lengths(self, kind: str) -> tuple[int, int]:
        least = max((node.least.get(kind, 0) for node in self.nodes), default=0)
        most = min((node.most.get(kind, UNLIMITED) for node in self.nodes), default=UNLIMITED)
        return max(least, len(self.required) if kind == "object" else 0), most

    @property
    def first_item_count(self) -> int:
        return max((len(node.first_items) for node in self.nodes), default=0)

    def item(self, index: int) -> Nodes:
        found = (
            n.first_items[index] if index < len(n.first_items) else n.other_items
            for n in self.nodes
        )
        return tuple(filter(None, found))

    @property
    def _listing(self) -> list[Node]:
        return [node for node in self.nodes if node.properties and not node.is_outline]

    @cached_property
    def keys(self) -> dict[str, None]:
        """The properties that have a name, in the schema's order."""
        listed = dict.fromkeys(name for node in self._listing for name in node.properties)
        mentioned = (name for node in self.nodes for name in node.mentioned)
        return listed | self.required | dict.fromkeys(mentioned)

    @cached_property
    def key_patterns(self) -> list[Pattern]:
        """Those that the grammar enforces, which is all of the nodes' or none."""
        return list(dict.fromkeys(p for node in self.nodes for p, _ in node.pattern_properties))

    @property
    def names(self) -> Nodes:
        return tuple(node.names for node in self.nodes if node.names)

    @property
    def is_closed(self) -> bool:
        """Whether unlisted properties are barred.

        A schema that lists properties gets no others unless it asks, or a model would invent some.
        """
        return (
            bool(self._listing)
            and not any(node.other_properties for node in self.nodes)
            and not self.lists_too_few
        )

    def value_of(self, name: str) -> Nodes:
        """The nodes that the value of the property `name` must be valid under."""
        found: list[Node] = []
        for node in self.nodes:
            own = [node.properties[name]] if name in node.properties else []
            own += [value for pattern, value in node.pattern_properties if pattern.matches(name)]
            found += own or filter(None, [node.other_properties])
        return tuple(found)

    def written_value(self, name: str) -> Nodes:
        """Like `value_of`, but it also bars the names that `is_closed` rules out."""
        has_patterns = any(node.pattern_properties for node in self.nodes)
        is_barred = self.is_closed and not has_patterns and name not in self.keys
        return (NOTHING,) if is_barred else self.value_of(name)

    def unlisted_value(self, matched: tuple[Pattern, ...]) -> Nodes:
        """The nodes for an unlisted name that matches only these of `key_patterns`."""
        if not self.key_patterns and any(node.pattern_properties for node in self.nodes):
            plain = (node.other_properties for node in self.nodes if not node.pattern_properties)
            return tuple(filter(None, plain))
        if not matched and self.is_closed:
            return (NOTHING,)
        found: list[Node] = []
        for node in self.nodes:
            own = [v for p, v in node.pattern_properties if p in matched]
            found += own or filter(None, [node.other_properties])
        return tuple(found)

    @property
    def is_any_string(self) -> bool:
        is_free = self.values is None and not self.patterns and not self.grammar
        return "string" in self.types and is_free and self.lengths("string") == (0, UNLIMITED)

    @property
    def is_recursive_string(self) -> bool:
        """Whether its characters need a rule, as they cannot be one terminal."""
        return bool(self.grammar and self.grammar.is_recursive)

    def admits(self, value: Scalar) -> bool:
        if self.values is not None:
            return _identity(value) in map(_identity, self.values)
        return self._fits(value)

    def _has_room_for(self, kind: str) -> bool:
        if kind in ("integer", "number"):
            step = self.step(kind)
            return bool(self.numbers.multiples(step) if step else self.numbers)
        least, most = self.lengths(kind)
        return least <= most and (kind != "string" or self._some_string_fits(self.patterns))

    def _some_string_fits(self, patterns: list[Pattern]) -> bool:
        """If none does, a grammar that asked for one would leave the model with no next token."""
        least, most = self.string_lengths
        if len(patterns) + ((least, most) != (0, UNLIMITED)) < 2:
            return True
        return least <= most and try_string(tuple(patterns), least, most, ()) != "empty"

    def _values(self) -> list[Scalar] | None:
        lists = [node.values for node in self.nodes if node.values is not None]
        if not lists:
            return None
        shared = reduce(and_, (set(map(_identity, each)) for each in lists))
        values = {_identity(value): value for value in lists[0]}
        return [value for key, value in values.items() if key in shared and self._fits(value)]

    def _fits(self, value: Scalar) -> bool:
        kind = type_of(value)
        if kind not in self.types:
            return False
        if isinstance(value, str):
            least, most = self.lengths(kind)
            return least <= len(value) <= most and all(p.matches(value) for p in self.patterns)
        if kind in ("integer", "number"):
            number, step = Decimal(repr(value)), self.step(kind)
            return number in self.numbers and not (step and Fraction(number) % step)
        return True


def type_of(value: Scalar) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {bool: "boolean", int: "integer", str: "string"}.get(type(value), "null")


def _identity(value: Scalar) -> tuple[str, Scalar]:
    """A key for comparing values as JSON does. In Python, `True` would equal 1."""
    return type_of(value), value


class Shapes:
    """Finds the shapes of one schema's nodes. A valid value has at least one of them."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        # None while the shapes are being found.
        self._found: dict[Nodes, list[Shape] | None] = {}
        self._branches: dict[Node, list[Nodes]] = {}
        # The branches of each `oneOf` that may exclude each other only because their objects are
        # closed. A keyword outside the `oneOf` can open them.
        self._apart_if_closed: dict[Node, list[Nodes]] = {}
        self._names_barred = 0
        self._or_null: dict[Nodes, Nodes] = {}

    def of(self, nodes: Nodes) -> list[Shape]:
        if nodes not in self._found:
            self._found[nodes] = None
            shapes = [self._possible(Shape(each)) for each in self._expanded(nodes, ())]
            self._found[nodes] = [shape for shape in shapes if shape.types]
            for shape in shapes:
                self._check_still_apart(shape)
        found = self._found[nodes]
        # A node that requires itself further in is taken to be possible.
        return [Shape(())] if found is None else found

    def may_be_unset(self, shape: Shape, name: str) -> bool:
        """Whether a model may write `null` for this property, to mean that it leaves it out.

        Barred from that, it would have to invent a value, such as a limit of 0.
        """
        if not self.schema.takes_unset or name not in shape.keys or name in shape.required:
            return False
        if (kept := self.schema.kept_nulls) is None or name in kept:
            return False
        return not any(each.admits(None) for each in self.of(shape.value_of(name)))

    def writable(self, shape: Shape, name: str) -> Nodes:
        """What a model may write as the value of a listed property."""
        value = shape.value_of(name)
        if not self.may_be_unset(shape, name):
            return value
        # One node for each value, or the rules of a recursive schema would never end.
        return self._or_null.setdefault(value, (Node(any_of=[[Node(all_of=[*value]), _NULL]]),))

    def _expanded(self, nodes: Nodes, around: Nodes) -> list[Nodes]:
        """Each way to choose a branch of every union."""
        ways: list[Nodes] = [()]
        for node in nodes:
            if node in around:
                if node.is_outline:
                    continue
                raise GrammarError("a '$ref' leads to itself without passing into a value")
            inside = (*around, node)
            unions: list[list[Nodes]] = [[(each,) for each in union] for union in node.any_of]
            unions += [self._one_of(node)] if node.one_of else []
            ways = self._combined(ways, [(node,)])
            ways = self._combined(ways, self._expanded(tuple(node.all_of), inside))
            for union in unions:
                chosen = [way for branch in union for way in self._expanded(branch, inside)]
                ways = self._combined(ways, chosen)
        return ways

    def _combined(self, ways: list[Nodes], more: list[Nodes]) -> list[Nodes]:
        self.schema.deadline.check()
        if len(ways) > 1 and len(ways) * len(more) > max(_MOST_SHAPES, len(ways)):
            raise GrammarError(TOO_COMPLEX)
        return [tuple(dict.fromkeys(first + second)) for first in ways for second in more]

    def _possible(self, shape: Shape) -> Shape:
        """Takes away the types that lack a value for something that they must hold."""
        if "object" in shape.types and not all(self.can_hold(shape, n) for n in shape.required):
            shape.types -= {"object"}
        shape.lists_too_few = self._lists_too_few(shape)
        # As listed properties, these cannot repeat.
        if shape.names and not shape.is_closed:
            names = (name for each in self.of(shape.names) for name in each.values or ())
            shape.keys |= dict.fromkeys(name for name in names if isinstance(name, str))
        if self._lists_too_few(shape) and not self._can_hold_unlisted(shape):
            shape.types -= {"object"}
        needed = min(shape.lengths("array")[0], shape.first_item_count + 1)
        if "array" in shape.types and not all(self.of(shape.item(n)) for n in range(needed)):
            shape.types -= {"array"}
        if "string" in shape.types and shape.values is None:
            self.relax(shape, "format", None, lambda node: set(node.format) - set(shape.patterns))
            self._relax_costly_string(shape)
        if "object" in shape.types and shape.key_patterns:
            self._relax_costly_names(shape)
        return shape

    def relax(
        self, shape: Shape, keyword: str, why: str | None, has: Callable[[Node], object]
    ) -> None:
        for node in filter(has, shape.nodes):
            self.schema.relax(node, keyword, why)

    def _relax_costly_string(self, shape: Shape) -> None:
        """Keeps each of a string's conditions that llguidance can follow beside those before it."""
        least, most = shape.string_lengths
        # A format is cheap by itself.
        is_format = any(list(node.format) == shape.patterns for node in shape.nodes)
        if is_format and (least, most) == (0, UNLIMITED):
            return
        if not self._is_costly(shape.patterns, least, most):
            return
        kept: list[Pattern] = []
        for each in shape.patterns:
            if not self._is_costly([*kept, each], 0, UNLIMITED):
                kept.append(each)
        if len(kept) > 1 and try_string(tuple(kept), 0, UNLIMITED, ()) == "empty":
            shape.types -= {"string"}
            return
        dropped = set(shape.patterns).difference(kept)
        self.relax(shape, "pattern", TOO_COSTLY, lambda node: dropped.intersection(node.patterns))
        self.relax(shape, "format", TOO_COSTLY, lambda node: dropped.intersection(node.format))
        if self._is_costly(kept, least, UNLIMITED):
            least = 0
            self.relax(shape, "minLength", TOO_COSTLY, lambda node: node.least.get("string"))
        if self._is_costly(kept, least, most):
            most = UNLIMITED
            self.relax(shape, "maxLength", TOO_COSTLY, lambda node: "string" in node.most)
        shape.patterns, shape.string_lengths = kept, (least, most)

    def _relax_costly_names(self, shape: Shape) -> None:
        keys = tuple(shape.key_patterns)
        if any(self._is_costly(n.patterns, *n.string_lengths, keys) for n in self.of(shape.names)):
            shape.key_patterns = []
            self.relax(shape, "patternProperties", TOO_COSTLY, lambda n: n.pattern_properties)
            self.relax(
                shape,
                "additionalProperties",
                None,
                lambda n: n.pattern_properties and n.other_properties,
            )

    def _is_costly(
        self, patterns: list[Pattern], least: int, most: int, keys: tuple[Pattern, ...] = ()
    ) -> bool:
        self.schema.deadline.check()
        return bool(patterns or keys) and try_string(tuple(patterns), least, most, keys) == "costly"

    def _lists_too_few(self, shape: Shape) -> bool:
        least = shape.lengths("object")[0] if "object" in shape.types else 0
        return least > len(shape.required) and least > sum(
            self.can_hold(shape, n) for n in shape.keys
        )

    def _can_hold_unlisted(self, shape: Shape) -> bool:
        values = map(shape.unlisted_value, matchings(shape.key_patterns))
        return bool(self.unlisted_names(shape)) and any(map(self.of, values))

    def can_hold(self, shape: Shape, name: str) -> bool:
        is_named_well = not shape.names or any(each.admits(name) for each in self.of(shape.names))
        return is_named_well and bool(self.of(shape.value_of(name)))

    def unlisted_names(self, shape: Shape) -> list[Shape]:
        """The shapes of `propertyNames` that leave a name which is not listed."""
        return [
            each
            for each in self.of(shape.names)
            if "string" in each.types
            and (each.values is None or any(name not in shape.keys for name in each.values))
        ]

    def _one_of(self, node: Node) -> list[Nodes]:
        """Branches of which no value meets two, so that they can be a plain union."""
        if node not in self._branches:
            plain = self._branches[node] = [(branch,) for branch in node.one_of]
            for tag in self._tags(node):
                tagged = [(*branch, Node(required=[tag])) for branch in plain] if tag else plain
                # The node's own keywords hold in every branch. A copy keeps out its unions.
                own = Node(types=node.types, required=node.required, properties=node.properties)
                branches, barred = [(own, *branch) for branch in tagged], self._names_barred
                if self._are_exclusive(branches, tag):
                    self._branches[node] = tagged
                    if self._names_barred > barred:
                        self._apart_if_closed[node] = branches
                    break
            else:
                self.schema.relax(node, "oneOf", _OVERLAP)
        return self._branches[node]

    def _check_still_apart(self, shape: Shape) -> None:
        for node in shape.nodes:
            others = (b for b in self._apart_if_closed.get(node, ()) if b[1] not in shape.nodes)
            if not all(self._excludes([shape], other, _EXCLUSION_DEPTH) for other in others):
                self.schema.relax(node, "oneOf", _OVERLAP)

    def _tags(self, node: Node) -> Iterator[str | None]:
        """Properties that might tell the branches apart if they were required.

        A tag that has a default is usually optional. None stands for requiring nothing.
        """
        yield from filter(None, [node.tag])
        yield None
        for shape in self.of((node.one_of[0],)):
            for name in shape.keys:
                values = self.of(shape.value_of(name))
                if values and all(each.values for each in values):
                    yield name

    def _are_exclusive(self, branches: list[Nodes], tag: str | None) -> bool:
        # Hundreds of constants are common, and too many to compare in pairs.
        shapes = [shape for branch in branches for shape in self.of(branch)]
        if tag and all(shape.types == {"object"} for shape in shapes):
            shapes = [each for shape in shapes for each in self.of(shape.value_of(tag))]
        values = [_identity(value) for shape in shapes for value in shape.values or ()]
        if all(shape.values for shape in shapes) and len(set(values)) == len(values):
            return True
        pairs = permutations(branches, 2)
        return all(self._excludes(self.of(one), other, _EXCLUSION_DEPTH) for one, other in pairs)

    def _excludes(self, written: list[Shape], other: Nodes, depth: int) -> bool:
        """Whether what the grammar allows for `written` is sure to be invalid under `other`."""
        self.schema.deadline.check()
        return all(
            self._differ(shape, rival, kind, depth)
            for shape in written
            for rival in self.of(other)
            for kind in shape.types & rival.types
        )

    def _differ(self, shape: Shape, rival: Shape, kind: str, depth: int) -> bool:
        if shape.values is not None or rival.values is not None:
            values = shape.values or rival.values or []
            return not any(
                shape.admits(v) and rival.admits(v) for v in values if type_of(v) == kind
            )
        if not Shape(shape.nodes + rival.nodes).types & {kind}:
            return True
        if kind != "object" or depth == 0:
            return False
        for name in shape.required | rival.required:
            if self._excludes(self.of(shape.written_value(name)), rival.value_of(name), depth - 1):
                self._names_barred += name not in shape.keys
                return True
        return False
