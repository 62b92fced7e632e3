"""The terms in which a tool-call format is described, by `chat/formats/tools.py` or a config."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

# In a literal, this stands for an id that the model makes up.
ID = "\x01"
ID_PATTERN = "[A-Za-z0-9]{1,32}"
# In `middle`, this stands for the tool's name, which some formats write twice.
NAME = "\x02"

Call = tuple[str, Mapping[str, Any]]
Head = tuple[str, str]

# A template that prints a value without `tojson` writes these, and so its model does.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {bool: "boolean", type(None): "null", list: "array", dict: "object"}
ENTITIES = {"&": "&amp;", '"': "&quot;", "'": "&#39;", "<": "&lt;", ">": "&gt;"}
_UNTAGGED = re.compile(r"\s*\[?\s*(\{.*)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Json:
    """The arguments are a JSON object, laid out as `json.dumps` does with these options."""

    separators: tuple[str, str] | None = None
    indent: int | None = None

    def write(self, values: Mapping[str, Any]) -> str:
        return json.dumps(
            values, ensure_ascii=False, separators=self.separators, indent=self.indent
        )


@dataclass(frozen=True, slots=True)
class Tagged:
    """Each argument is `open KEY middle VALUE close`: a string as it is, anything else as JSON."""

    open: str
    middle: str
    close: str
    # Replaces `middle` before a JSON value, in a format that says which kind follows.
    # An `ID` in it is the name of the value's type.
    json_middle: str | None = None
    # What a model may put round a string that holds markup.
    guard: tuple[str, str] | None = None
    # Keys are written with XML's entities, as in `a&amp;b`.
    escapes_keys: bool = False
    # Lists and objects may be written as Python prints them.
    python_values: bool = False

    def write(self, values: Mapping[str, Any]) -> str:
        entities = str.maketrans(ENTITIES if self.escapes_keys else {})
        return "".join(
            self.open + key.translate(entities) + self._value(value) + self.close
            for key, value in values.items()
        )

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            return self.middle + value
        kind = _TYPE_NAMES.get(type(value), "number")
        return (self.json_middle or self.middle).replace(ID, kind) + dump(value)


@dataclass(frozen=True, slots=True)
class Braced:
    """Like JSON without spaces, with bare keys, and with unescaped strings between `quote`s."""

    quote: str

    def write(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return dump(value)


@dataclass(frozen=True, slots=True)
class Pythonic:
    """Keyword arguments, as in `city='Oslo', days=2`. Values are Python's literals, or JSON."""

    def write(self, values: Mapping[str, Any]) -> str:
        return ", ".join(f"{key}={dump(value)}" for key, value in values.items())


@dataclass(frozen=True, slots=True)
class Elements:
    """Nested XML named by the keys, with `<item>` in lists, and `prefix` before every tag."""

    prefix: str

    def write(self, value: Any) -> str:
        if not isinstance(value, Mapping | list):
            return value if isinstance(value, str) else dump(value)
        items = value.items() if isinstance(value, Mapping) else (("item", v) for v in value)
        return "".join(f"{self.prefix}<{k}>{self.write(v)}{self.prefix}</{k}>" for k, v in items)


Syntax = Json | Tagged | Braced | Pythonic | Elements


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """How one family of models writes tool calls. The parser and the grammar both follow it.

    Calls are written as `before CALL (between CALL)* after`, and each call as `open NAME middle
    ARGUMENTS close`.
    """

    before: str = ""
    open: str
    middle: str
    arguments: Syntax = Json()
    close: str = ""
    between: str = ""
    after: str = ""
    # Calls begin a message of their own, so they never follow text directly.
    alone: bool = False
    # A reply holds one call at most.
    single: bool = False
    # Text may follow the calls.
    text_after: bool = False

    # The other fields are variants that such a model also writes. `other_openings` replace
    # `before + open`, and each of `other_heads` replaces that and `middle` together.
    other_openings: tuple[str, ...] = ()
    other_middles: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    other_afters: tuple[str, ...] = ()
    other_heads: tuple[tuple[str, str], ...] = ()
    # What is left of `open` and `close` when the model forgets the outer tags. If that is only
    # JSON, it is a call only at the start of the answer.
    bare: tuple[str, str] | None = None
    # What may stand between any reply and its end token.
    end: str = ""
    # A tool that the model calls, without arguments, to say that it needs no tool.
    no_call: str = ""

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(opening for opening, _ in self.heads))

    @property
    def closes(self) -> tuple[str, ...]:
        return (self.close, *self.other_closes)

    @property
    def afters(self) -> tuple[str, ...]:
        return (self.after, *self.other_afters)

    @property
    def heads(self) -> tuple[Head, ...]:
        """What may stand before and after the name of the first call."""
        return (
            *self._with_middles(self.before + self.open, *self.other_openings),
            *self.other_heads,
        )

    @property
    def later_heads(self) -> tuple[Head, ...]:
        """The same for each further call, after `between`."""
        return self._with_middles(self.open) if self.before else self.heads

    @property
    def bare_heads(self) -> tuple[Head, ...]:
        return self._with_middles(self.bare[0]) if self.bare else ()

    def _with_middles(self, *openings: str) -> tuple[Head, ...]:
        return tuple(product(openings, (self.middle, *self.other_middles)))

    def literals(self) -> list[str]:
        literals = [*self.closes, self.between, *self.afters, self.end]
        literals += [part for head in self.heads for part in head]
        match self.arguments:
            case Tagged(open, middle, close, json_middle):
                literals += [open, middle, close, json_middle or ""]
            case Braced(mark) | Elements(mark):
                literals.append(mark)
        return literals

    def write(self, calls: Sequence[Call], call_id: str = "0") -> str:
        """Writes calls as the model would, for prompts and for detection."""

        def head(name: str) -> str:
            return self.open.replace(ID, call_id) + name + named(self.middle, name, call_id)

        close = self.close.replace(ID, call_id)
        written = (head(name) + self.arguments.write(values) + close for name, values in calls)
        return self.before + self.between.join(written) + self.after


def is_untagged(opening: str) -> bool:
    """Whether calls open like an ordinary list or object, so that only a name gives one away."""
    return _UNTAGGED.fullmatch(opening) is not None


def named(middle: str, name: str, call_id: str = ID) -> str:
    return middle.replace(ID, call_id).replace(NAME, name)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
