"""Folds a reply's events into whole choices, for clients that do not stream."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from app.core.events import TokenLogprob
from app.core.replies import (
    ChoiceEnd,
    Echo,
    ReasoningDelta,
    ReplyEnd,
    ReplyEvent,
    Started,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from app.core.requests import ToolCall
from app.service.limits import check_held_logprobs


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob]
    echo: Echo | None
    end: ChoiceEnd


@dataclass(frozen=True, slots=True)
class Reply:
    model: str
    # In the order of their indexes.
    choices: list[Choice]
    end: ReplyEnd


@dataclass(slots=True)
class _Parts:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[tuple[ToolCallStart, list[str]]] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    echo: Echo | None = None

    def add(self, event: ReplyEvent) -> None:
        match event:
            case TextDelta():
                self.text.append(event.text)
                self.logprobs += event.logprobs or ()
            case ReasoningDelta():
                self.reasoning.append(event.text)
            case ToolCallStart():
                self.calls.append((event, []))
            case ToolCallArguments():
                self.calls[event.index][1].append(event.text)
            case Echo():
                self.echo = event

    def join(self, end: ChoiceEnd) -> Choice:
        return Choice(
            text="".join(self.text),
            reasoning="".join(self.reasoning),
            tool_calls=[ToolCall(call.id, call.name, "".join(text)) for call, text in self.calls],
            logprobs=self.logprobs,
            echo=self.echo,
            end=end,
        )


async def collect(events: AsyncGenerator[ReplyEvent, None]) -> Reply:
    parts: defaultdict[int, _Parts] = defaultdict(_Parts)
    choices: dict[int, Choice] = {}
    held = 0
    async with aclosing(events):
        async for event in events:
            match event:
                case Started():
                    model = event.model
                case ChoiceEnd():
                    choices[event.choice] = parts[event.choice].join(event)
                case ReplyEnd():
                    end = event
                case TextDelta(logprobs=list(scored)):
                    held += sum(1 + len(entry.top) for entry in scored)
                    check_held_logprobs(held)
                    parts[event.choice].add(event)
                case _:
                    parts[event.choice].add(event)
    return Reply(model, [choices[index] for index in sorted(choices)], end)
