"""Grammars for free text, and for the markup that ends it.

llguidance's lexer takes the longest lexeme and never goes back. So free text gives way to markup
only at a special token, at the end of a lazy lexeme, or where the text is barred from going on.
"""

import re

from app.chat.formats.spec import STAND_IN, Specials
from app.chat.grammar.lark import ANY_TEXT, NO_TEXT, Lark, either, quote, tokens
from app.core.call_syntax import ID, ID_PATTERN

# Bounded, so that a model which is held back cannot pad forever.
SPACE = r"/[ \t\r\n]{1,16}/"
# Where free text could hold the whitespace anyway. A bound would multiply the lexer's states.
ANY_SPACE = r"/[ \t\r\n]+/"
_NO_FORCING = '%llguidance {"no_forcing": true}'
# Where models differ about whitespace: at a line break, between two tags, and round JSON in tags.
_JOINT = re.compile(
    r"\s*\n\s*|(?<=>)(?=<)"
    r"|(?<=[>\ud800-\udfff])(?=\[?\{)|(?<=[}\]])(?=(?:</?[\w:|]+>|[\ud800-\udfff])\Z)"
)


class TextGrammar:
    """Builds rules for free text, which may also hold any marker token but those in `barred`.

    Its methods take text that `Specials` has spelt, except for `literal`.
    """

    def __init__(self, lark: Lark, specials: Specials, barred: str = "") -> None:
        self._lark = lark
        self._specials = specials
        self._barred = specials.spell(barred)

    def literal(self, text: str) -> str:
        return self.exact(self._specials.spell(text))

    def exact(self, spelt: str) -> str:
        parts = [
            tokens([self._specials.id(part)]) if index % 2 else _with_ids(part)
            for index, part in enumerate(STAND_IN.split(spelt))
            if part
        ]
        return " ".join(parts)

    def loose(self, spelt: str, space: str = SPACE) -> str:
        """`spelt` with any whitespace, or none, at its joints."""
        return f" {space}? ".join(map(self.exact, _JOINT.split(spelt)))

    @staticmethod
    def has_joint(first: str, second: str) -> bool:
        """Whether there is one between the two, although neither has whitespace there."""
        joint = _JOINT.match(first + second, len(first))
        return joint is not None and not joint[0]

    def any(self, *without: str, unless: str = "") -> str:
        """Any text that holds none of `without`, and does not start as `unless` does."""
        text = ANY_TEXT
        if typed := [quote(each) for each in without if not STAND_IN.search(each)]:
            text += f" & ~({ANY_TEXT} {either(typed)} {ANY_TEXT})"
        first = self._lark.terminal(text + _not_starting(unless))
        markers = self.markers("".join(without))
        return f"{first} ({markers} {self._lark.terminal(text)})*" if markers else first

    def through(self, spelt: str, *, unless: str = "") -> str:
        """Any text up to and including the first `spelt`. It cannot start as `unless` does."""
        lead, *rest = STAND_IN.split(spelt, maxsplit=1)
        guard = _not_starting(unless)
        text = f"({ANY_TEXT} {quote(lead)}){guard}"
        if rest:
            last = f"{self._lark.terminal(text if lead else ANY_TEXT + guard)} "
            last += self.exact("".join(rest))
        else:
            last = self._lark.lazy(text)
        if not (markers := self.markers("".join(rest[:1]))):
            return self._lark.rule(last)
        first = self._lark.terminal(ANY_TEXT + guard)
        if unless:
            return self._lark.rule(f"{last} | {first} {markers} {self.through(spelt)}")
        return self._lark.rule(f"({first} {markers})* {last}")

    def matching(self, characters: str, spelt: str, *, unless: str = "") -> str:
        """Text that fits the terminal `characters`, and then `spelt`, which it cannot hold.

        It cannot start as `unless` does.
        """
        if unless:
            characters = f"({characters}{_not_starting(unless)})"
        lead, *rest = STAND_IN.split(spelt, maxsplit=1)
        if not rest:
            # Any bytes, not any text, so that the lexer sees at once that a match is the end.
            characters = f"({characters} & ~(~{NO_TEXT} {quote(lead)} ~{NO_TEXT}))"
        elif not lead and "&" in characters:
            self._lark.include([_NO_FORCING])
        # One lexeme, since the lexer would otherwise read on into the closing text.
        text = self._lark.terminal(f"{characters} {quote(lead)}")
        return f"{text} {self.exact(''.join(rest))}"

    def by_character(self, spelt: str) -> str:
        """`spelt` with a lexeme for each character, to follow a rule that is written that way."""
        return " ".join(map(self.exact, spelt))

    def markers(self, without: str = "") -> str:
        """One marker token that neither `barred` nor `without` holds, or nothing if there is none.

        Of several sets that hold a token, llguidance follows only the first. So each token that a
        format uses is a set of its own, here as in `exact`.
        """
        specials = self._specials
        barred = set(map(specials.id, STAND_IN.findall(self._barred + without)))
        sets = [[each] for each in sorted(specials.used_marker_ids - barred)]
        options = [tokens(ids) for ids in (specials.spare_marker_ids, *sets) if ids]
        return self._lark.rule(either(options)) if options else ""


def _not_starting(start: str) -> str:
    return f" & ~({start} {ANY_TEXT})" if start else ""


def _with_ids(text: str) -> str:
    return f" /{ID_PATTERN}/ ".join(quote(part) if part else "" for part in text.split(ID))
