"""Describes what one request's reply may consist of."""

import re
from dataclasses import dataclass

from app.chat.formats.reasoning import Phase, ReasoningFormat
from app.chat.formats.specials import STAND_IN, Specials
from app.chat.formats.syntax import ToolFormat
from app.core.requests import OutputFormat, Tool, ToolChoice

_FIRST_TAG = re.compile(r".{3,}?[>=\]]|.+", re.DOTALL)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplySpec:
    """The one description of a reply that both its grammar and its parser follow, so they agree."""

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
        """The texts that end reasoning by opening a call.

        Each includes a tool's name, because reasoning may merely mention the opening tag.
        """
        openings = self.format.openings if self.calls_follow_text else ()
        return [opening + tool.name for opening in openings for tool in self.tools]

    def trigger(self, opening: str) -> str:
        """The spelt start of `opening` that marks a call: up to its first special token or tag."""
        spelt = self.specials.spell(opening)
        end = STAND_IN.search(spelt) or _FIRST_TAG.match(spelt)
        return spelt[: end.end()] if end else spelt
