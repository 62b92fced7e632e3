"""The body of `/v1/responses`, and its conversion to a `ChatRequest`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, FailFast, Field, field_validator

from app.api.bodies import Body, OrText, Strings, TokenLimit, Unsupported, example, token_limit
from app.api.generation import GenerationFields, TopLogprobs
from app.api.openai.conversation import ReasoningEffort, ThinkingFields, Verbosity, with_verbosity
from app.api.openai.responses.items import (
    AdditionalTools,
    InputItem,
    Item,
    skipped_items,
    to_messages,
)
from app.api.openai.responses.tools import AnyTool, AnyToolChoice, ToolRegistry
from app.api.tools import HostedTool
from app.core.errors import InvalidRequestError
from app.core.requests import ChatRequest, Message, OutputFormat, Tool
from app.core.sampling import Sampling

_ECHOED = {
    "instructions", "previous_response_id", "store", "metadata", "parallel_tool_calls",
    "top_logprobs", "truncation", "max_tool_calls", "safety_identifier", "prompt_cache_key",
}  # fmt: skip


class PlainFormat(Body):
    """Free text, or any JSON object."""

    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    """A JSON schema that the reply must follow."""

    type: Literal["json_schema"]
    name: str = "response"
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    """The format of the reply, and a hint about its length."""

    format: PlainFormat | SchemaFormat = Field(
        default=PlainFormat(type="text"), discriminator="type"
    )
    verbosity: Verbosity | None = None

    def echo(self) -> dict[str, Any]:
        shape = self.format.model_dump(by_alias=True)
        if isinstance(self.format, SchemaFormat):
            shape["strict"] = bool(self.format.strict)
        # "medium" is the API's name for a reply whose length is left to the model.
        return {"format": shape, "verbosity": self.verbosity or "medium"}


class Reasoning(Body):
    """How much the model should reason."""

    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] = Field(
        default="none",
        validation_alias=AliasChoices("summary", "generate_summary"),
        description="Any but `none` repeats the reasoning as its own summary.",
    )


def echo_sampling(sampling: Sampling, max_tokens: int | None) -> dict[str, Any]:
    """The settings of a response that a model's defaults can change."""
    names = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
    return {name: getattr(sampling, name) for name in names} | {"max_output_tokens": max_tokens}


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _additions(declared: Sequence[AnyTool], items: Sequence[Item]) -> Iterator[tuple[int, AnyTool]]:
    """Each tool that an item adds, with that item's index. A search may find a tool twice."""
    known = {tool.model_dump_json() for tool in declared}
    for index, item in enumerate(items):
        for tool in item.tools if isinstance(item, AdditionalTools) else ():
            if (definition := tool.model_dump_json()) not in known:
                known.add(definition)
                yield index, tool


def _with_additions(
    tools: Sequence[Tool], additions: Iterable[tuple[int, AnyTool]], stored: int
) -> tuple[Tool, ...]:
    """Marks each tool that an item added with that item's index in `input`."""
    added_at = {
        tool.name: index - stored
        for index, added in additions
        for tool in ToolRegistry([added]).offer("auto")[0]
    }
    return tuple(replace(tool, added_at=added_at.get(tool.name)) for tool in tools)


class ResponsesBody(GenerationFields, ThinkingFields):
    """Input for the model, which may continue a stored response."""

    model_config = example(input="Name a tree.", max_output_tokens=32)
    unsupported = {
        **GenerationFields.unsupported,
        "n": Unsupported("Use /v1/chat/completions for several choices.", harmless=(1,)),
        "messages": Unsupported("This route calls the conversation 'input'."),
        "background": Unsupported("Use 'stream' for long replies.", harmless=(False,)),
        "conversation": Unsupported("Use 'previous_response_id', or send the history."),
        "prompt": Unsupported("Send the text as 'instructions' or 'input'."),
        "context_management": Unsupported("Shorten the input.", harmless=([],)),
        "moderation": Unsupported(),
    }

    input: Annotated[list[InputItem], FailFast(), BeforeValidator(_as_items), OrText()] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[str, str], FailFast()] = {}
    max_output_tokens: TokenLimit | None = Field(None, description="-1 sets no limit.")
    tools: list[AnyTool] = Field([], fail_fast=True)
    tool_choice: AnyToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Strings = []
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    max_tool_calls: int | None = Field(None, description="Limits hosted tools, which never run.")
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @field_validator("max_output_tokens")
    @classmethod
    def _refuse_zero(cls, tokens: int) -> int:
        if not tokens:
            raise ValueError("it must be at least 1, or -1 for no limit")
        return tokens

    def all_tools(self, items: Sequence[Item]) -> list[AnyTool]:
        return [*self.tools, *(tool for _, tool in _additions(self.tools, items))]

    def to_request(self, items: Sequence[Item], registry: ToolRegistry) -> ChatRequest:
        """`items` is the whole conversation: what was stored, then `input`."""
        system = [Message("system", (self.instructions,))] if self.instructions else []
        stored = len(items) - len(self.input)
        messages = (*system, *to_messages(items, stored))
        if not messages:
            raise InvalidRequestError(
                "'input' holds no message. Send text or items.", param="input"
            )
        tools, tool_choice = registry.offer(self.tool_choice)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return ChatRequest(
            **self.generation(),
            messages=messages,
            skipped_history=frozenset(skipped_items(items)),
            truncate=self.truncation == "auto",
            tools=_with_additions(tools, _additions(self.tools, items), stored),
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            enable_thinking=self.enable_thinking,
            reasoning_effort=self._effort(),
            thinking_budget=token_limit(self.thinking_budget),
            template_kwargs=with_verbosity(self.chat_template_kwargs, self.text.verbosity),
            logprobs=self.top_logprobs if wants_logprobs else None,
            continue_final_message=False,
        )

    def echo(self) -> dict[str, Any]:
        """The settings that a response repeats. Hosted tools are left out, as they were skipped."""
        choice, summary = self.tool_choice, self.reasoning.summary
        return {
            **self.model_dump(include=_ECHOED),
            **echo_sampling(Sampling(**self.chosen_sampling()), token_limit(self._max_tokens())),
            "text": self.text.echo(),
            "reasoning": {
                "effort": "none" if self.enable_thinking is False else self._effort(),
                "summary": None if summary == "none" else summary,
            },
            "tools": [tool.model_dump() for tool in self.tools if not isinstance(tool, HostedTool)],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_none=True),
            "background": False,
        }

    def _effort(self) -> ReasoningEffort | None:
        return self.reasoning.effort or self.reasoning_effort

    def _max_tokens(self) -> int | None:
        return self.max_output_tokens or super()._max_tokens()

    def _formats(self) -> list[OutputFormat]:
        wanted = self.text.format
        if wanted.type == "text":
            return super()._formats()
        own = OutputFormat("json_schema", {"type": "object"}, "text.format")
        if isinstance(wanted, SchemaFormat):
            own = OutputFormat("json_schema", wanted.schema_, "text.format", strict=wanted.strict)
        return [*super()._formats(), own]
