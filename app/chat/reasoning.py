"""How models set their reasoning apart from their answer."""

from dataclasses import dataclass
from typing import Literal

from app.core.loading import VocabularyInfo

# Where a prompt leaves the model: free to start reasoning, in the middle of it, or past it.
Phase = Literal["before", "inside", "after"]

# Token budgets for templates that have no notion of effort. Higher efforts have no limit.
EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    open: str
    close: str
    # In a reply made of several messages, `close` ends each one, and these begin the answer and
    # a remark before a tool call.
    answer: str = ""
    remark: str = ""

    @property
    def empty(self) -> str:
        return self.open + self.close if self.answer else f"{self.open}\n{self.close}\n\n"

    def phase_after(self, prompt: str) -> Phase:
        ending = prompt.rstrip()
        if ending.endswith(self.open):
            return "inside"
        return "after" if ending.endswith(self.close) and not self.answer else "before"


_HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>",
    remark="<|channel|>commentary<|message|>",
)
_THINK = ReasoningFormat("<think>", "</think>")
_FORMATS = (
    _HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<think:opensource>", "</think:opensource>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    _THINK,
)


def format_in_template(source: str) -> ReasoningFormat | None:
    for candidate in _FORMATS:
        if candidate.open in source or (candidate.close in source and not candidate.answer):
            return candidate
    return None


def format_in_vocabulary(vocabulary: VocabularyInfo) -> ReasoningFormat | None:
    """Some models reason although their template never mentions it."""
    tokens = vocabulary.marker_tokens | vocabulary.control_tokens
    return _THINK if _THINK.open in tokens and _THINK.close in tokens else None
