"""Folds a reply's events into whole choices, for clients that do not stream."""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass

from app.core.events import TokenLogprob
from app.core.replies import (
    ChoiceEnd,
    Echo,
    ReasoningDelta,
    ReplyEnd,
    ReplyEvent,
    ReplyEvents,
    Started,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from app.core.requests import ToolCall
from app.service.limits import check_held_logprobs


class Choice:
    """One of a reply's `n` choices, built up from its events."""

    # The choice's last event sets this.
    end: ChoiceEnd

    def __init__(self) -> None:
        self.logprobs: list[TokenLogprob] = []
        self.ids: list[int] = []
        self.echo: Echo | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCallStart, list[str]]] = []

    def add(self, event: ReplyEvent) -> None:
        match event:
            case TextDelta():
                self._text.append(event.text)
                self.logprobs += event.logprobs or ()
                self.ids += event.ids or ()
            case ReasoningDelta():
                self._reasoning.append(event.text)
            case ToolCallStart():
                self._calls.append((event, []))
            case ToolCallArguments():
                self._calls[event.index][1].append(event.text)
            case Echo():
                self.echo = event
            case ChoiceEnd():
                self.end = event

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, "".join(text)) for call, text in self._calls]


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole reply, with its choices in the order of their indexes."""

    model: str
    choices: list[Choice]
    end: ReplyEnd


async def collect(events: ReplyEvents) -> Reply:
    """Waits for a whole reply. The work is cancelled if its log-probabilities grow too many."""
    choices: defaultdict[int, Choice] = defaultdict(Choice)
    held = 0
    async with aclosing(events):
        async for event in events:
            match event:
                case Started():
                    model = event.model
                case ReplyEnd():
                    end = event
                case TextDelta(logprobs=list(scored)):
                    held += sum(1 + len(entry.top) for entry in scored)
                    check_held_logprobs(held)
                    choices[event.choice].add(event)
                case _:
                    choices[event.choice].add(event)
    return Reply(model, [choices[index] for index in sorted(choices)], end)
