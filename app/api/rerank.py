"""`POST /v1/rerank`, in the shape that Jina and Cohere share."""

from typing import NotRequired

from fastapi import Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from app.api.bodies import Body, Unsupported, example
from app.api.deps import CallerDep, ServiceDep
from app.api.openai.embeddings import InputUsage, input_usage
from app.api.routing import json_response, json_router
from app.api.sse import while_connected
from app.service.vectors import RerankRequest

router = json_router(tags=["Scoring"])

_USE_TRUNCATE = Unsupported("Use 'truncate': true.")


class Document(TypedDict):
    text: str


class RerankBody(Body):
    model_config = example(query="What do bees make?", documents=["Honey.", "The train is late."])
    unsupported = {
        "max_tokens_per_doc": _USE_TRUNCATE,
        "truncate_prompt_tokens": _USE_TRUNCATE,
        "max_chunks_per_doc": Unsupported("Split long documents first.", harmless=(1,)),
        "rank_fields": Unsupported("Only 'text' is ranked.", harmless=([], ["text"])),
    }

    model: str | None = None
    query: str
    documents: list[str | Document] = Field(fail_fast=True)
    top_n: int = Field(0, ge=0, description="Return only this many of the best; 0 returns all.")
    return_documents: bool = False
    truncate: bool = Field(
        False, description="Cut a pair that is too long, instead of refusing it."
    )


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    logit: float
    document: NotRequired[Document]


class RerankReply(TypedDict):
    """Clients disagree on the name of the list, so `results` and `data` are the same."""

    id: str
    model: str
    results: list[RerankResult]
    data: list[RerankResult]
    usage: InputUsage


@router.post("/v1/rerank", response_model=RerankReply)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(
    body: RerankBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Orders documents by their relevance to a query, the best first."""
    texts = [each if isinstance(each, str) else each["text"] for each in body.documents]
    asked = RerankRequest(
        model=body.model or None, query=body.query, documents=texts, truncate=body.truncate
    )
    ranking = await while_connected(request.receive, service.rerank(asked, caller))
    results: list[RerankResult] = [
        {"index": rank.index, "relevance_score": rank.relevance, "logit": rank.logit}
        for rank in ranking.ranks[: body.top_n or None]
    ]
    if body.return_documents:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    usage = input_usage(ranking.prompt_tokens)
    return json_response(
        RerankReply(
            id=caller.request_id, model=ranking.model, results=results, data=results, usage=usage
        )
    )
