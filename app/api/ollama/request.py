"""The bodies of `/api/chat` and `/api/generate`, and their conversion to requests."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from app.api.bodies import Strings, TokenIds, Unsupported, example
from app.api.generation import TopLogprobs
from app.api.ollama.messages import OllamaMessage, OllamaTool, to_content, to_messages
from app.api.ollama.options import ModelFields
from app.api.ollama.prompts import Context, fill
from app.core.caller import Caller, Caveat
from app.core.errors import InvalidRequestError
from app.core.requests import ChatRequest, CompletionRequest, Message, OutputFormat
from app.hub.ollama import DEFAULT_SAMPLING

_LEVELS: dict[str, bool | str | None] = {
    **{level: level for level in ("minimal", "low", "medium", "high", "xhigh", "max")},
    **dict.fromkeys(("none", "off", "false"), False),
    "ultra": "max",
    "": None,
}


class ReplyFields(ModelFields):
    """The fields that a chat and a generation share."""

    unsupported = {"_debug_render_only": Unsupported("Use /apply-template.", (False,))}

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = Field("", description="Or a JSON schema.")
    think: bool | str | None = Field(None, description="Or a level, such as `low` or `high`.")
    truncate: bool = Field(True, description="Drop the oldest turns if there are too many.")
    shift: bool = Field(False, description="Drop older tokens when the reply fills the context.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @field_validator("think")
    @classmethod
    def _read_level(cls, think: bool | str | None) -> bool | str | None:
        """The template takes the nearest effort that it knows. Any other word leaves it its own."""
        return _LEVELS.get(think.lower(), True) if isinstance(think, str) else think

    @property
    def is_empty(self) -> bool:
        """Whether it only asks that the model be loaded or unloaded."""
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
    unsupported = {
        **ReplyFields.unsupported,
        "template": Unsupported("Set `chat_template` in the model's configuration.", ("",)),
        "context": Unsupported("Send the whole conversation as 'messages'.", ([],)),
    }

    messages: list[OllamaMessage] = Field([], fail_fast=True)
    tools: list[OllamaTool] = Field([], fail_fast=True)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_request(self, model: str) -> ChatRequest:
        tools = tuple(tool.to_tool() for tool in self.tools)
        return self._chat(model, messages=tuple(to_messages(self.messages)), tools=tools)


class OllamaGenerateBody(ReplyFields):
    """One prompt. It is sent as a user's message, unless `raw`, `suffix` or `template` is set."""

    model_config = example(model="chat", prompt="Name a tree.")

    prompt: str = ""
    suffix: str = Field("", description="The text after the gap, for fill-in-the-middle models.")
    system: str = ""
    images: Strings = Field([], description="Each in base64.")
    raw: bool = Field(False, description="Apply no chat template.")
    template: str = Field("", max_length=2**14, description="A simple Go template.")
    context: TokenIds = Field([], description="The last reply's, to continue its conversation.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def converses(self) -> bool:
        """Whether it is a turn of a conversation, which `context` carries."""
        return not self.raw and bool(self.template or not self.suffix)

    def warn_of_skipped(self, caller: Caller) -> None:
        super().warn_of_skipped(caller)
        # As in Ollama, a gap in code has no place for these.
        if self.suffix and not self.template:
            unused = (name for name in ("system", "context") if getattr(self, name))
            caller.caveats.add(Caveat.SKIPPED_OPTIONS, unused)

    def to_request(self, model: str, earlier: Context) -> ChatRequest | CompletionRequest:
        if self.raw:
            self._refuse("raw", "system", "template", "context", "images", "think")
        elif self.template or self.suffix:
            self._refuse("template" if self.template else "suffix", "images", "think")
        else:
            return self._chat(model, messages=tuple(self._messages(earlier)))
        return CompletionRequest(
            **self._generation(model),
            prompts=[
                fill(self.template, earlier, self.prompt, self.suffix)
                if self.template
                else self.prompt
            ],
            suffix=None if self.template else self.suffix or None,
            is_open_ended=True,
        )

    def _messages(self, earlier: Context) -> Iterator[Message]:
        if earlier.system:
            yield Message("system", (earlier.system,))
        for prompt, response in earlier.turns:
            yield Message("user", (prompt,))
            yield Message("assistant", (response,))
        yield Message("user", to_content(self.prompt, self.images))

    def _refuse(self, cause: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InvalidRequestError(
                    f"'{name}' needs the chat template, which '{cause}' turns off.",
                    param=name,
                    code="unsupported_parameter",
                )
