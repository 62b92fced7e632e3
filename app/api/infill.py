"""`POST /infill`: llama-server's code completion, as llama.vim and llama.vscode use it."""

from collections import defaultdict
from typing import Any

from fastapi import Request, Response
from msgspec import structs
from pydantic import AliasChoices, Field, model_validator

from app.api.bodies import Body, Count, Strings, TokenLimit, example
from app.api.delivery import Json, frame, respond, while_connected
from app.api.deps import CallerDep, ServiceDep
from app.api.errors import openai_envelope, status_of
from app.api.generation import GenerationFields
from app.api.openai.writer import STREAM_DOCS
from app.api.routing import json_response, json_router
from app.core.caveats import Caveat, Caveats
from app.core.errors import CorralError
from app.core.events import StopReason
from app.core.prompt import Prompt, Snippet, Text
from app.core.replies import ChoiceEnd, ReplyEnd, ReplyEvent, ReplyEvents, Started, TextDelta
from app.core.requests import CompletionRequest
from app.service.collect import collect

router = json_router(tags=["Editors"])

_HONOURED = ("n_predict", "n_cmpl", "t_max_predict_ms")
# llama.cpp's `infill` sampler drops the tokens that are less likely than this.
_INFILL_MIN_P = 0.2
_STOP_TYPES: dict[StopReason, str] = {
    "end_token": "eos",
    "stop_token": "eos",
    "stop_string": "word",
}


class ExtraChunk(Body):
    """A piece of another file, or of a distant part of this one."""

    text: str
    filename: str = "tmp"


class InfillBody(GenerationFields):
    """The code on each side of the cursor, and other code that may help."""

    model_config = example(input_prefix="def add(a, b):\n", input_suffix="\n", n_predict=16)
    unsupported = {k: v for k, v in GenerationFields.unsupported.items() if k not in _HONOURED}

    input_prefix: str = Field(description="The lines before the cursor's.")
    prompt: str = Field("", description="The cursor's line, up to the cursor.")
    input_suffix: str = Field(description="The text after the cursor.")
    input_extra: list[ExtraChunk] = Field([], fail_fast=True, description="The oldest first.")
    max_tokens: TokenLimit | None = Field(
        None, validation_alias=AliasChoices("n_predict", "max_tokens")
    )
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n_cmpl", "n"))
    n_indent: Count = Field(0, description="Stop at a line that is indented by less than this.")
    t_max_predict_ms: float = Field(
        0, description="Stop at the first line's end that is this long after the first token."
    )
    response_fields: Strings = Field([], description="Return only these, as in `timings/prompt_n`.")

    @model_validator(mode="before")
    @classmethod
    def _replace_infill_sampler(cls, data: Any) -> Any:
        samplers = data.get("samplers") if isinstance(data, dict) else None
        if not isinstance(samplers, list) or "infill" not in samplers:
            return data
        others = [each for each in samplers if each not in ("infill", "min_p")]
        return {"min_p": _INFILL_MIN_P, **data, "samplers": [*others, "min_p"]}

    def to_request(self) -> CompletionRequest:
        fields = self.generation()
        stopping = fields["stopping"]
        fields["stopping"] = structs.replace(
            stopping,
            # Editors ask for no tokens to fill the cache, but the engine would skip that prefill.
            max_tokens=1 if stopping.max_tokens == 0 else stopping.max_tokens,
            min_indent=self.n_indent,
            line_seconds=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )
        prompt = Prompt(
            [Text(self.input_prefix + self.prompt, trusted=False)],
            suffix=self.input_suffix,
            snippets=[Snippet(chunk.filename, chunk.text) for chunk in self.input_extra],
            param="input_prefix",
        )
        return CompletionRequest(**fields, prompts=[prompt], is_open_ended=True)


@router.post("/infill", responses=STREAM_DOCS)
async def infill(
    body: InfillBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Writes the code that belongs at the cursor. Several completions come as a list."""
    events = service.complete(body.to_request(), caller)
    writer = InfillWriter(body.response_fields, caller.caveats)
    if body.stream or body.n == 1:
        return await respond(request, events, writer, stream=body.stream)
    return json_response(await while_connected(request.receive, writer.results(events)))


class InfillWriter:
    """The `ReplyWriter` of `/infill`."""

    def __init__(self, fields: list[str], caveats: Caveats) -> None:
        self._fields = fields
        self._caveats = caveats
        self._model = ""
        self._has_new_line: defaultdict[int, bool] = defaultdict(bool)

    async def whole(self, events: ReplyEvents) -> Json:
        return (await self.results(events))[0]

    async def results(self, events: ReplyEvents) -> list[Json]:
        reply = await collect(events)
        self._model = reply.model
        return [self._result(choice.text, choice.end, reply.end) for choice in reply.choices]

    def render(self, event: ReplyEvent) -> bytes:
        match event:
            case Started():
                self._model = event.model
            case TextDelta():
                self._has_new_line[event.choice] |= "\n" in event.text
                return frame({"index": event.choice, "content": event.text, "stop": False})
            case ReplyEnd():
                return b"".join(frame(self._result("", end, event)) for end in event.choices)
        return b""

    def heartbeat(self) -> bytes:
        return frame({"index": 0, "content": "", "stop": False})

    def error(self, error: CorralError) -> bytes:
        return frame(openai_envelope(error, status_of(error)))

    def _result(self, text: str, choice: ChoiceEnd, end: ReplyEnd) -> Json:
        usage = end.usage
        result = {
            "index": choice.choice,
            "content": text,
            "stop": True,
            "model": self._model,
            "tokens_predicted": usage.generated_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            # As in llama-server, this is what the cache holds afterwards, and not what was reused.
            "tokens_cached": usage.prompt_tokens + max(usage.generated_tokens - 1, 0),
            "has_new_line": "\n" in text or self._has_new_line[choice.choice],
            "truncated": choice.stop_reason == "context" or Caveat.TRUNCATED in self._caveats,
            "stop_type": _STOP_TYPES.get(choice.stop_reason, "limit"),
            "stopping_word": choice.stop_string or "",
            **end.measurements,
        }
        return _select(result, self._fields) if self._fields else result


def _select(result: Json, paths: list[str]) -> Json:
    """Each value under its whole path. A path that leads nowhere is left out."""
    flat = dict(result)
    for name, value in result.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{key}": inner for key, inner in value.items()}
    return {path: flat[path] for path in paths if path in flat}
