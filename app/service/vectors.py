"""Runs embedding and reranking jobs, and normalises their results."""

import math
import struct
from dataclasses import dataclass

from app.core.caller import Caveat
from app.core.errors import InvalidRequestError, WorkerError
from app.core.events import Ranks, Vectors
from app.core.fairness import in_thread_if
from app.core.jobs import Embed, Rerank
from app.service.leased_model import BatchResult, LeasedModel

# This much takes about a millisecond. For less, a thread costs more than it saves.
INLINE_VECTOR_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class Rank:
    """A document's index in the request, and the reranker's score for it."""

    index: int
    logit: float

    @property
    def relevance(self) -> float:
        """The logit's sigmoid, in a form that cannot overflow."""
        odds = math.exp(-abs(self.logit))
        return (1 if self.logit >= 0 else odds) / (1 + odds)


async def embed(leased: LeasedModel, job: Embed, dimensions: int | None) -> BatchResult[bytes]:
    """Returns vectors of unit length, as little-endian float32."""
    _check_token_ids(leased, job)
    size = leased.info.embedding_size
    dimensions = dimensions or size
    if dimensions > size:
        raise InvalidRequestError(
            f"'dimensions' is {dimensions}, but this model's vectors have {size}.",
            param="dimensions",
        )
    answer = await leased.ask(job, Vectors)
    leased.caller.caveats.add(Caveat.TRUNCATED, answer.truncated)
    raw = answer.vectors
    vectors = await in_thread_if(
        sum(map(len, raw)) > INLINE_VECTOR_BYTES,
        lambda: [_unit_length(vector, dimensions) for vector in raw],
    )
    return leased.result(vectors)


async def rerank(leased: LeasedModel, job: Rerank) -> BatchResult[Rank]:
    """Returns the documents' ranks, the most relevant first."""
    if not job.documents:
        # A search that found nothing is not a mistake.
        return leased.result([])
    answer = await leased.ask(job, Ranks)
    leased.caller.caveats.add(Caveat.TRUNCATED, answer.truncated)
    logits = answer.logits
    _require_finite(sum(logits))
    ranks = [Rank(index, logit) for index, logit in enumerate(logits)]
    return leased.result(sorted(ranks, key=lambda rank: -rank.logit))


def _check_token_ids(leased: LeasedModel, job: Embed) -> None:
    if leased.target.settings.native_token_ids or list not in map(type, job.inputs):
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
