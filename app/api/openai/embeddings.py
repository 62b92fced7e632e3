"""`POST /v1/embeddings`, and llama-server's `POST /embedding`."""

import base64
import struct
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import AliasChoices, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from app.api.bodies import Inputs, Unsupported, as_batch, example
from app.api.delivery import Json, while_connected
from app.api.prompts import RawPrompts, to_prompts
from app.api.routing import convert, json_list, json_response, json_router
from app.api.truncation import TruncationFields
from app.api.usage import InputUsage, input_usage
from app.core.jobs import Embed
from app.service.jobs import PromptChoice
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
    input: Inputs | RawPrompts = Field(
        validation_alias=AliasChoices("input", "content"),
        union_mode="left_to_right",
        description="A text or a list. Sent as `content`, it gets llama-server's reply.",
    )
    # Its value is read as `input`. That it was sent asks for llama-server's shape.
    content: SkipJsonSchema[Any] = None
    encoding_format: Literal["float", "base64"] = Field("float", description="How vectors come.")
    dimensions: int | None = Field(None, ge=1, description="Keep this many, and normalise again.")
    input_type: str | None = Field(
        None,
        description="Adds any prefix that the model has for `search_query`, `search_document`, "
        "`classification`, `clustering`, `query`, `document` or `passage`.",
    )
    prompt_name: str | None = Field(
        None, description="Adds the model's prefix of this name. It overrides `input_type`."
    )

    def to_job(self, *, is_llama_server: bool) -> Embed:
        """Only OpenAI's own forms of token ids may come from another tokenizer."""
        given: Any = self.input
        is_ids = isinstance(given, list) and (_are_ids(given) or all(map(_are_ids, given)))
        inputs = as_batch(given) if is_ids and not is_llama_server else to_prompts(given, "input")
        return Embed(inputs=[*inputs], truncation=self.to_truncation())

    def to_prompt(self) -> PromptChoice | None:
        if self.prompt_name:
            return PromptChoice(self.prompt_name, "prompt_name")
        return PromptChoice(self.input_type, "input_type") if self.input_type else None


class Embedding(TypedDict):
    """One input's vector, as numbers or as base64 of little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    """One embedding for each input, in order."""

    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embeddings(body: EmbeddingBody, request: Request) -> Response:
    """Gives one vector of unit length for each input, pooled as the model prescribes."""
    return await _embed(body, request, is_llama_server=body.content is not None)


@router.post("/embedding", tags=["llama.cpp"])
async def create_bare_embeddings(body: EmbeddingBody, request: Request) -> Response:
    """Gives the same vectors in llama-server's shape: a list, with each vector inside a list."""
    return await _embed(body, request, is_llama_server=True)


async def _embed(body: EmbeddingBody, request: Request, *, is_llama_server: bool) -> Response:
    # These come in bursts of tiny requests, where resolving dependencies is a fifth of our work.
    service: Service = request.app.state.service
    job = await convert(request, lambda: body.to_job(is_llama_server=is_llama_server))
    work = service.embed(body.model, job, body.dimensions, request.state.caller, body.to_prompt())
    result = await while_connected(request.receive, work)
    encode = _base64 if body.encoding_format == "base64" else _floats

    def embedding(index: int) -> Embedding | Json:
        if is_llama_server:
            return {"index": index, "embedding": [_floats(result.items[index])]}
        return {"object": "embedding", "index": index, "embedding": encode(result.items[index])}

    is_large = sum(map(len, result.items)) > INLINE_VECTOR_BYTES
    data = await json_list(embedding, range(len(result.items)), is_large=is_large)
    if is_llama_server:
        return json_response(data)
    usage = input_usage(result.usage.prompt_tokens)
    return json_response({"object": "list", "model": result.model, "data": data, "usage": usage})


def _are_ids(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(each, int) for each in items)


def _base64(vector: bytes) -> str | list[float]:
    return base64.b64encode(vector).decode()


def _floats(vector: bytes) -> str | list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))
