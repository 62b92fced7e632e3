"""What one request's reply may consist of. Its parser and its grammar both follow this."""

import re
from dataclasses import dataclass

from app.chat.formats import ToolFormat
from app.chat.reasoning import Phase, ReasoningFormat
from app.chat.specials import STAND_IN, Specials
from app.core.requests import Tool

_FIRST_TAG = re.compile(r".*?[>=\]]|.+", re.DOTALL)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyShape:
    specials: Specials
    reasoning: ReasoningFormat | None
    phase: Phase
    # The prompt ends in the middle of a message, so the reply has no header of its own.
    continues: bool
    format: ToolFormat
    # The tools that may be called, which is none under `tool_choice: "none"`.
    tools: tuple[Tool, ...]

    @property
    def trigger(self) -> str:
        """The start of a call that follows text: up to its first special token, or first tag."""
        opening = self.specials.spell(self.format.before + self.format.open)
        end = STAND_IN.search(opening) or _FIRST_TAG.match(opening)
        return opening[: end.end()] if end else opening
