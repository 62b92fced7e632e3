"""Renders small trial conversations, to learn what a template can do."""

from collections.abc import Mapping, Sequence
from typing import Any

from app.chat.templates.sandbox import RenderError, Template
from app.core.loading import VocabularyInfo

TurnDict = dict[str, Any]


class TrialRenderer:
    """A template with its model's special tokens, and helpers that try messages out on it."""

    def __init__(self, source: str, vocabulary: VocabularyInfo, time_limit: float) -> None:
        self._template = Template(source, time_limit)
        self._tokens = {
            "bos_token": vocabulary.bos or "",
            "eos_token": vocabulary.eos or "",
            "pad_token": vocabulary.pad or "",
        }
        self.source = source
        self.variables = self._template.variables

        self._needs_parts = False
        self._assistant_defaults: TurnDict = {}
        if not self.shows("user"):
            self._needs_parts = True
        if not self.shows("user", "assistant", "user"):
            self._assistant_defaults = {"reasoning_content": ""}

    def render(self, turns: Sequence[TurnDict], variables: Mapping[str, Any]) -> str:
        return self._template.render({**self._tokens, **variables, "messages": list(turns)})

    def turn(self, role: str, text: str, **fields: Any) -> TurnDict:
        """A message as a dict, with its content in the form that this template needs."""
        content = [{"type": "text", "text": text}] if self._needs_parts else text
        defaults = self._assistant_defaults if role == "assistant" else {}
        return {"role": role, "content": content, **defaults, **fields}

    @property
    def question(self) -> TurnDict:
        return self.turn("user", "sample-question")

    def history(self, *turns: TurnDict, **variables: Any) -> str:
        """Renders turns with no generation prompt. The result is empty if the template refuses."""
        try:
            return self.render(turns, {"add_generation_prompt": False, **variables})
        except RenderError:
            return ""

    def prompt(self, *turns: TurnDict, **variables: Any) -> str:
        return self.history(*turns, add_generation_prompt=True, **variables)

    def shows(self, *roles: str) -> bool:
        """Whether a conversation with these roles renders with every message's text in it."""
        texts = [f"sample-{index}" for index in range(len(roles))]
        rendered = self.prompt(*map(self.turn, roles, texts))
        return all(text in rendered for text in texts)
