"""Writes reply events as a response object, or as the stream of events that builds one."""

import itertools
import time
from collections.abc import Callable
from contextlib import aclosing

from app.api.delivery import DONE, Json, frame
from app.api.errors import openai_envelope, status_of
from app.api.logprobs import content_logprob
from app.api.openai.responses.history import item_id, new_response_id
from app.api.openai.responses.output import (
    Answer,
    CustomCall,
    FunctionCall,
    OutputItem,
    Reasoning,
    SummarizedReasoning,
)
from app.api.openai.responses.request import ResponsesBody, echo_sampling
from app.api.openai.responses.tools import ToolRegistry
from app.core.caller import Caller
from app.core.errors import ContextOverflowError, CorralError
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

# A response's own error code comes from a short, closed list.
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseWriter:
    """The `ReplyWriter` of `/v1/responses`.

    `save` receives the finished response before the client does, and returns whether it was stored.
    """

    def __init__(
        self,
        body: ResponsesBody,
        registry: ToolRegistry,
        caller: Caller,
        save: Callable[[Json], bool],
    ) -> None:
        self._registry = registry
        self._record = caller.record
        self._save = save
        self._reasoning = Reasoning if body.reasoning.summary == "none" else SummarizedReasoning
        self._reasoning_tokens = 0
        self._open: OutputItem | None = None
        self._place: Json = {}
        self._numbers = itertools.count()
        self._created = False
        self._response: Json = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": body.model or "",
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            # Only the last event counts tokens, because Pydantic AI adds up every event's usage.
            "usage": _usage(Usage(), 0),
            "service_tier": caller.service_tier,
            **body.echo(),
        }

    async def whole(self, events: ReplyEvents) -> Json:
        async with aclosing(events):
            async for event in events:
                self._feed(event)
        return self._response

    def render(self, event: ReplyEvent) -> bytes:
        events = self._feed(event)
        if isinstance(event, Started):
            return self.heartbeat()
        return self._frames(events) + (DONE if isinstance(event, ReplyEnd) else b"")

    def heartbeat(self) -> bytes:
        kinds = ["in_progress"] if self._created else ["created", "in_progress"]
        self._created = True
        return self._frames([self._snapshot(kind) for kind in kinds])

    def error(self, error: CorralError) -> bytes:
        return self._frames(self._fail(error)) + DONE

    def _frames(self, events: list[Json]) -> bytes:
        return b"".join(
            frame({**event, "sequence_number": next(self._numbers)}, event["type"])
            for event in events
        )

    def _feed(self, event: ReplyEvent) -> list[Json]:
        match event:
            case TextDelta():
                return self._write(event)
            case ReasoningDelta(text=text) if text:
                self._reasoning_tokens = event.generated_tokens
                kind = self._reasoning
                opening = [] if isinstance(self._open, kind) else self._start(kind())
                return opening + self._add(text)
            case ToolCallStart():
                tool = self._registry.declared(event.name)
                return self._start((CustomCall if tool.custom else FunctionCall)(event.id, tool))
            case ToolCallArguments():
                return self._add(event.text)
            case Started():
                self._response["model"] = event.model
                if event.sampling:
                    self._response |= echo_sampling(event.sampling, event.max_tokens)
            case ChoiceEnd():
                return self._close("incomplete" if event.finish_reason == "length" else "completed")
            case ReplyEnd():
                return self._finish(event)
        return []

    def _fail(self, error: CorralError) -> list[Json]:
        status = status_of(error)
        code = _FAILURE_CODES.get(status, "server_error")
        if isinstance(error, ContextOverflowError):
            # Outside that list, but it is what OpenAI sends and what Codex looks for.
            code = error.default_code
        self._close("incomplete")
        usage = _usage(self._record.usage or Usage(), self._reasoning_tokens)
        self._response |= {"status": "failed", "store": False, "usage": usage}
        self._response["error"] = {"code": code, "message": error.message}
        # The specification has these fields flat; the SDKs raise only for a nested `error`.
        flat = {"code": error.code, "message": error.message, "param": error.param}
        return [
            {"type": "error", **flat, **openai_envelope(error, status)},
            self._snapshot("failed"),
        ]

    def _snapshot(self, kind: str) -> Json:
        # The Node SDK replaces what it has built with this, and then adds to the open item.
        unfinished = [self._item(self._open, "in_progress")] if self._open else []
        output = self._response["output"] + unfinished
        return {"type": f"response.{kind}", "response": self._response | {"output": output}}

    def _write(self, delta: TextDelta) -> list[Json]:
        opening = self._start(Answer()) if delta.text and not isinstance(self._open, Answer) else []
        if not isinstance(self._open, Answer):
            return []
        logprobs = [content_logprob(entry) for entry in delta.logprobs or ()]
        return opening + self._placed(self._open.add(delta.text, logprobs))

    def _start(self, item: OutputItem) -> list[Json]:
        closing = self._close("completed")
        index = len(self._response["output"])
        self._open = item
        own_id = item_id(item.id_prefix, self._response["id"], index)
        self._place = {"item_id": own_id, "output_index": index}
        added = self._item_event("added", item, "in_progress")
        return [*closing, added, *self._placed(item.opening())]

    def _add(self, text: str) -> list[Json]:
        assert self._open is not None
        return self._placed(self._open.add(text))

    def _close(self, status: str) -> list[Json]:
        item, self._open = self._open, None
        if item is None:
            return []
        closing = self._placed(item.closing())
        done = self._item_event("done", item, status)
        self._response["output"].append(done["item"])
        return [*closing, done]

    def _item_event(self, kind: str, item: OutputItem, status: str) -> Json:
        return {
            "type": f"response.output_item.{kind}",
            "output_index": self._place["output_index"],
            "item": self._item(item, status),
        }

    def _item(self, item: OutputItem, status: str) -> Json:
        return {"id": self._place["item_id"], "status": status, **item.fields()}

    def _placed(self, events: list[Json]) -> list[Json]:
        return [event | self._place for event in events]

    def _finish(self, end: ReplyEnd) -> list[Json]:
        response = self._response
        response |= {"usage": _usage(end.usage, end.reasoning_tokens), **end.measurements}
        if end.choices[0].finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        response["store"] = response["store"] and self._save(response)
        return [self._snapshot(response["status"])]


def _usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    }
