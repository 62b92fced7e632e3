"""The request fields that decide a chat's prompt: messages, tools and reasoning."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field

from app.api.bodies import Body, TokenLimit, token_limit
from app.api.openai.messages import ChatMessage, to_messages
from app.api.tools import FunctionDefinition, FunctionName
from app.core.errors import InvalidRequestError
from app.core.requests import ChatRequest, NamedTool, Tool, ToolChoice

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class ChatFunction(FunctionDefinition):
    """A function among a chat's `tools`."""

    defer_loading: bool = Field(False, description="Shown to the model once a message names it.")


class FunctionTool(Body):
    """A tool that the model may call and the client runs."""

    type: Literal["function"] = "function"
    function: ChatFunction


class FunctionChoice(Body):
    """One of the request's tools, by name."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunctions(Body):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionChoice] = Field(fail_fast=True)


class AllowedChoice(Body):
    """Restricts the model to some of the request's tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


class ReasoningOptions(Body):
    """OpenRouter's spelling of the reasoning fields."""

    enabled: bool | None = None
    effort: ReasoningEffort | None = None
    max_tokens: TokenLimit | None = None
    exclude: bool = False


class ThinkingFields(Body):
    """The fields that control reasoning, in both chat completions and responses."""

    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    thinking_budget: TokenLimit | None = Field(
        None,
        validation_alias=AliasChoices(
            "thinking_budget", "thinking_token_budget", "thinking_budget_tokens"
        ),
        description="The most tokens of reasoning; -1 sets no limit. "
        "Its other names are `thinking_token_budget` and `thinking_budget_tokens`.",
    )


class ConversationFields(ThinkingFields):
    """All that decides a chat's prompt. `/tokenize` takes these fields too."""

    messages: list[ChatMessage] = Field(fail_fast=True)
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = Field(True, description="False allows at most one call.")
    functions: list[FunctionDefinition] = Field(
        [], fail_fast=True, description="The older `tools`. The reply has `function_call`."
    )
    function_call: Literal["auto", "none"] | FunctionName | None = Field(
        None, description="The older `tool_choice`."
    )

    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    verbosity: Verbosity | None = Field(None, description="A variable for the template.")
    add_generation_prompt: bool = Field(True, description="Open a new turn for the assistant.")
    continue_final_message: bool | None = Field(
        None, description="By default a last assistant message with no tool calls is continued."
    )

    include_reasoning: bool = Field(True, description="False leaves it out of the reply.")
    reasoning: ReasoningOptions = ReasoningOptions()

    @property
    def uses_functions(self) -> bool:
        """Whether the client uses the older `functions`, which allows one call in a reply."""
        return bool(self.functions) and not self.tools

    def to_chat(self, **others: Any) -> ChatRequest:
        """`others` are the request's fields that do not describe the conversation."""
        asks_for_turn = (
            self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        )
        if asks_for_turn and self.continue_final_message:
            raise InvalidRequestError(
                "'add_generation_prompt' starts a turn, and 'continue_final_message' continues "
                "one. Send only one as true.",
                param="add_generation_prompt",
            )
        options = self.reasoning
        budget = _first_set(self.thinking_budget, options.max_tokens)
        return ChatRequest(
            messages=tuple(to_messages(self.messages)),
            skipped_history=frozenset(kind for m in self.messages for kind in m.skipped()),
            tools=self._tools(),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls and not self.uses_functions,
            template_kwargs=with_verbosity(self.chat_template_kwargs, self.verbosity),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            enable_thinking=_first_set(self.enable_thinking, options.enabled),
            reasoning_effort=self.reasoning_effort or options.effort,
            thinking_budget=token_limit(budget),
            include_reasoning=self.include_reasoning and not options.exclude,
            **others,
        )

    def _tools(self) -> tuple[Tool, ...]:
        tools = tuple(self._declared_tools())
        names = {tool.name for tool in tools}
        tools += tuple(
            function.to_tool() for function in self.functions if function.name not in names
        )
        if not isinstance(self.tool_choice, AllowedChoice):
            return tools
        allowed = {each.function.name for each in self.tool_choice.allowed_tools.tools}
        if unknown := allowed.difference(tool.name for tool in tools):
            raise InvalidRequestError(
                f"'tool_choice' allows the tool {min(unknown)!r}, which 'tools' does not hold.",
                param="tool_choice",
            )
        return tuple(tool for tool in tools if tool.name in allowed)

    def _declared_tools(self) -> Iterator[Tool]:
        mentions: dict[str, int] = {}
        if any(tool.function.defer_loading for tool in self.tools):
            for index, message in enumerate(self.messages):
                for name in message.mentioned_tools():
                    mentions.setdefault(name, index)
        for function in (tool.function for tool in self.tools):
            tool = function.to_tool()
            if function.defer_loading:
                is_forced = self._tool_choice() == NamedTool(tool.name)
                tool = replace(tool, added_at=mentions.get(tool.name), is_deferred=not is_forced)
            yield tool

    def _tool_choice(self) -> ToolChoice:
        if (older := self.function_call) and "tool_choice" not in self.model_fields_set:
            return older if isinstance(older, str) else NamedTool(older.name)
        choice = self.tool_choice
        if isinstance(choice, AllowedChoice):
            return choice.allowed_tools.mode
        return choice if isinstance(choice, str) else NamedTool(choice.function.name)


def with_verbosity(variables: dict[str, Any], verbosity: Verbosity | None) -> dict[str, Any]:
    """Adds `verbosity` for the template. As at OpenAI, only some models are trained to heed it."""
    return {"verbosity": verbosity, **variables} if verbosity else variables


def _first_set(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
