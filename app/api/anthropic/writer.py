"""Writes reply events as an Anthropic message, whole or streamed."""

import secrets

from pydantic_core import from_json

from app.api.delivery import Json, frame
from app.api.errors import anthropic_envelope, status_of
from app.core.errors import CorralError
from app.core.events import Usage
from app.core.replies import (
    ChoiceEnd,
    ReasoningDelta,
    ReplyEnd,
    ReplyEvent,
    ReplyEvents,
    Started,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from app.service.collect import collect

# Some clients drop a thinking block that has no signature. None is ever checked.
_SIGNATURE = "unsigned"
# Anthropic's schemas, plain and beta, require these keys even where nothing of the kind happened.
_NO_STOP = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_NO_USAGE = dict.fromkeys(("server_tool_use", "fallback_credit", "iterations"))
_NO_HOSTING = dict.fromkeys(("cache_creation", "inference_geo", "speed"))


class MessageWriter:
    """The `ReplyWriter` of `/v1/messages`. It tracks the one content block that is open."""

    def __init__(self, request_id: str, *, background: bool = False) -> None:
        self._tier = "batch" if background else "standard"
        self._request_id = request_id
        self._index = -1
        self._open_type: str | None = None

    async def whole(self, events: ReplyEvents) -> Json:
        reply = await collect(events)
        (choice,) = reply.choices
        content: list[Json] = []
        if choice.reasoning:
            content.append(
                {"type": "thinking", "thinking": choice.reasoning, "signature": _SIGNATURE}
            )
        if choice.text:
            content.append(_text(choice.text))
        content += [
            _tool_use(call.id, call.name, _input(call.arguments)) for call in choice.tool_calls
        ]
        message = _message(
            reply.model, content, _usage(reply.end.usage, reply.end.reasoning_tokens), self._tier
        )
        return message | _stop(choice.end) | reply.end.measurements

    def render(self, event: ReplyEvent) -> bytes:
        match event:
            case TextDelta(text=text) if text:
                start = self._continue(_text(""))
                return start + self._delta("text_delta", text=text)
            case ReasoningDelta(text=text) if text:
                start = self._continue({"type": "thinking", "thinking": "", "signature": ""})
                return start + self._delta("thinking_delta", thinking=text, estimated_tokens=None)
            case ToolCallStart():
                return self._start(_tool_use(event.id, event.name, {}))
            case ToolCallArguments():
                return self._delta("input_json_delta", partial_json=event.text)
            case Started():
                # How much was cached is known only at the end, where these figures are replaced.
                usage = _usage(Usage(prompt_tokens=event.prompt_tokens), 0)
                usage["cache_read_input_tokens"] = None
                return _event("message_start", message=_message(event.model, [], usage, self._tier))
            case ChoiceEnd():
                return self._close()
            case ReplyEnd():
                totals = {
                    "delta": _NO_STOP | _stop(event.choices[0]),
                    "usage": _usage(event.usage, event.reasoning_tokens),
                    "context_management": None,
                    **event.measurements,
                }
                return _event("message_delta", **totals) + _event("message_stop")
        return b""

    def heartbeat(self) -> bytes:
        return _event("ping")

    def error(self, error: CorralError) -> bytes:
        return frame(anthropic_envelope(error, status_of(error), self._request_id), "error")

    def _continue(self, block: Json) -> bytes:
        return b"" if block["type"] == self._open_type else self._start(block)

    def _start(self, block: Json) -> bytes:
        closing = self._close()
        self._index += 1
        self._open_type = block["type"]
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **fields: str | None) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _close(self) -> bytes:
        kind, self._open_type = self._open_type, None
        if kind is None:
            return b""
        stop = _event("content_block_stop", index=self._index)
        if kind == "thinking":
            return self._delta("signature_delta", signature=_SIGNATURE) + stop
        return stop


def _event(kind: str, **fields: object) -> bytes:
    return frame({"type": kind, **fields}, kind)


def _message(model: str, content: list[Json], usage: Json, tier: str) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        **_NO_STOP,
        "usage": {**usage, **_NO_HOSTING, "service_tier": tier},
        "context_management": None,
        "diagnostics": None,
    }


def _text(text: str) -> Json:
    # The schema also allows null, but Vercel's AI SDK does not.
    return {"type": "text", "text": text, "citations": []}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    caller = {"type": "direct"}
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments, "caller": caller}


def _input(arguments: str) -> Json:
    """A call that was cut off keeps its finished fields, as it does in the SDK's stream helper."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _stop(end: ChoiceEnd) -> Json:
    if end.finish_reason == "tool_calls":
        reason = "tool_use"
    elif end.finish_reason == "length":
        reason = "model_context_window_exceeded" if end.stop_reason == "context" else "max_tokens"
    elif end.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
    else:
        reason = "end_turn"
    return {"stop_reason": reason}


def _usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        # Unlike OpenAI's, this count leaves out what was read from the cache.
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"thinking_tokens": reasoning_tokens},
        **_NO_USAGE,
    }
