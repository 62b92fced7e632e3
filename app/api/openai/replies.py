"""What chat and completion replies share: their heading, usage, telemetry and chunk order."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NotRequired

from fastapi import Request, Response
from typing_extensions import TypedDict

from app.api.errors import envelope, status_of
from app.api.openai.generation import GenerationFields
from app.api.routing import json_list, json_response
from app.api.sse import ReplyStream, frame, while_connected
from app.api.telemetry import ReplyProfile, ReplyTimings, measurements
from app.core.errors import CorralError
from app.core.events import Usage
from app.core.replies import ChoiceEnd, ReplyEnd, ReplyEvent, Started
from app.service.collect import Choice, collect

_DONE = b"data: [DONE]\n\n"
# Rendering more log-probabilities than this would hold up other streams for milliseconds.
_INLINE_LOGPROBS = 256

STREAM_DOCS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply. With `stream`, its chunks as events, ending in `[DONE]`.",
        "content": {"text/event-stream": {}},
    }
}


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class GeneratedReply(TypedDict):
    id: str
    created: int
    model: str
    usage: TokenUsage
    timings: ReplyTimings
    profile: NotRequired[ReplyProfile]


def token_usage(usage: Usage, reasoning_tokens: int = 0) -> TokenUsage:
    return {
        **_counts(usage.prompt_tokens, usage.generated_tokens),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def _counts(prompt: int, generated: int) -> TokenUsage:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }


class Writer(ABC):
    """Writes one reply, whole or as a stream. A subclass gives the choices their shape."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationFields, choices: int) -> None:
        self._body = body
        self._choices = choices
        self._heading = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": body.model or "",
        }
        self._prompt_tokens = 0
        self._generated_tokens = 0
        self._ends: dict[int, ChoiceEnd] = {}
        self._last_choice: Mapping[str, Any] = {}

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Mapping[str, Any]: ...

    @abstractmethod
    def chunk_choice(self, event: ReplyEvent) -> Mapping[str, Any]: ...

    @abstractmethod
    def empty_choice(self, index: int) -> Mapping[str, Any]: ...

    def opening(self) -> bytes:
        return b""

    async def respond(self, request: Request, events: AsyncGenerator[ReplyEvent, None]) -> Response:
        if self._body.stream:
            return ReplyStream(events, self, request.app.state.settings.server.heartbeat)
        reply = await while_connected(request.receive, collect(events))
        is_large = sum(map(_scored_tokens, reply.choices)) > _INLINE_LOGPROBS
        return json_response(
            {
                **self._heading,
                "object": self.whole_object,
                "model": reply.model,
                "choices": await json_list(self.whole_choice, reply.choices, is_large=is_large),
                "usage": token_usage(reply.end.usage, reply.end.reasoning_tokens),
                **measurements(reply.end, [each.end for each in reply.choices], self._body.profile),
            }
        )

    def render(self, event: ReplyEvent) -> bytes:
        match event:
            case Started():
                self._heading["model"] = event.model
                self._prompt_tokens = event.prompt_tokens
                return self.opening()
            case ChoiceEnd():
                self._ends[event.choice] = event
                if len(self._ends) == self._choices:
                    # It waits for `ReplyEnd`, since it may be the chunk that carries the timings.
                    self._last_choice = self.chunk_choice(event)
                    return b""
            case ReplyEnd():
                return self._closing(event)
        self._generated_tokens = getattr(event, "generated_tokens", self._generated_tokens)
        return self.chunk(self.chunk_choice(event))

    def heartbeat(self) -> bytes:
        unfinished = (index for index in range(self._choices) if index not in self._ends)
        return self.opening() or self.chunk(self.empty_choice(next(unfinished, self._choices - 1)))

    def error(self, error: CorralError) -> bytes:
        return frame(envelope(error, status_of(error))) + _DONE

    def chunk(self, choice: Mapping[str, Any], **extra: Any) -> bytes:
        options = self._body.stream_options
        if options.continuous_usage_stats:
            extra["usage"] = _counts(self._prompt_tokens, self._generated_tokens)
        elif options.include_usage:
            extra["usage"] = None
        return frame({**self._heading, "choices": [choice], **extra})

    def _closing(self, end: ReplyEnd) -> bytes:
        self._generated_tokens = end.usage.generated_tokens
        measured = measurements(end, [*self._ends.values()], self._body.profile)
        if not self._body.stream_options.include_usage:
            return self.chunk(self._last_choice, **measured) + _DONE
        usage = token_usage(end.usage, end.reasoning_tokens)
        last = frame({**self._heading, "choices": [], "usage": usage, **measured})
        return self.chunk(self._last_choice) + last + _DONE


def _scored_tokens(choice: Choice) -> int:
    return len(choice.logprobs) + len((choice.echo and choice.echo.logprobs) or ())
