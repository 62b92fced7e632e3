"""The bodies of `/api/chat` and `/api/generate`, and their conversion to requests."""

from typing import Any, Literal

from pydantic import Field

from app.api.bodies import Strings, Unsupported, example
from app.api.generation import TopLogprobs
from app.api.ollama.messages import OllamaMessage, OllamaTool, to_content, to_messages
from app.api.ollama.options import ModelFields
from app.core.errors import InvalidRequestError
from app.core.requests import ChatRequest, CompletionRequest, Message, OutputFormat
from app.hub.ollama import DEFAULT_SAMPLING


class ReplyFields(ModelFields):
    """The fields that a chat and a generation share."""

    unsupported = {
        "template": Unsupported("Set `chat_template` in the model's configuration.", ("",)),
        "context": Unsupported("Send the conversation's messages to /api/chat.", ([],)),
        "_debug_render_only": Unsupported("Use /apply-template.", (False,)),
    }

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = Field("", description="Or a JSON schema.")
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool = Field(True, description="Drop the oldest turns if there are too many.")
    shift: bool = Field(False, description="Drop older tokens when the reply fills the context.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    def is_empty(self) -> bool:
        """Whether it only asks that the model be loaded or unloaded."""
        raise NotImplementedError

    def to_request(self, model: str) -> ChatRequest | CompletionRequest:
        raise NotImplementedError

    def _generation(self, model: str) -> dict[str, Any]:
        """Keyword arguments of `GenerationRequest`."""
        schema = {"type": "object"} if self.format == "json" else self.format
        return {
            "model": model,
            "sampling": self.options.chosen_sampling(),
            "fallback_sampling": DEFAULT_SAMPLING,
            "stopping": self.options.stopping(shift=self.shift),
            "output_format": OutputFormat("json_schema", schema, "format") if schema else None,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def _chat(self, model: str, **conversation: Any) -> ChatRequest:
        return ChatRequest(
            **self._generation(model),
            **conversation,
            enable_thinking=None if self.think is None else bool(self.think),
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            truncate=self.truncate,
            expected_context=self.options.num_ctx,
        )


class OllamaChatBody(ReplyFields):
    """A conversation to continue."""

    model_config = example(model="chat", messages=[{"role": "user", "content": "Name a tree."}])

    messages: list[OllamaMessage] = Field([], fail_fast=True)
    tools: list[OllamaTool] = Field([], fail_fast=True)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_request(self, model: str) -> ChatRequest:
        tools = tuple(tool.to_tool() for tool in self.tools)
        return self._chat(model, messages=tuple(to_messages(self.messages)), tools=tools)


class OllamaGenerateBody(ReplyFields):
    """One prompt. It is sent as a user's message, unless `raw` or `suffix` is set."""

    model_config = example(model="chat", prompt="Name a tree.")

    prompt: str = ""
    suffix: str = Field("", description="The text after the gap, for fill-in-the-middle models.")
    system: str = ""
    images: Strings = Field([], description="Each in base64.")
    raw: bool = Field(False, description="Apply no chat template.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def to_request(self, model: str) -> ChatRequest | CompletionRequest:
        if self.raw or self.suffix:
            return self._completion(model)
        system = [Message("system", (self.system,))] if self.system else []
        question = Message("user", to_content(self.prompt, self.images))
        return self._chat(model, messages=(*system, question))

    def _completion(self, model: str) -> CompletionRequest:
        for name in ("system", "images", "think"):
            if getattr(self, name):
                raise InvalidRequestError(
                    f"'{name}' needs the chat template, which 'raw' and 'suffix' turn off.",
                    param=name,
                    code="unsupported_parameter",
                )
        return CompletionRequest(
            **self._generation(model),
            prompts=[self.prompt],
            suffix=self.suffix or None,
            is_open_ended=True,
        )
