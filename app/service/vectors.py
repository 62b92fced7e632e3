"""Embeddings and relevance scores."""

import math
import struct
from dataclasses import dataclass

from app.core.errors import InvalidRequestError, WorkerError
from app.core.events import Ranks, Vectors
from app.core.jobs import Embed, Rerank, Truncation
from app.service.threads import in_thread_if
from app.service.visit import Visit

# About a millisecond of arithmetic; a thread costs more than anything smaller.
INLINE_VECTOR_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingRequest:
    model: str | None
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncation: Truncation


@dataclass(frozen=True, slots=True)
class Embeddings:
    model: str
    # Little-endian float32, of unit length.
    vectors: list[bytes]
    prompt_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RerankRequest:
    model: str | None
    query: str
    documents: list[str]
    truncation: Truncation


@dataclass(frozen=True, slots=True)
class Rank:
    index: int
    logit: float

    @property
    def relevance(self) -> float:
        """The logit's sigmoid, in a form that cannot overflow."""
        odds = math.exp(-abs(self.logit))
        return (1 if self.logit >= 0 else odds) / (1 + odds)


@dataclass(frozen=True, slots=True)
class Ranking:
    model: str
    # The most relevant first.
    ranks: list[Rank]
    prompt_tokens: int


async def embed(visit: Visit, request: EmbeddingRequest) -> Embeddings:
    _check_token_ids(visit, request.inputs)
    size = visit.info.embedding_size
    dimensions = request.dimensions or size
    if dimensions > size:
        raise InvalidRequestError(
            f"'dimensions' is {dimensions}, but this model's vectors have {size}.",
            param="dimensions",
        )
    job = Embed(inputs=request.inputs, truncation=request.truncation, tenant=visit.caller.name)
    raw = (await visit.ask(job, Vectors)).vectors
    vectors = await in_thread_if(
        sum(map(len, raw)) > INLINE_VECTOR_BYTES,
        lambda: [_unit_length(vector, dimensions) for vector in raw],
    )
    return Embeddings(visit.model, vectors, visit.usage.prompt_tokens)


async def rerank(visit: Visit, request: RerankRequest) -> Ranking:
    if not request.documents:
        # A search that found nothing is no mistake.
        return Ranking(visit.model, [], 0)
    job = Rerank(
        query=request.query,
        documents=request.documents,
        truncation=request.truncation,
        tenant=visit.caller.name,
    )
    logits = (await visit.ask(job, Ranks)).logits
    _require_finite(sum(logits))
    ranks = [Rank(index, logit) for index, logit in enumerate(logits)]
    ranks.sort(key=lambda rank: -rank.logit)
    return Ranking(visit.model, ranks, visit.usage.prompt_tokens)


def _check_token_ids(visit: Visit, inputs: list[str | list[int]]) -> None:
    if visit.target.settings.native_token_ids or all(isinstance(item, str) for item in inputs):
        return
    raise InvalidRequestError(
        "'input' holds token ids, which may come from another model's tokenizer. Send text "
        "(in LangChain, set check_embedding_ctx_length=False). If the ids are this model's own, "
        "set native_token_ids = true in its configuration.",
        param="input",
    )


def _unit_length(vector: bytes, dimensions: int) -> bytes:
    layout = f"<{dimensions}f"
    values = struct.unpack_from(layout, vector)
    length = math.hypot(*values) or 1.0
    _require_finite(length)
    return struct.pack(layout, *[value / length for value in values])


def _require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise WorkerError("The model produced NaN or infinity. Its file may be damaged.")
