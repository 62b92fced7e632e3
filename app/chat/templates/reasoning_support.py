"""What a template does with reasoning: its tags, its place in earlier turns, and effort."""

import re
from dataclasses import replace
from typing import Any

from app.chat.formats.reasoning import (
    ReasoningFormat,
    Spacing,
    format_in_template,
    format_in_vocabulary,
)
from app.chat.templates.tool_support import ToolSupport
from app.chat.templates.trial import TrialRenderer, TurnDict
from app.core.loading import VocabularyInfo

SWITCHES = ("enable_thinking", "thinking")
# The names under which templates read an earlier turn's reasoning.
FIELDS = ("reasoning_content", "reasoning", "thinking")

EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_ON = dict.fromkeys(SWITCHES, True)
_THOUGHT = "sample-thought"
_BREAKS = r"(\n{0,2})"


class ReasoningSupport:
    """Learns by trial renders how a template turns reasoning on and replays earlier reasoning."""

    def __init__(
        self, trial: TrialRenderer, tools: ToolSupport, vocabulary: VocabularyInfo
    ) -> None:
        self._trial = trial
        self._tools = tools
        expected = format_in_template(trial.source + trial.prompt(trial.question))
        self.is_expected = expected is not None
        self.has_switch = not trial.variables.isdisjoint(SWITCHES)

        fields = dict.fromkeys(FIELDS, _THOUGHT)
        beside_text = self._in_loop("sample-text", **fields)
        reads_fields = _THOUGHT in beside_text + self._in_loop("", **fields)
        # Harmony's template raises on a call that has both.
        self.excludes_text = not beside_text and bool(self._in_loop("sample-text"))

        self.format = found = expected or format_in_vocabulary(vocabulary)
        # The template reads no field, and keeps reasoning that is written into the text.
        self.is_inline = False
        if found and not found.answer:
            answer = trial.turn("assistant", "sample-text", **fields)
            earlier = trial.history(trial.question, answer, **_ON) + beside_text
            self.format = found = replace(found, spacing=self._spacing(found, earlier))
            if expected and not reads_fields:
                thought = found.opening + _THOUGHT + found.closing
                reply = self._in_loop(thought + "sample-text").partition("sample-question")[2]
                self.is_inline = thought in reply and reply.count(found.close) == 1

        self.effort_variable = next((v for v in EFFORT_VARIABLES if v in trial.variables), "")
        self.efforts = [effort for effort in EFFORTS if self._prompt_at(effort)]
        # The template's own word for no effort, if it has one. Other templates would only print it.
        word = re.search(r"""effort.*["'](none|no_think)["']""", trial.source)
        self.no_effort = word[1] if word and self._prompt_at(word[1]) else None
        self.is_off_until_asked = bool(
            found and found.phase_after(trial.prompt(trial.question, **_ON)) == "after"
        )

    def _prompt_at(self, effort: str) -> str:
        trial, name = self._trial, self.effort_variable
        return trial.prompt(trial.question, **_ON, **{name: effort}) if name else ""

    def _in_loop(self, text: str, **fields: Any) -> str:
        trial, tools = self._trial, self._tools
        turns: list[TurnDict] = tools.loop(text, **fields)
        if not tools.writes_calls:
            result = turns[2] if tools.writes_results else trial.question
            turns = [trial.question, trial.turn("assistant", text, **fields), result]
        return trial.history(*turns, **_ON, **tools.sample_variables)

    def _spacing(self, tags: ReasoningFormat, earlier: str) -> Spacing:
        """The whitespace round the tags in an earlier turn, or else with thinking turned off."""
        opening, closing = re.escape(tags.open), re.escape(tags.close)
        if seen := re.search(f"{_BREAKS}{_THOUGHT}{_BREAKS}{closing}{_BREAKS}", earlier):
            return Spacing(*seen.groups())
        off = self._trial.prompt(self._trial.question, **dict.fromkeys(SWITCHES, False))
        # A single line break could belong to either tag.
        if seen := re.search(rf"{opening}(\n?)(\1){closing}{_BREAKS}\Z", off):
            return Spacing(*seen.groups())
        return tags.spacing
