"""`POST /v1/embeddings`."""

import base64
import struct
from typing import Literal

from fastapi import Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from app.api.bodies import Inputs, Unsupported, as_batch, example
from app.api.delivery import while_connected
from app.api.routing import json_list, json_response, json_router
from app.api.truncation import TruncationFields
from app.core.jobs import Embed
from app.service.defaults import PromptChoice
from app.service.service import Service
from app.service.vectors import INLINE_VECTOR_BYTES

router = json_router(tags=["OpenAI"])


class EmbeddingBody(TruncationFields):
    """The texts or token arrays to embed."""

    model_config = example(input=["pear", "plum"])
    unsupported = {
        "add_special_tokens": Unsupported("Send token ids, which get none.", harmless=(True,)),
        "normalize": Unsupported("Vectors always have unit length.", harmless=(True,)),
        "embd_normalize": Unsupported("Vectors always have unit length.", harmless=(2,)),
    }

    model: str | None = None
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep this many, and normalise again.")
    input_type: str | None = Field(
        None,
        description="Adds the model's prefix for `search_query`, `search_document` or the like.",
    )
    prompt_name: str | None = Field(
        None, description="Adds the model's prefix of this name. It overrides `input_type`."
    )

    def to_prompt(self) -> PromptChoice | None:
        if self.prompt_name:
            return PromptChoice(self.prompt_name, "prompt_name")
        return PromptChoice(self.input_type, "input_type") if self.input_type else None


class Embedding(TypedDict):
    """One input's vector, as numbers or as base64 of little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class InputUsage(TypedDict):
    """The number of tokens in the input."""

    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    """One embedding for each input, in order."""

    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage


def input_usage(tokens: int) -> InputUsage:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embeddings(body: EmbeddingBody, request: Request) -> Response:
    """Gives one vector of unit length for each input, pooled as the model prescribes."""
    # These come in bursts of tiny requests, where resolving dependencies is a fifth of our work.
    service: Service = request.app.state.service
    job = Embed(inputs=as_batch(body.input), truncation=body.to_truncation())
    work = service.embed(body.model, job, body.dimensions, request.state.caller, body.to_prompt())
    result = await while_connected(request.receive, work)
    encode = _base64 if body.encoding_format == "base64" else _floats

    def embedding(index: int) -> Embedding:
        return {"object": "embedding", "index": index, "embedding": encode(result.items[index])}

    is_large = sum(map(len, result.items)) > INLINE_VECTOR_BYTES
    data = await json_list(embedding, range(len(result.items)), is_large=is_large)
    usage = input_usage(result.usage.prompt_tokens)
    return json_response({"object": "list", "model": result.model, "data": data, "usage": usage})


def _base64(vector: bytes) -> str | list[float]:
    return base64.b64encode(vector).decode()


def _floats(vector: bytes) -> str | list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))
