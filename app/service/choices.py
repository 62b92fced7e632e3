"""Turns a worker's deltas for one choice into reply events."""

from collections.abc import Container
from itertools import groupby
from typing import Any

from app.chat.chat_model import PreparedChat
from app.chat.formats.reasoning import ReasoningFormat
from app.core.events import Delta, Piece, StopReason, TokenLogprob
from app.core.replies import ReasoningDelta, ReplyEvent, TextDelta, ToolCallStart
from app.core.requests import ChatRequest


class CompletionProcessor:
    """Passes on all of a completion's text but control tokens, with every log-probability."""

    reasoning_tokens = 0
    made_whole_calls = False

    def __init__(self, choice: int, control_tokens: Container[str]) -> None:
        self._choice = choice
        self._control_tokens = control_tokens

    def process(self, delta: Delta, generated_tokens: int) -> list[ReplyEvent]:
        text = "".join([piece.text for piece in delta.pieces if not self._is_control(piece)])
        if not text and not delta.logprobs and not delta.ids:
            return []
        return [TextDelta(self._choice, text, delta.logprobs, generated_tokens, delta.ids)]

    def _is_control(self, piece: Piece) -> bool:
        return piece.special and piece.text in self._control_tokens


class ChatProcessor:
    """Splits one choice of a chat into reasoning, content and tool calls.

    As in OpenAI's API, only the content's tokens have log-probabilities.
    """

    def __init__(
        self, choice: int, chat: PreparedChat, request: ChatRequest, end_tokens: Container[str]
    ) -> None:
        reasoning_place = request.reasoning_place if request.include_reasoning else None
        self._end_tokens, self._end_ids = end_tokens, request.stopping.end_ids
        self.reasoning_tokens = 0
        self._choice = choice
        self._parser = chat.parser(choice)
        self._sends_reasoning = reasoning_place in ("apart", "both")
        self._inliner = None
        if reasoning_place in ("content", "both") and (tags := chat.spec.reasoning):
            is_open = chat.spec.continues and chat.spec.phase == "inside"
            self._inliner = _ReasoningInliner(tags, is_open=is_open)
        # These belong to tokens whose text the worker or the parser still holds back.
        self._logprobs: list[TokenLogprob] = []

    @property
    def made_whole_calls(self) -> bool:
        """Clients run the calls of a choice that ends in `tool_calls`, so none may be cut short."""
        return self._parser.called_tools and not self._parser.was_cut_in_call

    def process(self, delta: Delta, generated_tokens: int) -> list[ReplyEvent]:
        parser = self._parser
        was_reasoning = parser.in_reasoning
        parsed = parser.feed(delta.pieces)
        # A delta of several tokens may hold all of a short reasoning.
        is_reasoning = was_reasoning or parser.in_reasoning or ReasoningDelta in map(type, parsed)
        if delta.stop:
            parsed = [*parsed, *parser.flush()]
        if is_reasoning:
            self.reasoning_tokens += delta.tokens
        if delta.logprobs:
            self._logprobs += self._without_end(delta.logprobs, delta.stop)
            self._keep_only_content(parsed, is_reasoning)

        events: list[ReplyEvent] = []
        for event in parsed:
            if self._inliner and (text := self._inliner.before(event)):
                events.append(TextDelta(self._choice, text, None, generated_tokens))
            if isinstance(event, TextDelta):
                self._fill_in(event, generated_tokens)
            elif isinstance(event, ReasoningDelta):
                if not self._sends_reasoning:
                    continue
                event.generated_tokens = generated_tokens
            events.append(event)
        if self._inliner and not parser.in_reasoning and (text := self._inliner.close()):
            events.append(TextDelta(self._choice, text, None, generated_tokens))
        if delta.stop and self._logprobs and not parser.called_tools:
            events.append(self._fill_in(TextDelta(self._choice, ""), generated_tokens))
        return events

    def _fill_in(self, event: TextDelta, generated_tokens: int) -> TextDelta:
        """Adds what the parser does not know: the held log-probabilities and the token count."""
        event.logprobs, self._logprobs = self._logprobs or None, []
        event.generated_tokens = generated_tokens
        return event

    def _without_end(
        self, scored: list[TokenLogprob], stop: StopReason | None
    ) -> list[TokenLogprob]:
        # A complete grammar also stops with `end_token`, but with no such token.
        last = scored[-1].chosen.piece.decode(errors="replace")
        is_end = last in self._end_tokens or scored[-1].chosen.id in self._end_ids
        return scored[:-1] if stop == "stop_token" or is_end else scored

    def _keep_only_content(self, parsed: list[ReplyEvent], is_reasoning: bool) -> None:
        texts = [event.text for event in parsed if isinstance(event, TextDelta)]
        if is_reasoning or len(texts) < len(parsed):
            self._logprobs = _last_covering(self._logprobs, len("".join(texts).encode()))


ChoiceProcessor = CompletionProcessor | ChatProcessor


class _ReasoningInliner:
    """Writes reasoning back into the content, between the model's own tags."""

    def __init__(self, tags: ReasoningFormat, *, is_open: bool) -> None:
        self._tags = tags
        self._is_open = is_open

    def before(self, event: ReplyEvent) -> str:
        """The content to send ahead of a parsed event."""
        if not isinstance(event, ReasoningDelta):
            return self.close()
        was_open, self._is_open = self._is_open, True
        return event.text if was_open else self._tags.open + event.text

    def close(self) -> str:
        was_open, self._is_open = self._is_open, False
        return self._tags.close + self._tags.answer if was_open else ""


def _last_covering(logprobs: list[TokenLogprob], size: int) -> list[TokenLogprob]:
    """The fewest final tokens that hold `size` bytes."""
    start = len(logprobs)
    while start and size > 0:
        start -= 1
        size -= len(logprobs[start].chosen.piece)
    return logprobs[start:]


class ChunkBuffer:
    """Implements `min_chunk_tokens`: holds a choice's events until they cover enough tokens."""

    def __init__(self, min_tokens: int) -> None:
        self._min_tokens = min_tokens
        self._held: list[ReplyEvent] = []
        self._tokens = 0

    def add(self, events: list[ReplyEvent], delta: Delta) -> list[ReplyEvent]:
        self._held += events
        self._tokens += delta.tokens
        if self._tokens < self._min_tokens and not delta.stop:
            return []
        held, self._held, self._tokens = self._held, [], 0
        if len(held) < 2:
            return held
        return [event for _, run in groupby(held, type) for event in _merge(list(run))]


def _merge(run: list[Any]) -> list[ReplyEvent]:
    """Joins neighbouring events of one type."""
    last = run[-1]
    if isinstance(last, ToolCallStart):
        return run
    last.text = "".join(event.text for event in run)
    if isinstance(last, TextDelta):
        last.logprobs = [entry for event in run for entry in event.logprobs or ()] or None
        last.ids = [token for event in run for token in event.ids or ()] or None
    return [last]
