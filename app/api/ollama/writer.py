"""Writes a reply in Ollama's shape: one JSON object, or one on each line of a stream."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from app.api.delivery import Json, json_line
from app.api.errors import ollama_envelope
from app.api.logprobs import content_logprob, top_logprob
from app.api.ollama.prompts import Context
from app.core.caller import RequestRecord
from app.core.errors import CorralError
from app.core.events import Timings, TokenLogprob
from app.core.replies import (
    ReasoningDelta,
    ReplyEnd,
    ReplyEvent,
    ReplyEvents,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from app.core.requests import ToolCall
from app.service.collect import collect

NDJSON = "application/x-ndjson"
STREAM_DOCS: dict[int | str, Any] = {200: {"content": {NDJSON: {}}}}


def line(data: Any) -> bytes:
    return json_line(data) + b"\n"


def nanoseconds(seconds: float) -> int:
    """Never zero, because clients divide by a duration."""
    return max(round(seconds * 1e9), 1)


class OllamaWriter:
    """The base of both `ReplyWriter`s, which differ only in where they put the text."""

    def __init__(self, model: str, record: RequestRecord) -> None:
        # Clients expect the name back as they spelt it.
        self._model = model
        self._record = record
        self._arrived = time.perf_counter()
        # Ollama sends a call whole, so its pieces gather here until the next call or the end.
        self._call: ToolCallStart | None = None
        self._arguments: list[str] = []

    def reply(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        raise NotImplementedError

    def only_done(self, reason: str) -> Json:
        return self.reply() | {"done": True, "done_reason": reason}

    async def whole(self, events: ReplyEvents) -> Json:
        whole = await collect(events)
        (choice,) = whole.choices
        calls, unfinished = _describe_calls(choice.tool_calls)
        reply = self.reply(choice.text + unfinished, choice.reasoning, calls)
        if choice.logprobs:
            reply["logprobs"] = _describe_logprobs(choice.logprobs)
        return reply | self._totals(whole.end)

    def render(self, event: ReplyEvent) -> bytes:
        match event:
            case TextDelta():
                reply = self.reply(event.text)
                if event.logprobs:
                    reply["logprobs"] = _describe_logprobs(event.logprobs)
                return line(reply)
            case ReasoningDelta():
                return line(self.reply(thinking=event.text))
            case ToolCallStart():
                finished = self._unsent_call()
                self._call, self._arguments = event, []
                return finished
            case ToolCallArguments():
                self._arguments.append(event.text)
            case ReplyEnd():
                return self._unsent_call() + line(self.reply() | self._totals(event))
        return b""

    def heartbeat(self) -> bytes:
        return line(self.reply())

    def error(self, error: CorralError) -> bytes:
        return line(ollama_envelope(error))

    def _unsent_call(self) -> bytes:
        if not (start := self._call):
            return b""
        call = ToolCall(start.id, start.name, "".join(self._arguments))
        calls, unfinished = _describe_calls([call], start.index)
        return line(self.reply(unfinished, calls=calls))

    def _totals(self, end: ReplyEnd) -> Json:
        timings = self._record.timings or Timings()
        return {
            "done": True,
            "done_reason": "length" if end.choices[0].finish_reason == "length" else "stop",
            "total_duration": nanoseconds(time.perf_counter() - self._arrived),
            "load_duration": nanoseconds(self._record.timeline.seconds()["load"]),
            "prompt_eval_count": end.usage.prompt_tokens,
            "prompt_eval_cached_count": end.usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(timings.prefill),
            "eval_count": end.usage.generated_tokens,
            "eval_duration": nanoseconds(timings.decode),
        }


class ChatWriter(OllamaWriter):
    """The `ReplyWriter` of `/api/chat`."""

    def reply(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        if calls:
            message["tool_calls"] = calls
        now = datetime.now(UTC)
        return {"model": self._model, "created_at": now, "message": message, "done": False}


class GenerateWriter(OllamaWriter):
    """The `ReplyWriter` of `/api/generate`, which has no tools."""

    # The conversation before the response, and the prompt. A raw prompt's reply has no `context`.
    asked: tuple[Context, str] | None = None

    def __init__(self, model: str, record: RequestRecord) -> None:
        super().__init__(model, record)
        self._response: list[str] = []

    def reply(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        self._response.append(text)
        now = datetime.now(UTC)
        reply = {"model": self._model, "created_at": now, "response": text, "done": False}
        return reply | {"thinking": thinking} if thinking else reply

    def _totals(self, end: ReplyEnd) -> Json:
        if not self.asked:
            return super()._totals(end)
        earlier, prompt = self.asked
        context = Context(earlier.system, [*earlier.turns, (prompt, "".join(self._response))])
        return super()._totals(end) | {"context": context.pack()}


def _describe_calls(calls: Iterable[ToolCall], first: int = 0) -> tuple[list[Json], str]:
    """The whole calls, and the text of one that was cut short.

    Arguments go out as an object, so a client would take a part of them for the whole.
    """
    described, text = [], ""
    for index, call in enumerate(calls, first):
        try:
            arguments = msgspec.json.decode(call.arguments, type=dict)
        except msgspec.DecodeError:
            text += f'{{"name": {json_line(call.name).decode()}, "arguments": {call.arguments}'
        else:
            function = {"index": index, "name": call.name, "arguments": arguments}
            described.append({"id": call.id, "function": function})
    return described, text


def _describe_logprobs(entries: Iterable[TokenLogprob]) -> list[Any]:
    return [content_logprob(each) if each.top else top_logprob(each.chosen) for each in entries]
