"""What the service yields for a generation request. Every dialect renders these.

The order is `Started`, each choice's events up to its `ChoiceEnd`, then `ReplyEnd`. Choices
interleave. A failure is raised as a `CorralError`.
"""

from collections.abc import AsyncGenerator
from typing import Literal

from msgspec import Struct

from app.core.events import StopReason, TokenLogprob, Usage

FinishReason = Literal["stop", "length", "tool_calls"]


class Started(Struct):
    """The worker accepted the request, so it can no longer fail validation."""

    model: str
    prompt_tokens: int


class Echo(Struct):
    """The prompt of a completion, before the choice's first `TextDelta`."""

    choice: int
    text: str
    pieces: list[bytes]
    # One for each piece after the first.
    logprobs: list[TokenLogprob] | None


class TextDelta(Struct):
    choice: int
    text: str
    logprobs: list[TokenLogprob] | None = None
    # Tokens generated so far for the whole request, for running usage figures.
    generated_tokens: int = 0


class ReasoningDelta(Struct):
    choice: int
    text: str
    generated_tokens: int = 0


class ToolCallStart(Struct):
    choice: int
    # Dense from 0 within a choice. A call's arguments all come before the next call starts.
    index: int
    id: str
    name: str


class ToolCallArguments(Struct):
    choice: int
    index: int
    text: str


class ChoiceEnd(Struct):
    choice: int
    finish_reason: FinishReason
    stop_reason: StopReason
    stop_string: str | None = None


class ReplyEnd(Struct):
    usage: Usage
    # In the order of their indexes.
    choices: list[ChoiceEnd]
    reasoning_tokens: int = 0
    # `timings`, and `profile` if it was asked for. Every dialect sends these fields as they are.
    measurements: dict[str, object] = {}


ReplyEvent = (
    Started
    | Echo
    | TextDelta
    | ReasoningDelta
    | ToolCallStart
    | ToolCallArguments
    | ChoiceEnd
    | ReplyEnd
)
ReplyEvents = AsyncGenerator[ReplyEvent, None]
