"""What chat and completion replies share: their heading, usage, telemetry and chunk order."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NotRequired

from typing_extensions import TypedDict

from app.api.delivery import DONE, Json, frame
from app.api.errors import openai_envelope, status_of
from app.api.generation import GenerationFields
from app.api.routing import json_list
from app.core.errors import CorralError
from app.core.events import Usage
from app.core.replies import ChoiceEnd, ReplyEnd, ReplyEvent, ReplyEvents, Started
from app.service.collect import Choice, collect
from app.service.telemetry import ReplyProfile, ReplyTimings

# Rendering more log-probabilities than this would hold up other streams for milliseconds.
_INLINE_LOGPROBS = 256

STREAM_DOCS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply. With `stream`, its chunks as events, ending in `[DONE]`.",
        "content": {"text/event-stream": {}},
    }
}


class PromptTokensDetails(TypedDict):
    """How many of the prompt's tokens came from the prefix cache."""

    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    """How many of the generated tokens were reasoning, and how much of a prediction came true."""

    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class TokenUsage(TypedDict):
    """The tokens that a request used."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class GeneratedReply(TypedDict):
    """The fields that chat completions and completions share."""

    id: str
    created: int
    model: str
    service_tier: str
    usage: TokenUsage
    timings: ReplyTimings
    profile: NotRequired[ReplyProfile]


def token_usage(usage: Usage, reasoning_tokens: int = 0) -> TokenUsage:
    return {
        **_counts(usage.prompt_tokens, usage.generated_tokens),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def _counts(prompt: int, generated: int) -> TokenUsage:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }


class ChoicesWriter(ABC):
    """The base `ReplyWriter` of replies that have `choices`. A subclass gives those their shape."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationFields, choices: int, service_tier: str) -> None:
        self._options = body.stream_options
        self._choices = choices
        self._heading = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": body.model or "",
            "service_tier": service_tier,
        }
        self._prompt_tokens = 0
        self._generated_tokens = 0
        self._ended: set[int] = set()
        self._last_choice: Mapping[str, Any] = {}

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Mapping[str, Any]: ...

    @abstractmethod
    def chunk_choice(self, event: ReplyEvent) -> Mapping[str, Any]: ...

    @abstractmethod
    def empty_choice(self, index: int) -> Mapping[str, Any]: ...

    def opening(self) -> bytes:
        return b""

    async def whole(self, events: ReplyEvents) -> Json:
        reply = await collect(events)
        is_large = sum(map(_scored_tokens, reply.choices)) > _INLINE_LOGPROBS
        return {
            **self._heading,
            "object": self.whole_object,
            "model": reply.model,
            "choices": await json_list(self.whole_choice, reply.choices, is_large=is_large),
            "usage": token_usage(reply.end.usage, reply.end.reasoning_tokens),
            **reply.end.measurements,
        }

    def render(self, event: ReplyEvent) -> bytes:
        match event:
            case Started():
                self._heading["model"] = event.model
                self._prompt_tokens = event.prompt_tokens
                return self.opening()
            case ChoiceEnd():
                self._ended.add(event.choice)
                if len(self._ended) == self._choices:
                    # It waits for `ReplyEnd`, since it may be the chunk that carries the timings.
                    self._last_choice = self.chunk_choice(event)
                    return b""
            case ReplyEnd():
                return self._closing(event)
        self._generated_tokens = getattr(event, "generated_tokens", self._generated_tokens)
        return self.chunk(self.chunk_choice(event))

    def heartbeat(self) -> bytes:
        unfinished = (index for index in range(self._choices) if index not in self._ended)
        return self.opening() or self.chunk(self.empty_choice(next(unfinished, self._choices - 1)))

    def error(self, error: CorralError) -> bytes:
        return frame(openai_envelope(error, status_of(error))) + DONE

    def chunk(self, choice: Mapping[str, Any], **extra: Any) -> bytes:
        if self._options.continuous_usage_stats:
            extra["usage"] = _counts(self._prompt_tokens, self._generated_tokens)
        elif self._options.include_usage:
            extra["usage"] = None
        return frame({**self._heading, "choices": [choice], **extra})

    def _closing(self, end: ReplyEnd) -> bytes:
        self._generated_tokens = end.usage.generated_tokens
        if not self._options.include_usage:
            return self.chunk(self._last_choice, **end.measurements) + DONE
        usage = token_usage(end.usage, end.reasoning_tokens)
        last = frame({**self._heading, "choices": [], "usage": usage, **end.measurements})
        return self.chunk(self._last_choice) + last + DONE


def _scored_tokens(choice: Choice) -> int:
    return len(choice.logprobs) + len((choice.echo and choice.echo.logprobs) or ())
