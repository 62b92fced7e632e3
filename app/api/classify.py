"""`POST /v1/classify`."""

from typing import Annotated, Literal, NotRequired

from fastapi import Request, Response
from pydantic import AliasChoices, Field, field_validator
from typing_extensions import TypedDict

from app.api.bodies import Body, Strings, example
from app.api.delivery import while_connected
from app.api.generation import TopLogprobs
from app.api.logprobs import TopLogprob, spell, top_logprob
from app.api.routing import CallerDep, ServiceDep, json_list, json_response, json_router
from app.api.usage import TokenUsage, token_usage
from app.service.classify import ClassifyRequest, LabelScore

router = json_router(tags=["Scoring"])

# Rendering more candidates than this would hold up streams for milliseconds.
_INLINE_CANDIDATES = 2048


class ClassifyBody(Body):
    """Prompts to classify, as `input`, `prompt` or `prompts`, and any labels to choose among."""

    model_config = example(
        input=["Review: Loved it. Sentiment:"], labels=[" positive", " negative"]
    )

    model: str | None = None
    input: str | Strings = Field(validation_alias=AliasChoices("input", "prompts", "prompt"))
    labels: list[Annotated[str, Field(min_length=1, max_length=4096)]] = Field(
        [], fail_fast=True, description="Continuations to score, each with any leading space."
    )
    top_logprobs: TopLogprobs = 5
    apply_template: bool = Field(False, description="Send each prompt as a user's chat message.")
    cache_salt: str = Field("", max_length=1024, description="Only equal salts share prefixes.")

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels):
            raise ValueError("each label may appear only once")
        return labels


class ClassifyResult(TypedDict):
    """`token` is the likeliest next token, and `label` the likeliest of the labels."""

    index: int
    token: str
    token_id: int
    logprob: float
    top_logprobs: list[TopLogprob]
    label: NotRequired[str]
    labels: NotRequired[list[LabelScore]]


class ClassifyReply(TypedDict):
    """One result for each prompt, in order."""

    object: Literal["list"]
    model: str
    data: list[ClassifyResult]
    usage: TokenUsage


@router.post("/v1/classify", response_model=ClassifyReply)
async def classify(
    body: ClassifyBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Gives each prompt's next token and its labels' probabilities, all in one batch.

    Usage counts a prompt once more for each label, mostly as cached tokens.
    """
    asked = ClassifyRequest(
        model=body.model,
        prompts=[body.input] if isinstance(body.input, str) else body.input,
        labels=body.labels,
        top_logprobs=body.top_logprobs,
        apply_template=body.apply_template,
        cache_salt=body.cache_salt,
    )
    reply = await while_connected(request.receive, service.classify(asked, caller))

    def result(index: int) -> ClassifyResult:
        token, labels = reply.items[index].next_token, reply.items[index].labels
        described: ClassifyResult = {
            "index": index,
            "token": spell(token.chosen.piece),
            "logprob": token.chosen.logprob,
            "token_id": token.chosen.id,
            "top_logprobs": [top_logprob(candidate) for candidate in token.top],
        }
        if labels:
            described["label"] = max(labels, key=lambda score: score.logprob).label
            described["labels"] = labels
        return described

    is_large = len(reply.items) * body.top_logprobs > _INLINE_CANDIDATES
    data = await json_list(result, range(len(reply.items)), is_large=is_large)
    usage = token_usage(reply.usage)
    return json_response({"object": "list", "model": reply.model, "data": data, "usage": usage})
