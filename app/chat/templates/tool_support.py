"""What a template does with tools, calls and their results."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from app.chat.formats.detection import SAMPLE_CALLS, announced, detect
from app.chat.formats.tools import FORMATS, GENERIC, HERMES
from app.chat.templates.escaping import BRIDGE
from app.chat.templates.trial import TrialRenderer, TurnDict
from app.core.call_syntax import Call, Tagged, ToolFormat, dump

_TOOL_VARIABLES = ("tools", "xml_tools")
_LONG_ID = "call_0123456789abcdef"
_SHORT_ID = "abcdefgh"
_SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "sample-description",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "A key."} for key in values},
                "required": list(values),
            },
        },
    }
    for name, values in SAMPLE_CALLS
]


class ToolSupport:
    """Learns, by trial renders, a template's tool format and how it writes calls and results.

    `chosen` is the operator's `tool_format`, or None to detect it.
    """

    def __init__(self, trial: TrialRenderer, chosen: str | ToolFormat | None) -> None:
        self._trial = trial
        if isinstance(chosen, ToolFormat):
            self.format_name, self.format = "configured", chosen
        else:
            self.format_name, self.format = chosen or GENERIC, FORMATS.get(chosen or "", HERMES)
        # How the template writes a call, if that is in no known format.
        self.unknown_call = ""
        self.needs_json_arguments = False
        # The variable under which the template lists tools, if it is to list them.
        self.variable = ""
        if chosen != GENERIC:
            self._choose_format(is_chosen=chosen is not None)

        question, call, result = self.loop()
        one_call = self._history(question, call, result)
        self.writes_calls = bool(self.variable) and "first_value" in one_call
        # SmolLM3's template writes a result as plain user text. Unless tags say what that is, the
        # model makes the call again.
        is_marked = one_call != self._history(question, call, trial.turn("user", "sample-result"))
        shows_result = "sample-result" in one_call and (is_marked or self.writes_calls)
        self.writes_results = bool(self.variable) and shows_result
        self.needs_short_ids = not self._history(question, self._call(SAMPLE_CALLS[:1], _LONG_ID))
        self.writes_parallel_calls = "other_value" in self._history(
            question, self._call(SAMPLE_CALLS)
        )
        self.takes_result_without_call = "sample-result" in self._history(question, result)

        with_text = self._history(*self.loop("sample-text"))
        # Gemma 4 takes text beside a call for the answer to its result, and ends the turn there.
        answers_with_text = "sample-text" in with_text.partition("sample-result")[2]
        hides_call = "first_value" not in with_text
        self._learn_spellings(with_text)
        self.misplaces_text = self.writes_calls and (answers_with_text or hides_call)

        # Whether an assistant's turn must come between a result and the user's next words.
        takes_user = bool(self._history(question, call, result, question))
        self.needs_bridge = self.writes_calls and (answers_with_text or not takes_user)
        # All that such a turn adds to the prompt, where it is there only to pass a check.
        self.bridge = BRIDGE
        if self.needs_bridge and not takes_user:
            loop = trial.history(question, call, result)
            bridged = trial.history(question, call, result, trial.turn("assistant", BRIDGE))
            if loop and bridged.startswith(loop) and BRIDGE in bridged:
                self.bridge = bridged.removeprefix(loop)

    @property
    def sample_variables(self) -> dict[str, Any]:
        return {self.variable or "tools": _SAMPLE_TOOLS}

    def loop(self, text: str = "", **fields: Any) -> list[TurnDict]:
        """A question, a call with this text and these fields, and its result."""
        trial, name = self._trial, SAMPLE_CALLS[0][0]
        call = self._call(SAMPLE_CALLS[:1], text=text) | fields
        result = trial.turn("tool", "sample-result", tool_call_id=f"{_SHORT_ID}0", name=name)
        return [trial.question, call, result]

    def _history(self, *turns: TurnDict) -> str:
        return self._trial.history(*turns, **self.sample_variables)

    def _call(self, calls: Sequence[Call], id_stem: str = _SHORT_ID, text: str = "") -> TurnDict:
        as_json = self.needs_json_arguments
        written = [
            {
                "id": f"{id_stem}{index}",
                "type": "function",
                "function": {"name": name, "arguments": dump(values) if as_json else values},
            }
            for index, (name, values) in enumerate(calls)
        ]
        return self._trial.turn("assistant", text, tool_calls=written)

    def _learn_spellings(self, call_with_text: str) -> None:
        """Adds to the format what only some of its family's templates write."""
        form = self.format
        if "sample-text" in call_with_text.partition("second_value")[2] and not form.alone:
            form = replace(form, text_after=True)
        if isinstance(tags := form.arguments, Tagged):
            call = self._history(self._trial.question, self._call([("first_tool", {"a&b": ["c"]})]))
            tags = replace(
                tags,
                escapes_keys=tags.escapes_keys or "a&amp;b" in call,
                python_values=tags.python_values or "['c']" in call,
            )
            form = replace(form, arguments=tags)
        self.format = form

    def _choose_format(self, *, is_chosen: bool) -> None:
        trial = self._trial
        formats = {self.format_name: self.format} if is_chosen else FORMATS
        prompts = {v: trial.history(trial.question, **{v: _SAMPLE_TOOLS}) for v in _TOOL_VARIABLES}
        variable = next((v for v in prompts if "sample-description" in prompts[v]), "")
        found, shown = None, ""
        # DeepSeek R1 writes calls only in a turn whose content is null.
        contents: tuple[TurnDict, ...] = ({}, {"content": None})
        for content, as_json, count in product(contents, (False, True), (2, 1)):
            self.needs_json_arguments = as_json
            rendered = self._history(trial.question, self._call(SAMPLE_CALLS[:count]) | content)
            turn = rendered.rpartition("sample-question")[2]
            shown = shown or (turn if "first_tool" in turn else "")
            if found := detect(rendered, formats):
                break
        else:
            self.needs_json_arguments = False
            if "first_value" not in shown:
                found = announced(prompts.get(variable, "") + shown, formats)
        if found:
            self.format_name, self.format = found
        if found or is_chosen:
            self.variable = variable
        else:
            self.unknown_call = shown
