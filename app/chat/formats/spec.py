"""Describes what one request's reply may consist of."""

import re
from dataclasses import dataclass

from app.chat.formats.reasoning import Phase, ReasoningFormat
from app.chat.formats.specials import STAND_IN, Specials
from app.core.call_syntax import ID, Head, ToolFormat, is_untagged
from app.core.requests import OutputFormat, Tool, ToolChoice

_FIRST_TAG = re.compile(r".{3,}?[>=\[\]]|.*\S", re.DOTALL)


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
    def triggers(self) -> tuple[str, ...]:
        """The tags that open calls after text, spelt."""
        openings = self.format.openings if self.calls_follow_text else ()
        return tuple(dict.fromkeys(self.trigger(o) for o in openings if not is_untagged(o)))

    @property
    def heads_in_text(self) -> tuple[Head, ...]:
        """The heads with which a call may follow the text of an answer."""
        bare = (head for head in self.format.bare_heads if not is_untagged(head[0]))
        return (*self.format.heads, *bare) if self.calls_follow_text else ()

    def trigger(self, opening: str) -> str:
        """The spelt start of `opening` that marks a call: its first token, tag or bracket."""
        if is_untagged(opening):
            return opening.lstrip()[:1]
        spelt = self.specials.spell(opening).partition(ID)[0]
        ends = filter(None, (STAND_IN.search(spelt), _FIRST_TAG.match(spelt)))
        return spelt[: min((each.end() for each in ends), default=None)]
