"""llama-server's `POST /completion`, and its `POST /infill` for llama.vim and llama.vscode."""

from dataclasses import replace
from typing import Any, get_args

from fastapi import Request, Response
from msgspec import structs
from pydantic import AliasChoices, Field, model_validator

from app.api.bodies import Body, Count, Strings, example
from app.api.delivery import STREAM_DOCS, respond, while_connected
from app.api.generation import GenerationFields, TopLogprobs
from app.api.llamacpp.writer import ResultWriter
from app.api.prompts import RawPrompts, to_prompts
from app.api.routing import convert, json_response, json_router
from app.core.caller import Caller
from app.core.prompt import Prompt, Snippet, Text
from app.core.requests import CompletionRequest
from app.core.sampling import SamplerName
from app.service.service import Service

router = json_router(tags=["llama.cpp"])

# llama-server's defaults. Its temperature comes after the cuts.
DEFAULT_SAMPLING = {
    "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05,
    "samplers": get_args(SamplerName),
}  # fmt: skip
_HONOURED = ("t_max_predict_ms", "n_probs", "post_sampling_probs", "return_tokens")
# SillyTavern sends these to every server, and llama-server does not know them.
_FOREIGN = ("skip_special_tokens", "top_a")
# llama.cpp's `infill` sampler drops the tokens that are less likely than this.
_INFILL_MIN_P = 0.2


class ResultFields(GenerationFields):
    """The fields that `/completion` and `/infill` share."""

    unsupported = {
        name: rule
        for name, rule in GenerationFields.unsupported.items()
        if name not in (*_HONOURED, *_FOREIGN)
    }

    n_indent: Count = Field(0, description="Stop at a line that is indented by less than this.")
    t_max_predict_ms: float = Field(
        0, description="Stop at the first line's end that is this long after the first token."
    )
    n_probs: TopLogprobs = Field(
        0,
        validation_alias=AliasChoices("n_probs", "logprobs"),
        description="Report each token's probability, with this many alternatives.",
    )
    post_sampling_probs: bool = Field(False, description="Report them as the samplers left them.")
    return_tokens: bool = Field(False, description="Add the reply's token ids.")
    response_fields: Strings = Field([], description="Return only these, as in `timings/prompt_n`.")

    @model_validator(mode="after")
    def _allow_idle_n_keep(self) -> "ResultFields":
        """Scripts send it out of habit. Without a shift, every token is kept."""
        self.n_keep = self.n_keep if self.context_shift else 0
        return self

    def to_request(self) -> CompletionRequest:
        raise NotImplementedError

    def _request(self, prompts: list[str | Prompt]) -> CompletionRequest:
        fields = self.generation()
        stopping = fields["stopping"]
        fields["stopping"] = structs.replace(
            stopping,
            # Clients ask for no tokens to fill the cache, but the engine would skip that prefill.
            max_tokens=1 if stopping.max_tokens == 0 else stopping.max_tokens,
            min_indent=self.n_indent,
            line_seconds=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )
        return CompletionRequest(
            **fields,
            prompts=prompts,
            logprobs=self.n_probs or None,
            post_sampling=self.post_sampling_probs and self.n_probs > 0,
            with_tokens=self.return_tokens,
            is_open_ended=True,
        )


class RawCompletionBody(ResultFields):
    """Raw prompts to continue."""

    model_config = example(prompt="The capital of France is", n_predict=8)

    prompt: RawPrompts = Field(description="A text, ids, a mix, `{prompt_string}`, or a list.")

    def to_request(self) -> CompletionRequest:
        request = self._request(to_prompts(self.prompt, "prompt"))
        return replace(request, fallback_sampling=DEFAULT_SAMPLING, with_tokens=True)


class ExtraChunk(Body):
    """A piece of another file, or of a distant part of this one."""

    text: str
    filename: str = "tmp"


class InfillBody(ResultFields):
    """The code on each side of the cursor, and other code that may help."""

    model_config = example(input_prefix="def add(a, b):\n", input_suffix="\n", n_predict=16)

    input_prefix: str = Field(description="The lines before the cursor's.")
    prompt: str = Field("", description="The cursor's line, up to the cursor.")
    input_suffix: str = Field(description="The text after the cursor.")
    input_extra: list[ExtraChunk] = Field([], fail_fast=True, description="The oldest first.")

    @model_validator(mode="before")
    @classmethod
    def _replace_infill_sampler(cls, data: Any) -> Any:
        samplers = data.get("samplers") if isinstance(data, dict) else None
        if not isinstance(samplers, list) or "infill" not in samplers:
            return data
        others = [each for each in samplers if each not in ("infill", "min_p")]
        return {"min_p": _INFILL_MIN_P, **data, "samplers": [*others, "min_p"]}

    def to_request(self) -> CompletionRequest:
        prompt = Prompt(
            [Text(self.input_prefix + self.prompt, trusted=False)],
            suffix=self.input_suffix,
            snippets=[Snippet(chunk.filename, chunk.text) for chunk in self.input_extra],
            param="input_prefix",
        )
        return self._request([prompt])


@router.post("/completion", responses=STREAM_DOCS)
async def raw_completion(body: RawCompletionBody, request: Request) -> Response:
    """Continues raw prompts. Several completions come as a list."""
    return await _answer(body, request)


@router.post("/infill", responses=STREAM_DOCS)
async def infill(body: InfillBody, request: Request) -> Response:
    """Writes the code that belongs at the cursor. Several completions come as a list."""
    return await _answer(body, request)


async def _answer(body: ResultFields, request: Request) -> Response:
    service: Service = request.app.state.service
    caller: Caller = request.state.caller
    asked = await convert(request, body.to_request)
    events = service.complete(asked, caller)
    writer = ResultWriter(asked, body.response_fields, caller, returns_tokens=body.return_tokens)
    if body.stream or len(asked.prompts) * asked.n == 1:
        return await respond(request, events, writer, stream=body.stream)
    return json_response(await while_connected(request.receive, writer.results(events)))
