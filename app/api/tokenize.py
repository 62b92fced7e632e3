"""The tokenizer and the chat template, under both vLLM's and llama-server's field names."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Annotated, Any, NotRequired

from fastapi import Depends, Query, Request, Response
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from app.api.anthropic import routes as anthropic
from app.api.anthropic.request import MessagesBody
from app.api.bodies import Body, TokenIds, Unsupported, example
from app.api.delivery import Json, while_connected
from app.api.dialects import Dialect, dialect_of
from app.api.logprobs import spell
from app.api.openai.chat import ChatCompletionBody
from app.api.openai.conversation import ConversationFields
from app.api.openai.messages import ChatMessage
from app.api.openai.responses import routes as responses
from app.api.openai.responses.request import ResponsesBody
from app.api.routing import BodyChooser, CallerDep, ServiceDep, convert, json_response, json_router
from app.core.errors import InvalidRequestError
from app.core.events import Tokenized
from app.core.fairness import in_thread_if
from app.core.jobs import Tokenize
from app.core.prompt import Prompt, Text
from app.core.requests import ChatRequest

router = json_router(tags=["Tokenizer"])

# Spelling more tokens than this would hold up streams for milliseconds.
_INLINE_PIECES = 4096


class TokenOptions(Body):
    """How to tokenise, and what to give for each token."""

    add_special_tokens: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    parse_special: bool = Field(True, description="Read control tokens in the text as such.")
    return_token_strs: bool = Field(False, description="Add `token_strs`.")
    with_pieces: bool = Field(False, description="Give each token as `{id, piece}`.")

    def refuse_text_options(self) -> None:
        if self.add_special_tokens or not self.parse_special:
            param = "add_special_tokens" if self.add_special_tokens else "parse_special"
            raise InvalidRequestError(
                f"'{param}' applies to a text. Messages are tokenised exactly as in a chat.",
                param=param,
                code="unsupported_parameter",
            )


class TokenizeBody(ConversationFields, TokenOptions):
    """A text or a conversation to tokenise. Send one of `prompt`, `content` and `messages`.

    `add_special` is another name for `add_special_tokens`. An image appears as negative ids.
    """

    model_config = example(prompt="Hello, world.")
    unsupported = {"chat_template": Unsupported("Set it in the model's configuration.")}

    model: str | None = None
    prompt: str | None = Field(None, description="vLLM's name. Special tokens are added.")
    content: str | None = Field(None, description="llama-server's name. They are not added.")
    messages: list[ChatMessage] = Field([], fail_fast=True)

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
            return None
        add = param == "prompt" if self.add_special_tokens is None else self.add_special_tokens
        return Prompt([Text(getattr(self, param), self.parse_special)], add, param=param)


class ResponsesTokenizeBody(ResponsesBody, TokenOptions):
    """A body for `/v1/responses`, to tokenise."""


class MessagesTokenizeBody(MessagesBody, TokenOptions):
    """A body for `/v1/messages`, to tokenise."""


def _by_dialect(**bodies: type[Body]) -> BodyChooser:
    def choose(request: Request, value: dict[str, Any]) -> type[Body]:
        return bodies[dialect_of(request, value)]

    return BodyChooser(choose)


AnyTokenizeBody = Annotated[
    TokenizeBody | ResponsesTokenizeBody | MessagesTokenizeBody,
    _by_dialect(chat=TokenizeBody, responses=ResponsesTokenizeBody, anthropic=MessagesTokenizeBody),
]
AnyChatBody = Annotated[
    ChatCompletionBody | ResponsesBody | MessagesBody,
    _by_dialect(chat=ChatCompletionBody, responses=ResponsesBody, anthropic=MessagesBody),
]


class DetokenizeBody(Body):
    """Token ids to turn into text."""

    model_config = example(tokens=[100, 200])

    model: str | None = None
    tokens: TokenIds = Field(description="Ids in the model's vocabulary.")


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


async def _declare_dialect(
    dialect: Annotated[
        Dialect | None, Query(description="The body's API. By default its fields decide.")
    ] = None,
) -> None:
    """Documents the parameter that `dialect_of` reads."""


@router.post("/tokenize", response_model=TokenizeReply, dependencies=[Depends(_declare_dialect)])
async def tokenize(
    body: AnyTokenizeBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Gives the token ids of a text, or of a conversation as the model would read it."""
    with_pieces = body.with_pieces or body.return_token_strs
    if isinstance(body, TokenizeBody) and (prompt := body.raw_prompt()):
        work = service.tokenize(body.model, Tokenize(prompt, with_pieces), caller)
    else:
        body.refuse_text_options()
        chat = await _to_chat(body, request)
        work = service.tokenize_chat(chat, caller, with_pieces=with_pieces)
    with _own_field_names(body):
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


@router.post("/apply-template", dependencies=[Depends(_declare_dialect)])
async def apply_template(
    body: AnyChatBody, request: Request, service: ServiceDep, caller: CallerDep
) -> RenderedPrompt:
    """Gives the prompt that the same body would get as a chat, a response or a message."""
    work = service.apply_template(await _to_chat(body, request), caller)
    with _own_field_names(body):
        return {"prompt": await while_connected(request.receive, work)}


@router.post("/v1/chat/completions/input_tokens")
async def count_chat_tokens(
    body: ChatCompletionBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Json:
    """Counts the tokens of the prompt that a chat would get."""
    work = service.count_tokens(await convert(request, body.to_request), caller)
    count = await while_connected(request.receive, work)
    return {"object": "response.input_tokens", "input_tokens": count}


async def _to_chat(body: AnyChatBody | TokenizeBody, request: Request) -> ChatRequest:
    match body:
        case ResponsesBody():
            return await responses.to_chat(body, request)
        case MessagesBody():
            return await anthropic.to_chat(body, request)
        case TokenizeBody():
            return await convert(request, partial(body.to_chat, model=body.model))
    return await convert(request, body.to_request)


def _own_field_names(body: Body) -> AbstractContextManager[None]:
    return responses.messages_as_input() if isinstance(body, ResponsesBody) else nullcontext()


def _describe(result: Tokenized, context: int, body: TokenOptions) -> TokenizeReply:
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
