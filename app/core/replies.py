"""The events that the service yields for a generation request, and that every dialect writes out.

The order is `Started`, each choice's events up to its `ChoiceEnd`, then `ReplyEnd`. Choices
interleave. A failure is raised as a `CorralError`.

One event is made for each token, so these are mutable structs: they are cheap to build, and the
service completes a parser's event in place.
"""

from collections.abc import AsyncGenerator
from typing import Literal

from msgspec import Struct

from app.core.events import StopReason, TokenLogprob, Usage
from app.core.sampling import Sampling

FinishReason = Literal["stop", "length", "tool_calls"]


class Started(Struct):
    """The worker accepted the request, so it can no longer fail validation."""

    model: str
    prompt_tokens: int
    # As the worker got them, with the model's defaults filled in.
    sampling: Sampling | None = None
    max_tokens: int | None = None


class Echo(Struct):
    """The prompt of a completion, before the choice's first `TextDelta`."""

    choice: int
    text: str
    pieces: list[bytes]
    # One for each piece after the first.
    logprobs: list[TokenLogprob] | None


class TextDelta(Struct):
    """More of a choice's content."""

    choice: int
    text: str
    logprobs: list[TokenLogprob] | None = None
    # Tokens generated so far for the whole request, for running usage figures.
    generated_tokens: int = 0
    # Only with `CompletionRequest.with_tokens`.
    ids: list[int] | None = None


class ReasoningDelta(Struct):
    """More of a choice's reasoning."""

    choice: int
    text: str
    generated_tokens: int = 0


class ToolCallStart(Struct):
    """The start of a tool call."""

    choice: int
    # Counts from 0 within a choice. A call's arguments all come before the next call starts.
    index: int
    id: str
    name: str


class ToolCallArguments(Struct):
    """More of the JSON text of a call's arguments."""

    choice: int
    index: int
    text: str


class ChoiceEnd(Struct):
    """A choice's last event. `finish_reason` is OpenAI's, and `stop_reason` is the worker's."""

    choice: int
    finish_reason: FinishReason
    stop_reason: StopReason
    stop_string: str | None = None
    # This choice's own counts.
    prompt_tokens: int = 0
    generated_tokens: int = 0


class ReplyEnd(Struct):
    """A reply's last event, with the totals of all its choices."""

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
