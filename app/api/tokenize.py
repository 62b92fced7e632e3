"""The tokenizer and the chat template, under both vLLM's and llama-server's field names."""

from typing import Annotated, NotRequired

from fastapi import Query, Request, Response
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from app.api.bodies import Body, TokenIds, Unsupported, example
from app.api.delivery import while_connected
from app.api.deps import CallerDep, ServiceDep
from app.api.openai.chat import ChatCompletionBody
from app.api.openai.conversation import ConversationFields
from app.api.openai.logprobs import spell
from app.api.openai.messages import ChatMessage
from app.api.routing import convert, json_response, json_router
from app.core.errors import InvalidRequestError
from app.core.events import Tokenized
from app.core.jobs import Tokenize
from app.core.prompt import Prompt, Text
from app.service.threads import in_thread_if

router = json_router(tags=["Tokenizer"])

# Spelling more tokens than this would hold up streams for milliseconds.
_INLINE_PIECES = 4096


class TokenizeBody(ConversationFields):
    """A text or a conversation to tokenise. Send one of `prompt`, `content` and `messages`."""

    model_config = example(prompt="Hello, world.")
    unsupported = {"chat_template": Unsupported("Set it in the model's configuration.")}

    model: str | None = None
    prompt: str | None = Field(None, description="vLLM's name. Special tokens are added.")
    content: str | None = Field(None, description="llama-server's name. They are not added.")
    messages: list[ChatMessage] = Field([], fail_fast=True)
    add_special_tokens: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    parse_special: bool = Field(True, description="Read control tokens in the text as such.")
    return_token_strs: bool = Field(False, description="Add `token_strs`.")
    with_pieces: bool = Field(False, description="Give each token as `{id, piece}`.")

    def raw_prompt(self) -> Prompt | None:
        """The text as a prompt, or None if the body has messages instead."""
        given = [
            name for name in ("prompt", "content", "messages") if name in self.model_fields_set
        ]
        if len(given) != 1:
            raise InvalidRequestError(
                "Send exactly one of 'prompt', 'content' and 'messages'.", param="prompt"
            )
        (param,) = given
        if param == "messages":
            self._refuse_text_options()
            return None
        add = param == "prompt" if self.add_special_tokens is None else self.add_special_tokens
        return Prompt([Text(getattr(self, param), self.parse_special)], add, param=param)

    def _refuse_text_options(self) -> None:
        if self.add_special_tokens or not self.parse_special:
            param = "add_special_tokens" if self.add_special_tokens else "parse_special"
            raise InvalidRequestError(
                f"'{param}' applies to a text. Messages are tokenised exactly as in a chat.",
                param=param,
                code="unsupported_parameter",
            )


class DetokenizeBody(Body):
    """Token ids to turn into text."""

    model_config = example(tokens=[100, 200])

    model: str | None = None
    tokens: TokenIds


class TokenPiece(TypedDict):
    """A token and its text. A piece that is not whole UTF-8 is a list of bytes."""

    id: int
    piece: str | list[int]


class TokenizeReply(TypedDict):
    """The tokens, their number, and the model's context length."""

    tokens: list[int] | list[TokenPiece]
    count: int
    max_model_len: int
    token_strs: NotRequired[list[str]]


class DetokenizeReply(TypedDict):
    """The same text under vLLM's name and llama-server's."""

    prompt: str
    content: str


class TokenizerInfo(TypedDict):
    """A model's special tokens, chat template and sizes."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    vocab_size: int
    model_max_length: int


class RenderedPrompt(TypedDict):
    """The text that the chat template produced."""

    prompt: str


@router.post("/tokenize", response_model=TokenizeReply)
async def tokenize(
    body: TokenizeBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Gives the token ids of a text, or of a conversation as the model would read it."""
    with_pieces = body.with_pieces or body.return_token_strs
    if prompt := body.raw_prompt():
        work = service.tokenize(body.model, Tokenize(prompt, with_pieces), caller)
    else:
        chat = await convert(request, lambda: body.to_chat(model=body.model))
        work = service.tokenize_chat(chat, caller, with_pieces=with_pieces)
    result, info = await while_connected(request.receive, work)
    is_large = len(result.pieces or ()) > _INLINE_PIECES
    return json_response(
        await in_thread_if(is_large, lambda: _describe(result, info.context, body))
    )


@router.post("/detokenize")
async def detokenize(
    body: DetokenizeBody, request: Request, service: ServiceDep, caller: CallerDep
) -> DetokenizeReply:
    """Gives the text of token ids, with control tokens spelt out."""
    work = service.detokenize(body.model, body.tokens, caller)
    text = await while_connected(request.receive, work)
    return {"prompt": text, "content": text}


@router.get("/tokenizer_info")
async def tokenizer_info(
    request: Request,
    service: ServiceDep,
    caller: CallerDep,
    model: Annotated[str, Query(description="Leave it out for the default model.")] = "",
) -> TokenizerInfo:
    """Gives a model's special tokens and chat template, loading it if need be."""
    info = await while_connected(request.receive, service.describe(model, caller))
    return {
        "bos_token": info.vocabulary.bos,
        "eos_token": info.vocabulary.eos,
        "pad_token": info.vocabulary.pad,
        "chat_template": info.chat_template,
        "vocab_size": info.vocabulary.size,
        "model_max_length": info.context,
    }


@router.post("/apply-template")
async def apply_template(
    body: ChatCompletionBody, request: Request, service: ServiceDep, caller: CallerDep
) -> RenderedPrompt:
    """Gives the prompt that the same body would get at /v1/chat/completions."""
    work = service.apply_template(await convert(request, body.to_request), caller)
    return {"prompt": await while_connected(request.receive, work)}


def _describe(result: Tokenized, context: int, body: TokenizeBody) -> TokenizeReply:
    ids, pieces = result.ids, result.pieces or []
    reply: TokenizeReply = {"tokens": ids, "count": len(ids), "max_model_len": context}
    if body.return_token_strs:
        reply["token_strs"] = [spell(piece) for piece in pieces]
    if body.with_pieces:
        reply["tokens"] = [_token_piece(*token) for token in zip(ids, pieces, strict=True)]
    return reply


def _token_piece(token: int, piece: bytes) -> TokenPiece:
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
