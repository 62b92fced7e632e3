"""The request fields that decide a chat's prompt: messages, tools and reasoning."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import AliasChoices, Field

from app.api.bodies import Body, Parameters, Unsupported
from app.core.errors import InvalidRequestError
from app.core.requests import ImageUrl, Message, NamedTool, Role, Tool, ToolCall, ToolChoice

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Body):
    type: Literal["text"]
    text: str

    def core(self) -> str:
        return self.text


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str

    def core(self) -> str:
        return self.refusal


class ImageAddress(Body):
    url: str = Field(description="A data URL, or one on a host in `server.image_hosts`.")


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageAddress | str

    def core(self) -> ImageUrl:
        image = self.image_url
        return ImageUrl(image if isinstance(image, str) else image.url)


ContentPart = Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def core(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        return ToolCall(self.id, self.function.name, text)


class ChatMessage(Body):
    unsupported = {"function_call": Unsupported("Use 'tool_calls'."), "audio": Unsupported()}

    role: Role
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = []
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[PastToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    def core(self) -> Message:
        content = self.content or self.refusal or []
        return Message(
            role=self.role,
            content=(content,) if isinstance(content, str) else tuple(p.core() for p in content),
            name=self.name,
            reasoning=self.reasoning_content,
            tool_calls=tuple(call.core() for call in self.tool_calls),
            tool_call_id=self.tool_call_id,
        )


class FunctionName(Body):
    name: str = Field(min_length=1)


class FunctionDefinition(FunctionName):
    description: str = ""
    parameters: Parameters = {}
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition

    def core(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, function.strict)


class FunctionChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunctions(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionChoice] = Field(fail_fast=True)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


class ReasoningOptions(Body):
    """OpenRouter's spelling of the reasoning fields."""

    enabled: bool | None = None
    effort: ReasoningEffort | None = None
    max_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    exclude: bool = False


class ThinkingFields(Body):
    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    thinking_budget: int | None = Field(
        None,
        ge=-1,
        lt=2**31,
        validation_alias=AliasChoices(
            "thinking_budget", "thinking_token_budget", "thinking_budget_tokens"
        ),
        description="The most tokens of reasoning; -1 sets no limit.",
    )


class ConversationFields(ThinkingFields):
    messages: list[ChatMessage] = Field(fail_fast=True)
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True

    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    add_generation_prompt: bool = True
    continue_final_message: bool | None = Field(
        None, description="By default a last assistant message with no tool calls is continued."
    )

    include_reasoning: bool = Field(True, description="False leaves it out of the reply.")
    reasoning: ReasoningOptions = ReasoningOptions()

    def conversation(self) -> dict[str, Any]:
        """Keyword arguments of `ChatRequest`."""
        options = self.reasoning
        budget = _first_set(self.thinking_budget, options.max_tokens)
        return {
            "messages": tuple(message.core() for message in self.messages),
            "tools": self._tools(),
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_kwargs": self.chat_template_kwargs,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "enable_thinking": _first_set(self.enable_thinking, options.enabled),
            "reasoning_effort": self.reasoning_effort or options.effort,
            "thinking_budget": None if budget == -1 else budget,
            "include_reasoning": self.include_reasoning and not options.exclude,
        }

    def _tools(self) -> tuple[Tool, ...]:
        tools = tuple(tool.core() for tool in self.tools)
        if not isinstance(self.tool_choice, AllowedChoice):
            return tools
        allowed = {each.function.name for each in self.tool_choice.allowed_tools.tools}
        if unknown := allowed.difference(tool.name for tool in tools):
            raise InvalidRequestError(
                f"'tool_choice' allows the tool {min(unknown)!r}, which 'tools' does not hold.",
                param="tool_choice",
            )
        return tuple(tool for tool in tools if tool.name in allowed)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, AllowedChoice):
            return choice.allowed_tools.mode
        return choice if isinstance(choice, str) else NamedTool(choice.function.name)


def _first_set(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
