"""Describes what one request's reply may consist of, in the special tokens of its vocabulary."""

import re
from dataclasses import dataclass
from functools import lru_cache

from app.chat.formats.reasoning import Phase, ReasoningFormat
from app.core.call_syntax import ID, Head, ToolFormat, is_untagged
from app.core.events import Piece
from app.core.loading import VocabularyInfo
from app.core.requests import OutputFormat, Tool, ToolChoice

# Half of a surrogate pair never occurs in real text, so each can stand for one token.
_FIRST_STAND_IN = 0xD800
STAND_IN = re.compile("([\ud800-\udfff])")

_FIRST_TAG = re.compile(r".{3,}?[>=\[\]]|.*\S", re.DOTALL)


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


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplySpec:
    """The one description of a reply that both its grammar and its parser follow, so they agree."""

    specials: Specials
    reasoning: ReasoningFormat | None
    phase: Phase
    # The prompt ends in the middle of a message, so the reply has no header of its own.
    continues: bool
    # The template may put whitespace between this prompt and the answer, and a line break after it.
    is_padded: bool = False
    ends_with_break: bool = False
    format: ToolFormat
    # The model knows the format only from the system prompt.
    is_generic: bool = False
    # The tools that may be called, which is none under `tool_choice: "none"`.
    tools: tuple[Tool, ...]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    output_format: OutputFormat | None

    @property
    def calls_follow_text(self) -> bool:
        return bool(self.tools) and not self.format.alone

    @property
    def answers_in_json(self) -> bool:
        return self.output_format is not None and self.output_format.kind == "json_schema"

    @property
    def heads_at_start(self) -> tuple[Head, ...]:
        """The heads with which a call may open a message."""
        if not self.tools:
            return ()
        return self.format.heads if self.format.alone else self.format.bare_heads

    @property
    def heads_in_text(self) -> tuple[Head, ...]:
        """The heads with which a call may follow the text of an answer."""
        if not self.calls_follow_text:
            return ()
        return (*self.format.heads, *_tagged(self.format.bare_heads))

    @property
    def tagged_heads(self) -> tuple[Head, ...]:
        """Those that a tag gives away, and with which a call may therefore end the reasoning."""
        return _tagged(self.format.heads) if self.calls_follow_text else ()

    @property
    def triggers(self) -> tuple[str, ...]:
        """The tags that open calls after text, spelt."""
        return tuple(dict.fromkeys(self.trigger(opening) for opening, _ in self.tagged_heads))

    def trigger(self, opening: str) -> str:
        """The spelt start of `opening` that marks a call: its first token, tag or bracket."""
        if is_untagged(opening):
            return opening.lstrip()[:1]
        spelt = self.specials.spell(opening).partition(ID)[0]
        ends = filter(None, (STAND_IN.search(spelt), _FIRST_TAG.match(spelt)))
        return spelt[: min((each.end() for each in ends), default=None)]


def _tagged(heads: tuple[Head, ...]) -> tuple[Head, ...]:
    return tuple(head for head in heads if not is_untagged(head[0]))
