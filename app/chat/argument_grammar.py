"""The grammar of one tool's arguments, in any format's syntax."""

import re

from app.chat.formats import Braced, Json, Tagged
from app.chat.grammar.errors import GrammarError
from app.chat.grammar.schema import Schema
from app.chat.grammar.shapes import Nodes, Shape
from app.chat.grammar.values import JsonGrammar
from app.chat.lark import Lark, TextGrammar, either, literal
from app.chat.specials import Specials

_KEY = r"[\w.$-]+"


def argument_grammar(
    lark: Lark, specials: Specials, schema: Schema, syntax: Json | Tagged | Braced
) -> str:
    arguments = (schema.root,)
    match syntax:
        case Tagged():
            return _TaggedGrammar(JsonGrammar(lark, schema), specials, syntax).expression(arguments)
        case Braced(mark):
            return _BracedGrammar(lark, schema, specials, mark).value(arguments)
    return JsonGrammar(lark, schema).value(arguments)


def _raw_string(json: JsonGrammar, text: TextGrammar, shape: Shape, closing: str) -> str:
    """A string without escapes, and `closing`, which `Specials` has spelt."""
    if shape.is_any_string:
        return text.through(closing.lstrip())
    return text.matching(json.unescaped.of(shape), closing)


class _TaggedGrammar:
    def __init__(self, json: JsonGrammar, specials: Specials, tags: Tagged) -> None:
        self._json = json
        self._specials = specials
        self._text = TextGrammar(json.lark, specials)
        self._tags = tags

    def expression(self, arguments: Nodes) -> str:
        json, options = self._json, []
        for shape in json.possible(arguments):
            for name in shape.keys:
                if not re.fullmatch(r'[^<>"\n]+', name):
                    raise GrammarError(f"this model's calls cannot hold the name {name!r}")
            members = json.members(shape, json.unescaped, self._parameter, "", f"/{_KEY}/")
            options.append(members or '""')
        return either(options)

    def _parameter(self, name: str, value: Nodes) -> str:
        json, tags, write = self._json, self._tags, self._text.literal
        shapes = json.shapes.of(value)
        strings = [shape for shape in shapes if "string" in shape.types]
        # Any text includes the JSON of other values, unless a tag says which kind follows.
        free = [shape for shape in strings if shape.is_any_string]
        options = [f"{write(tags.middle)} {self._string(each)}" for each in free[:1] or strings]
        if any(shape.types - {"string"} for shape in shapes) and (tags.json_middle or not free):
            other = json.union(shapes, without="string")
            options.append(f"{write(tags.json_middle or tags.middle)} {other} {write(tags.close)}")
        rest = json.lark.rule(" | ".join(options))
        return f"{write(tags.open)} {json.lark.terminal(name)} {rest}"

    def _string(self, shape: Shape) -> str:
        closing = self._specials.spell(self._tags.close)
        tag = closing.rstrip()
        string = _raw_string(self._json, self._text, shape, tag)
        return f"{string} {literal(self._specials, closing[len(tag) :])}"


class _BracedGrammar(JsonGrammar):
    def __init__(self, lark: Lark, schema: Schema, specials: Specials, mark: str) -> None:
        super().__init__(lark, schema)
        self._text = TextGrammar(lark, specials)
        self._opening = self._text.literal(mark)
        self._closing = specials.spell(mark)

    def string(self, shape: Shape) -> str:
        return f"{self._opening} {_raw_string(self, self._text, shape, self._closing)}"

    def _object(self, shape: Shape) -> str:
        if not all(re.fullmatch(_KEY, name) for name in shape.keys):
            return super()._object(shape)

        def member(name: str, value: Nodes) -> str:
            return f"{self.lark.terminal(name)} {self.after(':')} {self.value(value)}"

        return self.members(shape, self.unescaped, member, self.after(","), f"/{_KEY}/")
