"""The grammar of one tool's arguments, in any format's syntax."""

import re
from collections.abc import Mapping
from typing import Any

from app.chat import schemas
from app.chat.formats import Braced, Json, Tagged
from app.chat.lark import GrammarError, Lark, TextGrammar, either, literal, quote
from app.chat.specials import Specials
from app.core.requests import JsonSchema

_KEY = r"[\w.$-]+"


class ArgumentGrammar:
    """A value that the format's own syntax cannot constrain is written as JSON instead."""

    def __init__(self, lark: Lark, specials: Specials, schema: JsonSchema, *, strict: bool) -> None:
        self._lark = lark
        self._specials = specials
        self._text = TextGrammar(lark, specials)
        self._schema = schema
        self._strict = strict

    def expression(self, syntax: Json | Tagged | Braced) -> str:
        match syntax:
            case Tagged():
                return self._tagged(syntax)
            case Braced(mark):
                return self._braced(self._schema, mark)
        return self._json(self._schema)

    def _json(self, schema: Any) -> str:
        if schema is not self._schema:
            schema = schemas.standalone(schema, self._schema)
        return self._lark.json(schema, lenient=not self._strict)

    def _tagged(self, tags: Tagged) -> str:
        schema = self._schema
        if schemas.is_record(schema) and not schemas.is_map(schema):
            return " ".join(
                self._tagged_parameter(tags, key, value)
                + ("" if key in schemas.required(schema) else "?")
                for key, value in schemas.properties(schema).items()
            )
        if self._strict and not schemas.free_types(schema):
            names = ", ".join(sorted(schemas.keywords(schema) - {"type"}))
            raise GrammarError(f"this model's calls take a plain list of parameters, not: {names}")
        return self._any_tagged(tags)

    def _any_tagged(self, tags: Tagged) -> str:
        opening = f"{self._text.literal(tags.open)} /{_KEY}/"
        values = [f"{self._text.literal(tags.middle)} {self._raw_value(tags)}"]
        if tags.json_middle:
            closing = self._text.literal(tags.close)
            values.append(f"{self._text.literal(tags.json_middle)} {self._json({})} {closing}")
        return f"({opening} {either(values)})*"

    def _tagged_parameter(self, tags: Tagged, key: str, schema: Any) -> str:
        if not re.fullmatch(r'[^<>"\n]+', key):
            raise GrammarError(f"this model's calls cannot hold the parameter name {key!r}")
        types, closing = schemas.free_types(schema), self._text.literal(tags.close)
        as_text = self._named(tags.open, key, tags.middle)
        as_json = self._named(tags.open, key, tags.json_middle or tags.middle)
        options = []
        if choices := schemas.string_choices(schema):
            options.append(f"{as_text} {either(map(quote, choices))} {closing}")
        elif "string" in types:
            options.append(f"{as_text} {self._raw_value(tags)}")
        if not options or (tags.json_middle and types - {"string"}):
            options.append(f"{as_json} {self._json(schema)} {closing}")
        return self._lark.rule(" | ".join(options))

    def _named(self, before: str, name: str, after: str) -> str:
        spell = self._specials.spell
        return literal(self._specials, spell(before) + name + spell(after))

    def _raw_value(self, tags: Tagged) -> str:
        closing = self._specials.spell(tags.close).lstrip()
        tag = closing.rstrip()
        return f"{self._text.through(tag)} {literal(self._specials, closing[len(tag) :])}"

    def _braced(self, schema: Any, mark: str) -> str:
        opening = self._text.literal(mark)
        types = schemas.free_types(schema)
        if choices := schemas.string_choices(schema):
            return f"{opening} {either(map(quote, choices))} {opening}"
        if types:
            return self._any_braced(types, mark)
        if schemas.is_record(schema) and _has_only_plain_keys(schema):
            return self._braced_record(schema, mark)
        if _is_plain_array(schema):
            item = self._lark.rule(self._braced(schema["items"], mark))
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(schema)

    def _any_braced(self, types: frozenset[str], mark: str) -> str:
        member = f"/{_KEY}:/ braced_value"
        text = self._text.through(self._specials.spell(mark))
        own = {
            "string": f"{self._text.literal(mark)} {text}",
            "array": '"[" (braced_value ("," braced_value)*)? "]"',
            "object": f'"{{" ({member} ("," {member})*)? "}}"',
        }
        scalar = self._lark.json({"type": ["number", "boolean", "null"]})
        self._lark.include([f"braced_value: {either([*own.values(), scalar])}"])
        return either(own.get(name) or self._json({"type": name}) for name in sorted(types))

    def _braced_record(self, schema: JsonSchema, mark: str) -> str:
        """Keys come sorted, as the template writes them."""
        # Two ways to go on from each key: with nothing written yet, and after another member.
        first, later = '"}"', '"}"'
        for key, value in sorted(schemas.properties(schema).items(), reverse=True):
            member = self._lark.rule(f"{quote(key + ':')} {self._braced(value, mark)} {later}")
            optional = key not in schemas.required(schema)
            first = self._lark.rule(f"{member} | {first}") if optional else member
            later = self._lark.rule(f'"," {member}' + (f" | {later}" if optional else ""))
        return f'"{{" {first}'


def _has_only_plain_keys(schema: JsonSchema) -> bool:
    keys = schemas.properties(schema)
    return not schemas.is_map(schema) and all(re.fullmatch(_KEY, key) for key in keys)


def _is_plain_array(schema: Any) -> bool:
    return (
        isinstance(schema, Mapping)
        and schemas.keywords(schema) == {"type", "items"}
        and schema["type"] == "array"
    )
