"""What one request's reply may consist of. Its parser and its grammar both follow this."""

import re
from dataclasses import dataclass

from app.chat.formats.reasoning import Phase, ReasoningFormat
from app.chat.formats.specials import STAND_IN, Specials
from app.chat.formats.syntax import ToolFormat
from app.core.requests import OutputFormat, Tool, ToolChoice

_FIRST_TAG = re.compile(r".{3,}?[>=\]]|.+", re.DOTALL)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplySpec:
    specials: Specials
    reasoning: ReasoningFormat | None
    phase: Phase
    # The prompt ends in the middle of a message, so the reply has no header of its own.
    continues: bool
    format: ToolFormat
    # The tools that may be called, which is none under `tool_choice: "none"`.
    tools: tuple[Tool, ...]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    output_format: OutputFormat | None

    @property
    def calls_follow_text(self) -> bool:
        return bool(self.tools) and not self.format.alone

    @property
    def heads_in_reasoning(self) -> list[str]:
        """Each of these ends the reasoning and opens a call. A tag alone may be only a mention."""
        openings = self.format.openings if self.calls_follow_text else ()
        return [opening + tool.name for opening in openings for tool in self.tools]

    def trigger(self, opening: str) -> str:
        """The spelt start of a call after text: up to its first special token, or first tag."""
        spelt = self.specials.spell(opening)
        end = STAND_IN.search(spelt) or _FIRST_TAG.match(spelt)
        return spelt[: end.end()] if end else spelt
