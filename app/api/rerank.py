"""`POST /v1/rerank`, in the shape that Jina and Cohere share."""

from typing import Any, Literal, NotRequired

from fastapi import Request, Response
from msgspec import structs
from pydantic import AliasChoices, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from app.api.bodies import Count, Unsupported, example
from app.api.delivery import while_connected
from app.api.routing import CallerDep, ServiceDep, json_response, json_router
from app.api.truncation import TruncationFields
from app.api.usage import InputUsage, input_usage
from app.core.jobs import Rerank, Truncation

router = json_router(tags=["Scoring"])


class Document(TypedDict):
    """A document as an object."""

    text: str


class RerankBody(TruncationFields):
    """A query, and the documents to rank against it."""

    model_config = example(query="What do bees make?", documents=["Honey.", "The train is late."])
    unsupported = {
        "rank_fields": Unsupported("Only 'text' is ranked.", harmless=([], ["text"])),
    }

    model: str | None = None
    query: str = Field(description="The text that the documents are ranked against.")
    documents: list[str | Document] = Field(
        fail_fast=True,
        validation_alias=AliasChoices("documents", "texts"),
        description="Sent as `texts`, they get a bare list of `{index, score}` in reply.",
    )
    top_n: int = Field(0, ge=0, description="Return only this many of the best; 0 returns all.")
    return_documents: bool = Field(False, description="Add each result's `document`.")
    max_tokens_per_doc: Count = Field(0, description="Cut each document to this; 0 sets no limit.")
    max_tokens_per_query: Count = Field(0, description="Cut the query to this; 0 sets no limit.")
    max_chunks_per_doc: Count = Field(
        0, description="Score a document that is too long by the best of its first so many pieces."
    )

    return_text: bool = Field(False, description="With `texts`, add each result's `text`.")
    # Its value is read as `documents`. That it was sent decides the reply's shape.
    texts: SkipJsonSchema[Any] = None

    def to_truncation(self) -> Truncation:
        shared = super().to_truncation()
        return structs.replace(
            shared,
            # Cohere's clients send limits meant for its models, which may exceed this context.
            to_fit=True if self.max_tokens_per_doc or self.max_chunks_per_doc else shared.to_fit,
            query_tokens=self.max_tokens_per_query or None,
            document_tokens=self.max_tokens_per_doc or None,
            chunks=self.max_chunks_per_doc or 1,
        )


class RerankResult(TypedDict):
    """One document's score. `relevance_score` is the sigmoid of `logit`."""

    index: int
    relevance_score: float
    logit: float
    document: NotRequired[Document]


class RerankReply(TypedDict):
    """The documents, best first. Clients differ on the name, so `results` and `data` are equal."""

    id: str
    object: Literal["list"]
    model: str
    results: list[RerankResult]
    data: list[RerankResult]
    usage: InputUsage


@router.post("/v1/rerank", response_model=RerankReply)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
async def rerank(
    body: RerankBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Orders documents by their relevance to a query, the best first.

    Truncation cuts the document, and also cuts to half of the room a query that would fill it.
    """
    texts = [each if isinstance(each, str) else each["text"] for each in body.documents]
    job = Rerank(query=body.query, documents=texts, truncation=body.to_truncation())
    ranking = await while_connected(request.receive, service.rerank(body.model, job, caller))
    results: list[RerankResult] = [
        {"index": rank.index, "relevance_score": rank.relevance, "logit": rank.logit}
        for rank in ranking.items[: body.top_n or None]
    ]
    if body.texts is not None:
        # The shape of Text Embeddings Inference, which llama-server gives too.
        return json_response(
            [
                {"index": each["index"], "score": each["relevance_score"]}
                | ({"text": texts[each["index"]]} if body.return_text else {})
                for each in results
            ]
        )
    if body.return_documents:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    usage = input_usage(ranking.usage.prompt_tokens)
    return json_response(
        RerankReply(
            id=caller.request_id,
            object="list",
            model=ranking.model,
            results=results,
            data=results,
            usage=usage,
        )
    )
