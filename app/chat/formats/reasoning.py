"""How models set their reasoning apart from their answer."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from app.core.call_syntax import ID
from app.core.loading import VocabularyInfo

# Where a prompt leaves the model: free to start reasoning, in the middle of it, or past it.
Phase = Literal["before", "inside", "after"]

# Token budgets for templates that have no notion of effort. Higher efforts have no limit.
EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}


class Spacing(NamedTuple):
    """The whitespace that a template puts round its reasoning tags."""

    after_open: str = ""
    before_close: str = ""
    after_close: str = ""


_NO_SPACING = Spacing()


class Headers(NamedTuple):
    """The delimiters of a message's header, for reading one that the format does not list."""

    starts: tuple[str, ...]
    end: str
    # The header of a message that holds reasoning has this in it.
    thought: str


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The tags round one family's reasoning and answer. `other_` fields list accepted variants."""

    # Empty in a format that has messages but no reasoning.
    open: str
    close: str
    spacing: Spacing = _NO_SPACING
    other_opens: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    # In a reply made of several messages, `close` ends each one and starts the next. These then
    # begin the answer, and a remark before a tool call.
    answer: str = ""
    remark: str = ""
    other_answers: tuple[str, ...] = ()
    headers: Headers | None = None
    # In a reply of one message, the pairs of tags that may enclose the answer.
    wrappers: tuple[tuple[str, str], ...] = ()
    # What may stand between the reply and its end token.
    end: str = ""

    @property
    def opens(self) -> tuple[str, ...]:
        return (self.open, *self.other_opens) if self.open else ()

    @property
    def closes(self) -> tuple[str, ...]:
        return (self.close, *self.other_closes)

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer, *self.other_answers) if self.answer else ()

    @property
    def opening(self) -> str:
        return self.open + self.spacing.after_open

    @property
    def closing(self) -> str:
        """The closing tag in its whitespace. Without that, a model may not take it for one."""
        return self.spacing.before_close + self.close + self.spacing.after_close

    def literals(self) -> list[str]:
        wrappers = (tag for pair in self.wrappers for tag in pair)
        return [*self.opens, *self.closes, *self.answers, self.remark, *wrappers, self.end]

    def phase_after(self, prompt: str) -> Phase:
        """Whether this prompt leaves the model before, inside or after its reasoning."""
        ending = prompt.rstrip()
        if ending.endswith(self.opens):
            return "inside"
        is_closed = ending.endswith(self.closes) and not self.answer
        return "after" if is_closed or not self.open else "before"

    def message_start(self, prompt: str) -> str:
        """The text to add to a prompt that ends one message and does not start the next."""
        ended = self.answer and self.end and prompt.endswith(self.end)
        return self.close.removeprefix(self.end) if ended else ""


_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
_HARMONY = ReasoningFormat(
    f"{_CHANNEL}analysis{_MESSAGE}",
    "<|end|><|start|>assistant",
    answer=f"{_CHANNEL}final{_MESSAGE}",
    remark=f"{_CHANNEL}commentary{_MESSAGE}",
    other_answers=(
        f"{_CHANNEL}final <|constrain|>{ID}{_MESSAGE}",
        f"{_CHANNEL}final {ID}{_MESSAGE}",
    ),
    headers=Headers((_CHANNEL, " to="), _MESSAGE, thought=f"{_CHANNEL}analysis"),
)
_MUSE = ReasoningFormat(
    f" to=self{_MESSAGE}",
    "<|eom|><|start|>assistant",
    answer=f" to=user{_MESSAGE}",
    remark=f" to=commentary{_MESSAGE}",
    other_answers=(_MESSAGE,),
    headers=Headers((" to=",), _MESSAGE, thought="to=self"),
)
_SOLAR = ReasoningFormat(
    "<|think|>",
    "<|end|><|begin|>assistant",
    answer="<|content|>",
    remark="<|content|>",
    end="<|end|>",
)
_INKLING = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|><|message_model|>",
    answer="<|content_text|>",
    remark="<|content_text|>",
    end="<|end_message|>",
)
_KIMI_K3 = ReasoningFormat(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    other_closes=("<|open|>response<|sep|>",),
    wrappers=(("<|open|>response<|sep|>", "<|close|>response<|sep|>"),),
    end="<|close|>message<|sep|>",
)
_COMMAND = ReasoningFormat(
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    wrappers=(("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
)
_K2_HORIZON = ReasoningFormat(
    "<ifm|think>",
    "</ifm|think>",
    other_opens=("<ifm|think_fast>", "<ifm|think_faster>"),
    other_closes=("</ifm|think_fast>", "</ifm|think_faster>"),
)
_APRIEL = ReasoningFormat(
    "Here are my reasoning steps:",
    "[BEGIN FINAL RESPONSE]",
    Spacing("\n", "\n", "\n"),
    wrappers=(("", "[END FINAL RESPONSE]"),),
)
# It may end its answer with an empty thought, or with the end of one.
_GEMMA = ReasoningFormat(
    "<|channel>thought",
    "<channel|>",
    wrappers=(("", "<|channel>thought\n<channel|>"), ("", "<channel|>")),
)
_THINK = ReasoningFormat("<think>", "</think>", Spacing("\n", "\n", "\n\n"))

# The first format whose sign is in the template wins. None means that either tag is the sign.
_FORMATS: tuple[tuple[str | None, ReasoningFormat], ...] = (
    (_HARMONY.open, _HARMONY),
    ("to=self", _MUSE),
    ("<|begin|>assistant<|think|>", _SOLAR),
    (_INKLING.open, _INKLING),
    (">>>all", ReasoningFormat("", ">>>", answer="all\n", remark="all\n")),
    ("<|open|>message", _KIMI_K3),
    (None, _GEMMA),
    (None, ReasoningFormat("[THINK]", "[/THINK]")),
    (None, ReasoningFormat("<seed:think>", "</seed:think>")),
    (None, _K2_HORIZON),
    (None, ReasoningFormat("<think:opensource>", "</think:opensource>")),
    (None, ReasoningFormat("<mm:think>", "</mm:think>")),
    (None, ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>")),
    (None, _COMMAND),
    (None, _APRIEL),
    (
        "<think></think> and write your response between <response>",
        replace(_THINK, spacing=_NO_SPACING, wrappers=(("<response>", "</response>"),)),
    ),
    (None, _THINK),
)


def format_in_template(source: str) -> ReasoningFormat | None:
    for sign, candidate in _FORMATS:
        if any(text in source for text in ([sign] if sign else [candidate.open, candidate.close])):
            return candidate
    return None


def format_in_vocabulary(vocabulary: VocabularyInfo) -> ReasoningFormat | None:
    """The format of a model that has reasoning tokens, although its template never uses them."""
    tokens = vocabulary.marker_tokens | vocabulary.control_tokens
    return _THINK if _THINK.open in tokens and _THINK.close in tokens else None
