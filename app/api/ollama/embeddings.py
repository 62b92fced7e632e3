"""`POST /api/embed`, and the older `POST /api/embeddings`."""

import struct
import time

from fastapi import Request, Response
from pydantic import Field

from app.api.bodies import Count, Strings, example
from app.api.delivery import Json, while_connected
from app.api.ollama.names import find_model, pool_name
from app.api.ollama.options import ModelFields
from app.api.ollama.router import ollama_router
from app.api.ollama.writer import nanoseconds
from app.api.routing import json_list, json_response
from app.core.caller import Caller
from app.core.jobs import Embed, Truncation
from app.pool.pool import Pool
from app.service.service import Service
from app.service.vectors import INLINE_VECTOR_BYTES

router = ollama_router()


class OllamaEmbedBody(ModelFields):
    """The texts to embed."""

    model_config = example(model="embed", input=["pear", "plum"])

    input: str | Strings = []
    truncate: bool = Field(True, description="Cut a text that is too long, instead of refusing it.")
    dimensions: Count = Field(0, description="Keep this many, and normalise again. 0 keeps all.")


class OllamaEmbeddingBody(ModelFields):
    """One text to embed."""

    model_config = example(model="embed", prompt="pear")

    prompt: str = ""


@router.post("/embed")
async def ollama_embed(body: OllamaEmbedBody, request: Request) -> Response:
    """Gives one vector of unit length for each text. With none, it only loads the model."""
    arrived, record = time.perf_counter(), request.state.caller.record
    texts = [body.input] if isinstance(body.input, str) and body.input else body.input
    job = Embed(inputs=list(texts), truncation=Truncation(to_fit=body.truncate))
    vectors = await _embed(body, request, job, body.dimensions or None)
    is_large = sum(map(len, vectors)) > INLINE_VECTOR_BYTES
    reply: Json = {
        "model": body.model,
        "embeddings": await json_list(_floats, vectors, is_large=is_large),
    }
    if vectors:
        reply["total_duration"] = nanoseconds(time.perf_counter() - arrived)
        reply["load_duration"] = nanoseconds(record.timeline.seconds()["load"])
        reply["prompt_eval_count"] = record.usage.prompt_tokens
    return json_response(reply)


@router.post("/embeddings")
async def ollama_embeddings(body: OllamaEmbeddingBody, request: Request) -> Response:
    """Gives one text's vector, of unit length. By default, one that is too long is refused."""
    vectors = await _embed(body, request, Embed(inputs=[body.prompt] if body.prompt else []), None)
    return json_response({"embedding": _floats(vectors[0]) if vectors else []})


async def _embed(
    body: ModelFields, request: Request, job: Embed, dimensions: int | None
) -> list[bytes]:
    pool: Pool = request.app.state.pool
    service: Service = request.app.state.service
    caller: Caller = request.state.caller
    target = await find_model(pool, body.model, caller.models)
    body.warn_of_skipped(caller)
    vectors: list[bytes] = []
    if job.inputs:
        work = service.embed(pool_name(target), job, dimensions, caller)
        vectors = (await while_connected(request.receive, work)).items
    elif body.keep_alive != 0:
        await while_connected(request.receive, service.describe(pool_name(target), caller))
    pool.keep_alive(target.id, body.idle_seconds(caller))
    return vectors


def _floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)
