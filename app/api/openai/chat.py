"""`POST /v1/chat/completions`."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from fastapi import Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from app.api.bodies import Unsupported, example
from app.api.delivery import STREAM_DOCS, Json, respond
from app.api.generation import GenerationFields, TopLogprobs
from app.api.logprobs import ChatLogprobs, chat_logprobs
from app.api.openai.conversation import ConversationFields
from app.api.openai.writer import ChoicesWriter, GeneratedReply
from app.api.routing import CallerDep, ServiceDep, convert, json_router
from app.core.errors import InvalidRequestError
from app.core.replies import (
    ChoiceEnd,
    FinishReason,
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from app.core.requests import ChatRequest, ReasoningPlace
from app.service.collect import Choice

router = json_router(tags=["OpenAI"])

_REASONING_PLACES: dict[str, ReasoningPlace] = {"none": "content", "deepseek-legacy": "both"}


class ChatCompletionBody(GenerationFields, ConversationFields):
    """A conversation to continue, in OpenAI's format."""

    model_config = example(messages=[{"role": "user", "content": "Name a tree."}], max_tokens=32)
    unsupported = {
        **GenerationFields.unsupported,
        "audio": Unsupported(),
        "modalities": Unsupported("Replies are text.", harmless=([], ["text"])),
        "web_search_options": Unsupported(),
        "moderation": Unsupported(),
        "chat_template": Unsupported("Set it in the model's configuration."),
        "add_special_tokens": Unsupported("The template decides.", harmless=(False,)),
        "documents": Unsupported("Put them in 'chat_template_kwargs'.", harmless=([],)),
        "echo": Unsupported("Use /v1/completions.", harmless=(False,)),
        "suffix": Unsupported("Use /v1/completions.", harmless=("",)),
    }

    logprobs: bool = Field(False, description="Score the tokens of the content.")
    top_logprobs: TopLogprobs = 0
    verbose: bool = Field(False, description="Add the prompt to the reply, in `__verbose`.")
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = Field(
        "auto", description="`none` leaves reasoning in the content, and `deepseek-legacy` in both."
    )

    def to_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError(
                "'top_logprobs' needs 'logprobs': true.", param="top_logprobs"
            )
        return self.to_chat(
            **self.generation(),
            logprobs=self.top_logprobs if self.logprobs else None,
            reasoning_place=_REASONING_PLACES.get(self.reasoning_format, "apart"),
            verbose=self.verbose,
        )


ChatFinishReason = FinishReason | Literal["function_call"]


class FunctionCall(TypedDict):
    """The function that the model called. `arguments` is JSON text."""

    name: str
    arguments: str


class ReplyToolCall(TypedDict):
    """A tool call that the client should run."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class ReplyMessage(TypedDict):
    """The model's message. `reasoning` and `reasoning_content` hold the same text."""

    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ReplyToolCall]]
    function_call: NotRequired[FunctionCall]


class ChatChoice(TypedDict):
    """One of the `n` replies."""

    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatCompletion(GeneratedReply):
    """A reply that is not streamed."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=STREAM_DOCS)
async def create_chat_completion(
    body: ChatCompletionBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Continues a conversation, with tools, reasoning, images and structured output."""
    events = service.chat(await convert(request, body.to_request), caller)
    return await respond(request, events, ChatWriter(body, caller.service_tier), stream=body.stream)


class ChatWriter(ChoicesWriter):
    """The `ReplyWriter` of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatCompletionBody, service_tier: str) -> None:
        super().__init__(body, body.n, service_tier)
        self._wants_logprobs = body.logprobs
        self._uses_functions = body.uses_functions
        self._unopened = range(body.n)

    def opening(self) -> bytes:
        # Clients need each role exactly once, and the choices to first appear in order.
        unopened, self._unopened = self._unopened, range(0)
        role = {"role": "assistant", "content": ""}
        return b"".join(self.chunk(_delta(index, role)) for index in unopened)

    def whole_choice(self, choice: Choice) -> ChatChoice:
        content = choice.text or (None if choice.tool_calls else "")
        message: ReplyMessage = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = message["reasoning"] = choice.reasoning
        if choice.tool_calls and self._uses_functions:
            call = choice.tool_calls[0]
            message["function_call"] = {"name": call.name, "arguments": call.arguments}
        elif choice.tool_calls:
            message["tool_calls"] = [
                _tool_call(call.id, call.name, call.arguments) for call in choice.tool_calls
            ]
        return {
            "index": choice.end.choice,
            "message": message,
            "logprobs": chat_logprobs(choice.logprobs) if self._wants_logprobs else None,
            "finish_reason": self._finish_reason(choice.end),
        }

    def chunk_choice(self, event: ReplyEvent) -> Json:
        match event:
            case TextDelta(choice, text, logprobs):
                return _delta(
                    choice, {"content": text}, chat_logprobs(logprobs) if logprobs else None
                )
            case ReasoningDelta(choice, text):
                return _delta(choice, {"reasoning_content": text, "reasoning": text})
            case ToolCallStart(choice, index, call_id, name):
                return _delta(choice, self._call_delta(index, _tool_call(call_id, name, "")))
            case ToolCallArguments(choice, index, text):
                return _delta(choice, self._call_delta(index, {"function": {"arguments": text}}))
        assert isinstance(event, ChoiceEnd)
        return {**self.empty_choice(event.choice), "finish_reason": self._finish_reason(event)}

    def empty_choice(self, index: int) -> Json:
        return _delta(index, {})

    def _call_delta(self, index: int, call: Mapping[str, Any]) -> Json:
        if not self._uses_functions:
            return {"tool_calls": [{"index": index, **call}]}
        # A client would join a second call's name and arguments to the first's.
        return {} if index else {"function_call": call["function"]}

    def _finish_reason(self, end: ChoiceEnd) -> ChatFinishReason:
        is_older = self._uses_functions and end.finish_reason == "tool_calls"
        return "function_call" if is_older else end.finish_reason


def _delta(index: int, delta: Json, logprobs: ChatLogprobs | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _tool_call(call_id: str, name: str, arguments: str) -> ReplyToolCall:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
