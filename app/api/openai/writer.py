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
from app.api.usage import TokenUsage, token_counts, token_usage
from app.core.errors import CorralError
from app.core.replies import ChoiceEnd, ReplyEnd, ReplyEvent, ReplyEvents, Started
from app.service.collect import Choice, collect
from app.service.reply_processor import ReplyProfile, ReplyTimings

# Rendering more log-probabilities than this would hold up other streams for milliseconds.
_INLINE_LOGPROBS = 256


class GeneratedReply(TypedDict):
    """The fields that chat completions and completions share."""

    id: str
    created: int
    model: str
    service_tier: str
    usage: TokenUsage
    timings: ReplyTimings
    profile: NotRequired[ReplyProfile]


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
            extra["usage"] = token_counts(self._prompt_tokens, self._generated_tokens)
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
