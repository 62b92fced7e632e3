"""Reads a JSON schema into nodes that hold only what a grammar can enforce.

A keyword that cannot be enforced, or is malformed, is left out alone, and its name is kept. In
a strict schema it is an error instead.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from app.chat.grammar.errors import Deadline, GrammarError
from app.chat.grammar.input_grammar import InputGrammar
from app.chat.grammar.lark import UNLIMITED
from app.chat.grammar.numbers import Range
from app.chat.grammar.patterns import Pattern
from app.chat.grammar.string_formats import ENFORCED, UNENFORCEABLE, format_patterns
from app.core.requests import JsonSchema, Tool

if TYPE_CHECKING:
    from referencing._core import Resolver

# "number" stands here for the numbers that are not integers.
TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

Scalar = bool | int | float | str | None
_Subschema = bool | dict[str, Any]
_Subschemas = Annotated[list[_Subschema], msgspec.Meta(min_length=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_COUNTS = {"Length": "string", "Items": "array", "Properties": "object"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_DYNAMIC = ("$dynamicRef", "$recursiveRef")
_CONDITIONAL = ("if", "then", "else")
_DEPENDENT = ("dependencies", "dependentRequired", "dependentSchemas")
_UNIONS = ("allOf", "anyOf", "oneOf")
# The keywords that can add to the evaluated properties or items.
_APPLICATORS = (*_UNIONS, "$ref", *_DYNAMIC, "if", "dependencies", "dependentSchemas")
_OPENING = ("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties")
_NEVER_ENFORCED = {*_UNEVALUATED, *_DYNAMIC, *_CONDITIONAL, *_DEPENDENT, "contains"}
_UNSUPPORTED = "no grammar can express it"
_LONGEST_NAME = 64


@dataclass(eq=False)
class Node:
    """One subschema's own restrictions."""

    # The names of the properties that lead here.
    path: str = ""
    types: frozenset[str] = TYPES
    values: list[Scalar] | None = None
    numbers: Range = field(default_factory=Range)
    step: Fraction | None = None
    # The least and the greatest length of a value, by its type.
    least: dict[str, int] = field(default_factory=dict)
    most: dict[str, int] = field(default_factory=dict)
    patterns: list[Pattern] = field(default_factory=list)
    format: tuple[Pattern, ...] = ()
    grammar: InputGrammar | None = None
    first_items: list["Node"] = field(default_factory=list)
    other_items: "Node | None" = None
    unique: bool = False
    properties: dict[str, "Node"] = field(default_factory=dict)
    pattern_properties: list[tuple[Pattern, "Node"]] = field(default_factory=list)
    other_properties: "Node | None" = None
    names: "Node | None" = None
    required: list[str] = field(default_factory=list)
    # Names that are not listed here, but that a branch or a relaxed keyword speaks of.
    mentioned: list[str] = field(default_factory=list)
    all_of: list["Node"] = field(default_factory=list)
    # A value is valid under one or more nodes of each list.
    any_of: list[list["Node"]] = field(default_factory=list)
    one_of: list["Node"] = field(default_factory=list)
    # The property that tells the nodes of `one_of` apart, as OpenAPI and pydantic name it.
    tag: str | None = None
    # An outline stands for a relaxed keyword, and restricts nothing. Objects take only the
    # properties that are listed, so it lists those that the keyword could ask for, at every depth.
    is_outline: bool = False

    @property
    def children(self) -> list["Node"]:
        """The nodes for its value as a whole, and for the values inside that."""
        found = [*self.all_of, *self.one_of, *(each for union in self.any_of for each in union)]
        found += [*self.properties.values(), *(value for _, value in self.pattern_properties)]
        return [*found, *self.first_items, *filter(None, [self.other_items, self.other_properties])]

    @cached_property
    def may_be_null(self) -> bool:
        """It errs towards true. Ask only once the schema has been read."""
        if "null" not in self.types or (self.values is not None and None not in self.values):
            return False
        unions = [*([each] for each in self.all_of), *self.any_of, *filter(None, [self.one_of])]
        return all(any(each.may_be_null for each in union) for union in unions)


ANY = Node()
NOTHING = Node(types=frozenset())
# The outline of a keyword that could ask for any property.
_OPEN = Node(is_outline=True)
_OPEN.other_properties = _OPEN.other_items = _OPEN


class Schema:
    """A parsed JSON schema: its root `Node`, and the keywords that had to be left unenforced."""

    def __init__(self, contents: JsonSchema, name: str, deadline: Deadline, *, strict: bool):
        self.deadline = deadline
        # The keywords that are not enforced, such as `send.to.pattern`.
        self.relaxed: dict[str, None] = {}
        # Whether `null` may stand for an optional property that is left out, as in a tool's call.
        self.takes_unset = False
        self._strict = strict
        self._nodes: dict[tuple[int, bool], Node] = {}
        # A queue, since references may nest deeper than the stack allows.
        self._unread: list[_NodeBuilder] = []
        base = uri.partition("#")[0] if isinstance(uri := contents.get("$id"), str) else ""
        resolver: Resolver[Any] = Registry().with_resource(base, _resource(contents)).resolver(base)
        self.root = self.node(contents, name, resolver, is_referenced=True)
        while self._unread:
            deadline.check()
            self._unread.pop().read()

    @cached_property
    def kept_nulls(self) -> set[str] | None:
        """The names that some object may need as `null`. None means that any name could be one.

        The parser does not know which branch of a union a model has chosen, so it can drop a null
        only if that is safe in every object of the schema.
        """
        names, unread, seen = set[str](), [self.root], {self.root}
        while unread:
            self.deadline.check()
            node = unread.pop()
            if node.least.get("object", 0) > len(node.required):
                return None
            names.update(name for name in node.required if name not in node.properties)
            names.update(name for name, value in node.properties.items() if value.may_be_null)
            unread += (inner := {each for each in node.children if not each.is_outline} - seen)
            seen |= inner
        return names

    def relax(self, node: Node, keyword: str, reason: str | None) -> None:
        """Notes that a keyword is not enforced. Given a reason, a strict schema raises instead."""
        name = f"{node.path}.{keyword}".lstrip(".")
        if self._strict and reason:
            raise GrammarError(
                f"in '{name}', {reason}. Remove '{keyword}', or set 'strict' to false."
            )
        self.relaxed[name[-_LONGEST_NAME:]] = None

    def node(
        self,
        contents: Any,
        path: str,
        resolver: "Resolver[Any]",
        *,
        is_referenced: bool = False,
        is_outline: bool = False,
    ) -> Node:
        if is_outline and not isinstance(contents, Mapping):
            return ANY
        if isinstance(contents, bool):
            return ANY if contents else NOTHING
        if not isinstance(contents, Mapping):
            self.relax(Node(path), "type", "a schema must be an object")
            return ANY
        key = id(contents), is_outline
        if key not in self._nodes:
            node = self._nodes[key] = Node(path, is_outline=is_outline)
            if isinstance(contents.get("$id"), str) and not is_referenced:
                resolver = resolver.in_subresource(_resource(contents))
            self._unread.append(_NodeBuilder(self, node, contents, resolver))
        return self._nodes[key]


def _resource(contents: JsonSchema) -> Any:
    return DRAFT202012.create_resource(contents)


@dataclass
class _NodeBuilder:
    """Fills in one node. Every draft's keywords count, whichever one `$schema` names."""

    schema: Schema
    node: Node
    contents: JsonSchema
    resolver: "Resolver[Any]"

    def read(self) -> None:
        # Some clients send null for each keyword that is not set.
        self.contents = {k: v for k, v in self.contents.items() if v is not None or k == "const"}
        for keyword, value in self.contents.items():
            if self.node.is_outline:
                self._outline(self.node, keyword, value)
                continue
            try:
                self._keyword(self._equivalent(keyword), value)
            except (GrammarError, msgspec.ValidationError) as error:
                self.schema.deadline.check()
                self.schema.relax(self.node, keyword, str(error))
                if keyword in ("$ref", "patternProperties"):
                    self.node.all_of.append(_OPEN)

    def _equivalent(self, keyword: str) -> str:
        """The plain keyword for the unevaluated members, unless another can evaluate more."""
        present = self.contents.keys()
        if keyword not in _UNEVALUATED or present & _APPLICATORS:
            return keyword
        if keyword == "unevaluatedProperties":
            plain = "additionalProperties"
        else:
            plain = "additionalItems" if isinstance(self.contents.get("items"), list) else "items"
            plain = keyword if "contains" in present and plain not in present else plain
        return "" if plain in present and plain != keyword else plain

    def _keyword(self, keyword: str, value: Any) -> None:
        node = self.node
        match keyword:
            case "type":
                node.types &= _types(value)
            case "const":
                node.all_of.append(_constant(value))
            case "enum":
                values = msgspec.convert(value, Annotated[list[Any], msgspec.Meta(min_length=1)])
                scalars = [each for each in values if isinstance(each, Scalar)]
                others = [_constant(each) for each in values if not isinstance(each, Scalar)]
                node.any_of.append([Node(values=scalars), *others])
            case "$ref":
                node.all_of.append(self._referenced(msgspec.convert(value, str)))
            case "allOf":
                node.all_of += self._children(value)
            case "anyOf":
                node.any_of.append(self._children(value))
                # A value may meet several branches at once.
                node.mentioned += _names([b for b in value if _is_open(b)])
            case "oneOf":
                node.one_of = self._children(value)
            case "discriminator" if isinstance(value, Mapping):
                node.tag = tag if isinstance(tag := value.get("propertyName"), str) else None
            case "not":
                node.types -= _negated_types(value)
            case _ if keyword[:3] in ("min", "max") and keyword[3:] in _COUNTS:
                counts = node.least if keyword[:3] == "min" else node.most
                count = msgspec.convert(value, _Count, strict=False)
                counts[_COUNTS[keyword[3:]]] = min(count, UNLIMITED)
            case _:
                self._number_keyword(keyword, value)
                self._string_keyword(keyword, value)
                self._array_keyword(keyword, value)
                self._object_keyword(keyword, value)
                self._unsupported_keyword(keyword, value)

    def _number_keyword(self, keyword: str, value: Any) -> None:
        # In draft 4 an exclusive bound is a flag on the inclusive one.
        if keyword in _BOUNDS and not isinstance(value, bool):
            is_exclusive = keyword.startswith("exclusive") or (
                self.contents.get(f"exclusive{keyword.title()}") is True
            )
            bound = _decimal(value)
            self.node.numbers &= (
                Range(low=bound, excludes_low=is_exclusive)
                if keyword.endswith("inimum")
                else Range(high=bound, excludes_high=is_exclusive)
            )
        elif keyword == "multipleOf":
            step = Fraction(_decimal(value))
            if step <= 0:
                raise GrammarError("it must be positive")
            self.node.step = step

    def _string_keyword(self, keyword: str, value: Any) -> None:
        if keyword == "pattern":
            self.node.patterns.append(Pattern(msgspec.convert(value, str), self.schema.deadline))
        elif keyword == "format" and isinstance(value, str):
            if value in UNENFORCEABLE:
                # JSON Schema does not require that a format is checked, so strict allows this.
                self.schema.relax(self.node, keyword, None)
            self.node.format = format_patterns(value) if value in ENFORCED else ()

    def _array_keyword(self, keyword: str, value: Any) -> None:
        node = self.node
        is_tuple = isinstance(self.contents.get("items"), list)
        if keyword == "prefixItems" or (keyword == "items" and is_tuple):
            node.first_items = self._children(value) if value != [] else []
        elif keyword == ("additionalItems" if is_tuple else "items"):
            node.other_items = self._child(value)
        elif keyword == "uniqueItems":
            node.unique = msgspec.convert(value, bool)

    def _object_keyword(self, keyword: str, value: Any) -> None:
        node = self.node
        match keyword:
            # PHP encodes an empty object as an empty list.
            case "properties" if value != []:
                for name, each in msgspec.convert(value, dict[str, Any]).items():
                    path = f"{node.path}.{name}"[-_LONGEST_NAME:]
                    node.properties[name] = self.schema.node(each, path, self.resolver)
            case "patternProperties":
                listed = msgspec.convert(value, dict[str, Any]).items()
                try:
                    node.pattern_properties = [
                        (Pattern(source, self.schema.deadline), self._child(each))
                        for source, each in listed
                    ]
                except GrammarError:
                    # Which names are "additional" is then unknown.
                    node.other_properties = ANY
                    for other in "additionalProperties", "unevaluatedProperties":
                        if self.contents.get(other, True) not in (True, {}):
                            self.schema.relax(node, other, None)
                    raise
            case "additionalProperties":
                node.other_properties = node.other_properties or self._child(value)
            case "propertyNames":
                node.names = self._child(value)
            case "required" if value is not False:
                node.required = msgspec.convert(value, list[str])

    def _unsupported_keyword(self, keyword: str, value: Any) -> None:
        if keyword not in _NEVER_ENFORCED:
            return
        self.node.all_of.append(outline := Node(is_outline=True))
        self._outline(outline, keyword, value)
        if keyword in _CONDITIONAL:
            restricts = keyword == "if" and bool({"then", "else"} & self.contents.keys())
        else:
            restricts = keyword == "contains" or value not in (True, {})
        if restricts:
            raise GrammarError(_UNSUPPORTED)

    def _outline(self, node: Node, keyword: str, value: Any) -> None:
        """Adds a keyword to an outline. What is malformed adds nothing."""

        def outline(contents: Any) -> Node:
            return self.schema.node(contents, "", self.resolver, is_outline=True)

        named = value if isinstance(value, Mapping) else {}
        listed = value if isinstance(value, list) else [value]
        if keyword == "$ref":
            try:
                node.all_of.append(self._referenced(str(value), is_outline=True))
            except GrammarError:
                node.all_of.append(_OPEN)
        elif keyword in (*_UNIONS, *_CONDITIONAL):
            node.all_of += map(outline, listed)
        elif keyword in ("const", "enum"):
            node.all_of += [_OPEN] if any(not isinstance(each, Scalar) for each in listed) else []
        elif keyword in _DEPENDENT:
            node.mentioned += [*named, *_names(list(named.values()))]
            node.all_of += map(outline, named.values())
        elif keyword == "required":
            node.mentioned += _names(listed)
        elif keyword == "properties":
            node.mentioned += named
            node.properties = {name: outline(each) for name, each in named.items()}
        elif keyword in ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"):
            items = Node(all_of=list(map(outline, listed)))
            node.all_of.append(Node(other_items=items))
        elif keyword in (*_DYNAMIC, *_OPENING) and value is not False:
            node.all_of.append(_OPEN)

    def _child(self, contents: Any) -> Node:
        msgspec.convert(contents, _Subschema)
        return self.schema.node(contents, self.node.path, self.resolver)

    def _children(self, contents: Any) -> list[Node]:
        msgspec.convert(contents, _Subschemas)
        return [self._child(each) for each in contents]

    def _referenced(self, reference: str, *, is_outline: bool = False) -> Node:
        try:
            found = self.resolver.lookup(reference)
        # The last three come from searching a schema that is malformed elsewhere.
        except (Unresolvable, AttributeError, TypeError, ValueError):
            raise GrammarError(f"`{reference[:80]}` is not in this schema") from None
        return self.schema.node(
            found.contents,
            self.node.path,
            found.resolver,
            is_referenced=True,
            is_outline=is_outline,
        )


def _is_open(contents: Any) -> bool:
    return isinstance(contents, Mapping) and "additionalProperties" not in contents


def _names(part: Any) -> list[str]:
    """The property names in a list of names, or in subschemas that apply to the same object."""
    if isinstance(part, list):
        return [name for each in part for name in _names(each)]
    if not isinstance(part, Mapping):
        return [part] if isinstance(part, str) else []
    listed = part.get("properties")
    inner = [part.get(k) for k in ("required", "allOf", "anyOf", "oneOf", "if", "then", "else")]
    return [*(listed if isinstance(listed, Mapping) else ()), *_names(inner)]


def _types(value: Any) -> frozenset[str]:
    listed = msgspec.convert([value] if isinstance(value, str) else value, list[str])
    # Gemini's SDKs write these in capitals.
    names = frozenset(name.lower() for name in listed)
    if not names or names - TYPES:
        raise GrammarError(f"the types are: {', '.join(sorted(TYPES))}")
    return names | {"integer"} if "number" in names else names


def _negated_types(value: Any) -> frozenset[str]:
    if isinstance(value, bool) or value == {}:
        return frozenset() if value is False else TYPES
    if not isinstance(value, Mapping) or set(value) != {"type"}:
        raise GrammarError(_UNSUPPORTED)
    types = _types(value["type"])
    if "integer" in types and "number" not in types:
        raise GrammarError(_UNSUPPORTED)
    return types


def _decimal(value: Any) -> Decimal:
    number = msgspec.convert(value, int | float, strict=False)
    if not abs(number) <= sys.float_info.max:
        raise GrammarError("it is too large")
    return Decimal(repr(number))


def _constant(value: Any) -> Node:
    if isinstance(value, Mapping):
        return Node(
            types=frozenset({"object"}),
            properties={name: _constant(each) for name, each in value.items()},
            other_properties=NOTHING,
            required=list(value),
        )
    if isinstance(value, list):
        return Node(
            types=frozenset({"array"}),
            first_items=[_constant(each) for each in value],
            other_items=NOTHING,
            least={"array": len(value)},
        )
    return Node(values=[value])


def parameters_of(tool: Tool, deadline: Deadline) -> Schema:
    """The schema of a tool's arguments, as its grammar and its parser both read it."""
    contents = tool.parameters or {"properties": {}}
    schema = Schema(contents, tool.name, deadline, strict=tool.strict)
    schema.takes_unset = True
    # A copy, since what holds for the arguments does not hold for a value that refers to "#".
    root = schema.root = replace(schema.root, types=schema.root.types & {"object"})
    if not root.types:
        raise GrammarError("its 'type' must be 'object'")
    # Elsewhere an empty `properties` is a map, but here it is a function without parameters.
    wants_more = (
        root.required or root.least or root.names or root.all_of or root.any_of or root.one_of
    )
    if contents.get("properties") in ({}, []) and not wants_more:
        root.other_properties = root.other_properties or NOTHING
    return schema
