"""The grammar of one tool's arguments, in any format's syntax."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from app.chat.formats.spec import STAND_IN, Specials
from app.chat.grammar.characters import as_attribute, as_python
from app.chat.grammar.errors import GrammarError
from app.chat.grammar.lark import (
    AFTER_NUMBER,
    ANY_TEXT,
    UNLIMITED,
    Lark,
    either,
    is_terminal,
    quote,
)
from app.chat.grammar.schema import Scalar, Schema
from app.chat.grammar.shapes import Nodes, Shape
from app.chat.grammar.strings import Strings
from app.chat.grammar.text import ANY_SPACE, SPACE, TextGrammar
from app.chat.grammar.values import JsonGrammar
from app.core.call_syntax import ENTITIES, Braced, Elements, Pythonic, Tagged, ToolFormat, dump

# The names that each syntax can hold without quotes, and that its reader can find the end of.
_TAG_NAME = r'[^<>"\n]+'
_BRACED_NAME = r'[^:{}\[\]"<,\s]([^:{}"<\n]*[^:{}"<\s])?'
_ESCAPED = str.maketrans(ENTITIES)
_KEYWORD = r"[^=,()\s]+"
_ELEMENT_NAME = r"[^\x2f<>\n][^<>\n]*"
# What a value of each type starts with, in JSON or in Python, for a class of characters.
_INITIALS = {
    "string": "\"'",
    "integer": r"0-9\-",
    "number": r"0-9\-",
    "boolean": "tfTF",
    "null": "nN",
    "array": r"\[",
    "object": "{",
}


def argument_grammar(lark: Lark, specials: Specials, schema: Schema, form: ToolFormat) -> str:
    arguments = (schema.root,)
    match form.arguments:
        case Tagged() as tags:
            json = (_PythonicGrammar if tags.python_values else JsonGrammar)(lark, schema)
            return _TaggedGrammar(json, specials, tags, form.close).expression(arguments)
        case Braced(mark):
            return _BracedGrammar(lark, schema, specials, mark).value(arguments)
        case Pythonic():
            return _PythonicGrammar(lark, schema).expression(arguments)
        case Elements(prefix):
            return _ElementGrammar(lark, schema, specials, prefix).expression(arguments)
    return JsonGrammar(lark, schema).value(arguments)


def _parameters(
    json: JsonGrammar,
    arguments: Nodes,
    write: Callable[[str, Nodes], str],
    *,
    names: str,
    separator: str = "",
    spelling: Strings | None = None,
) -> str:
    """Arguments with bare names and no brackets. `names` are those that the syntax can hold."""
    options = []
    for shape in json.possible(arguments):
        for name in shape.keys:
            if not re.fullmatch(names, name.translate(_ESCAPED) if spelling else name):
                raise GrammarError(f"this model's calls cannot hold the name {name!r}")
        members = json.members(shape, spelling or json.unescaped, write, separator, f"/{names}/")
        options.append(members or '""')
    return either(options)


def _raw_string(
    json: JsonGrammar, text: TextGrammar, shape: Shape, closing: str, unless: str = ""
) -> str:
    """A string without escapes, and `closing`, which `Specials` has spelt."""
    if shape.is_any_string:
        return text.through(closing.lstrip())
    if shape.is_recursive_string:
        return f"{json.unescaped.of(shape)} {text.by_character(closing)}"
    return text.matching(json.unescaped.of(shape), closing, unless=unless)


class _TaggedGrammar:
    def __init__(self, json: JsonGrammar, specials: Specials, tags: Tagged, close: str) -> None:
        """`close` ends the call."""
        self._json = json
        self._spell = specials.spell
        self._text = TextGrammar(json.lark, specials)
        self._tags = tags
        self._any_text = ""
        self._following = [self._spell(tags.open), self._spell(close.split()[0])]

    def expression(self, arguments: Nodes) -> str:
        json = self._json
        spelling = Strings(json.lark, as_attribute) if self._tags.escapes_keys else None
        return _parameters(json, arguments, self._parameter, names=_TAG_NAME, spelling=spelling)

    def _parameter(self, name: str, value: Nodes) -> str:
        json, tags = self._json, self._tags
        shapes = json.shapes.of(value)
        strings = [shape for shape in shapes if "string" in shape.types]
        # Any text includes the JSON of other values, unless a tag says which kind follows.
        free = [shape for shape in strings if shape.is_any_string]
        texts = [self._string(shape, shapes) for shape in free[:1] or strings]
        options = [f"{self._middle(tags.middle)} {text}" for text in texts]
        if any(shape.types - {"string"} for shape in shapes) and (tags.json_middle or not free):
            constants = [v for v in (True, False, None) if any(s.admits(v) for s in shapes)]
            words = [quote(spell(each)) for each in constants for spell in (dump, repr)]
            other = either([json.union(shapes, without="string"), *words])
            middle, close = tags.json_middle or tags.middle, self._text.literal(tags.close.strip())
            options.append(f"{self._middle(middle)} {other} {SPACE}? {close}")
            if words and strings and not tags.json_middle:
                # The lexer reads on past a word that could start a string, and never goes back.
                word = self._text.matching(either(words), self._spell(tags.close).rstrip())
                options.append(f"{self._middle(middle)} {word}")
        rest = json.lark.rule(" | ".join(options))
        return f"{SPACE}? {self._text.literal(tags.open)} {json.lark.terminal(name)} {rest}"

    def _middle(self, middle: str) -> str:
        """Whitespace at its end is exact, since any more would be a part of the value."""
        tags = middle.rstrip()
        return f"{self._text.loose(self._spell(tags))} {self._text.exact(middle[len(tags) :])}"

    def _string(self, shape: Shape, union: list[Shape]) -> str:
        closing = self._spell(self._tags.close)
        if shape.is_any_string and closing != closing.strip() and not STAND_IN.search(closing):
            self._any_text = self._any_text or self._text_with_tags(closing)
            return self._any_text
        rivals = list(self._rival_starts(union)) if self._shadows_json(shape) else []
        unless = either(rivals) if rivals else ""
        return _raw_string(self._json, self._text, shape, closing.rstrip(), unless)

    def _shadows_json(self, string: Shape) -> bool:
        """Whether it can take the start of another type's JSON, and then refuse the rest."""
        least, most = string.lengths("string")
        is_limited = bool(string.patterns or string.grammar) or least > 1 or most != UNLIMITED
        return is_limited and string.values is None and not self._tags.json_middle

    def _rival_starts(self, union: list[Shape]) -> Iterator[str]:
        """How the union's other types start, as far as where the lexer must choose one lexeme.

        It would choose the string, so a limited string may not start in one of these ways.
        """
        closing = self._spell(self._tags.close)[0]
        for shape in union:
            if "object" in shape.types:
                yield r"""/\{\s*["'}]/"""
            if "array" in shape.types:
                items = self._json.shapes.of(shape.item(0))
                initials = sorted({_INITIALS[kind] for item in items for kind in item.types})
                yield rf"/\[\s*[\]{''.join(initials)}]/"
            if shape.types & {"integer", "number"} and not STAND_IN.match(closing):
                yield f"(/-?[0-9][0-9.eE+-]*/ {quote(closing)})"

    def _text_with_tags(self, closing: str) -> str:
        """A text that may hold its own closing tag, as XML does.

        The tag closes it with the template's whitespace, or before more of the call's markup.
        """
        lark, tag = self._json.lark, closing.strip()
        lead, _, trail = closing.partition(tag)
        markup = [quote(each) for each in self._following if not STAND_IN.search(each)]
        guard = f"~({either([SPACE, *markup])} {ANY_TEXT})"
        space = lark.terminal(ANY_SPACE + (f" & ~({quote(trail)} {ANY_TEXT})" * (not lead)))
        markers, goes_on = self._text.markers(), lark.name()

        def part(start: str) -> str:
            """Text through the next tag or marker, which the terminal `start` admits."""
            through = f"{start} & ({ANY_TEXT} {quote(tag)})"
            options = [f"{lark.lazy(through)} ({space}? {goes_on})?"]
            if lead:
                closed = f"({ANY_TEXT} {quote(lead + tag)})"
                options = [
                    lark.lazy(f"{through} & {closed}"),
                    f"{lark.lazy(f'{through} & ~{closed}')} ({space}? {goes_on})?",
                ]
            if markers:
                options.append(f"{lark.terminal(f'{start} & {ANY_TEXT}')} {markers} {whole}")
            return " | ".join(options)

        whole = lark.name()
        lark.define(whole, part(ANY_TEXT))
        lark.define(goes_on, part(guard))
        return whole


class _BracedGrammar(JsonGrammar):
    def __init__(self, lark: Lark, schema: Schema, specials: Specials, mark: str) -> None:
        super().__init__(lark, schema)
        self._text = TextGrammar(lark, specials)
        self._opening = self._text.literal(mark)
        self._closing = specials.spell(mark)

    def string(self, shape: Shape) -> str:
        return f"{self._opening} {_raw_string(self, self._text, shape, self._closing)}"

    def scalar(self, value: Scalar) -> str:
        # Gemma 4's template leaves a null to Jinja, so the model sees `None` in its own calls.
        return either(['"null"', '"None"']) if value is None else super().scalar(value)

    def _object(self, shape: Shape) -> str:
        if not all(re.fullmatch(_BRACED_NAME, name) for name in shape.keys):
            return super()._object(shape)

        def member(name: str, value: Nodes) -> str:
            return f"{self.lark.terminal(name)} {self.after(':')} {self.value(value)}"

        return self.members(shape, self.unescaped, member, self.after(","), f"/{_BRACED_NAME}/")


class _PythonicGrammar(JsonGrammar):
    def expression(self, arguments: Nodes) -> str:
        def parameter(name: str, value: Nodes) -> str:
            return f'{self.lark.terminal(name)} "=" {self.value(value)}'

        return _parameters(self, arguments, parameter, names=_KEYWORD, separator=self.after(","))

    def string(self, shape: Shape) -> str:
        if shape.is_any_string:
            return either(self.any_string(q, rf"/(?:[^{q}\\]|\\(?s:.))*/") for q in "'\"")
        texts = {q: Strings(self.lark, partial(as_python, quote=q)).of(shape) for q in "'\""}
        quoted = either(f"{quote(q)} {text} {quote(q)}" for q, text in texts.items())
        return quoted if shape.is_recursive_string else self.lark.terminal(quoted)

    def scalar(self, value: Scalar) -> str:
        written = super().scalar(value)
        return either([written, quote(repr(value))]) if isinstance(value, bool | None) else written

    def _quoted(self, text: str) -> str:
        single = self.lark.terminal(f""" "'" ({text} & /[^']*/) "'" """)
        return either([super()._quoted(text), single])


class _ElementGrammar(JsonGrammar):
    """Each value ends with the start of its closing tag, since that is what ends a text."""

    def __init__(self, lark: Lark, schema: Schema, specials: Specials, prefix: str) -> None:
        super().__init__(lark, schema)
        self._text = TextGrammar(lark, specials)
        self._spelt_tag = specials.spell(prefix) + "<"
        self._tag = self._text.exact(self._spelt_tag)

    def expression(self, arguments: Nodes) -> str:
        return _parameters(self, arguments, self._element, names=_ELEMENT_NAME)

    def string(self, shape: Shape) -> str:
        if not shape.is_any_string or STAND_IN.search(self._spelt_tag):
            return _raw_string(self, self._text, shape, self._spelt_tag)
        # Were an empty text to end at the first tag, that tag could never open a child.
        return either([self._text.through(self._spelt_tag, unless=self._tag), self._tag])

    def after(self, mark: str) -> str:
        return ""

    def _bare(self, scalar: str) -> str:
        is_all_text = not STAND_IN.search(self._spelt_tag) and is_terminal(scalar)
        if is_all_text or scalar == self.scalar(None):
            # One lexeme with its tag, or the lexer would read on as if it began a string.
            return self._text.matching(scalar, self._spelt_tag)
        return f"{scalar} {AFTER_NUMBER} {self._tag}"

    def _bracketed(self, opening: str, body: str, closing: str) -> str:
        return f"{body} {self._tag}"

    def _item(self, value: str) -> str:
        return self._named('"item"', value)

    def _object(self, shape: Shape) -> str:
        return self.members(shape, self.unescaped, self._element, "", f"/{_ELEMENT_NAME}/")

    def _element(self, name: str, value: Nodes) -> str:
        return self._named(name, self.value(value))

    def _named(self, name: str, value: str) -> str:
        opening, closing = (self.lark.terminal(f'{lead} {name} ">"') for lead in ('""', '"/"'))
        return f"{self._tag} {opening} {value} {closing}"
