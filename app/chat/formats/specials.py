"""A vocabulary's special tokens, as they occur in the literals of a reply's format."""

import re
from functools import lru_cache

from app.core.events import Piece
from app.core.loading import VocabularyInfo

# Half of a surrogate pair never occurs in real text, so each can stand for one token.
_FIRST_STAND_IN = 0xD800
STAND_IN = re.compile("([\ud800-\udfff])")


class Specials:
    """Replaces each special token in `literals` with a stand-in: a character that no text contains.

    Parsers can then tell a token from the same characters typed out, with plain string operations,
    and treat a model that has no such token in the same way. `spell` does the replacing, and its
    result is called "spelt" throughout this package.
    """

    def __init__(self, vocabulary: VocabularyInfo, literals: list[str]) -> None:
        ids = vocabulary.marker_tokens | vocabulary.control_tokens
        everything = "\0".join(literals)
        used = sorted((t for t in ids if t.strip() and t in everything), key=len, reverse=True)
        self._control = vocabulary.control_tokens
        self._stand_ins = {token: chr(_FIRST_STAND_IN + n) for n, token in enumerate(used)}
        self._ids = {self._stand_ins[token]: ids[token] for token in used}
        self._texts = {ord(self._stand_ins[token]): self._as_text(token) for token in used}
        markers = frozenset(vocabulary.marker_tokens.values())
        self.used_marker_ids = markers.intersection(self._ids.values())
        self.spare_marker_ids = markers - self.used_marker_ids
        self.spell = lru_cache(maxsize=256)(self._spell)

    def _spell(self, literal: str) -> str:
        for token, stand_in in self._stand_ins.items():
            literal = literal.replace(token, stand_in)
        return literal

    def read(self, piece: Piece) -> str:
        """A generated piece as text in which each special token is its stand-in character."""
        if not piece.special:
            return piece.text
        return self._stand_ins.get(piece.text) or self._as_text(piece.text)

    def plain(self, spelt: str) -> str:
        """Undoes `spell` for the caller: markers are written out, and control tokens dropped."""
        return spelt if spelt.isascii() else spelt.translate(self._texts)

    def first_token(self, literal: str) -> str:
        """The special token that `literal` starts with, or else all of it."""
        return next((token for token in self._stand_ins if literal.startswith(token)), literal)

    def is_token_first(self, literal: str) -> bool:
        return STAND_IN.match(self.spell(literal)) is not None

    def is_text(self, spelt: str) -> bool:
        """Whether it has no control token, and so could be a part of what a reply says."""
        return all(self._texts[ord(each)] for each in STAND_IN.findall(spelt))

    def id(self, stand_in: str) -> int:
        return self._ids[stand_in]

    def _as_text(self, token: str) -> str:
        return "" if token in self._control else token
