"""Renders a request to escaped text, and works out how the reply will begin."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from app.chat.formats.reasoning import Phase, ReasoningFormat
from app.chat.templates.boundaries import Label, find_labels
from app.chat.templates.conversation import Conversation, message_text
from app.chat.templates.escaping import CUT, IMAGE
from app.chat.templates.reasoning_support import (
    EFFORT_VARIABLES,
    EFFORTS,
    SWITCHES,
    ReasoningSupport,
)
from app.chat.templates.sandbox import RenderError, RenderTimeoutError
from app.chat.templates.template import ChatTemplate
from app.core.errors import InvalidRequestError
from app.core.requests import ChatRequest, Message

_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "pad_token")


@dataclass(frozen=True, slots=True)
class Rendered:
    """An escaped prompt, its reasoning phase, and whether it ends in the middle of a message."""

    text: str
    phase: Phase
    continues: bool = False
    # It ends with a colon or with the end of reasoning, which whitespace may still follow.
    is_padded: bool = False


def wants_thinking(request: ChatRequest) -> bool | None:
    """Whether the request turns reasoning on or off. None leaves that to the template."""
    kwargs = request.template_kwargs
    for switch in (request.enable_thinking, *map(kwargs.get, SWITCHES)):
        if isinstance(switch, bool):
            return switch
    if request.thinking_budget is not None:
        return request.thinking_budget != 0
    effort = _effort(request)
    return None if effort is None else effort != "none"


def _effort(request: ChatRequest) -> Any:
    return request.reasoning_effort or request.template_kwargs.get("reasoning_effort")


def _reasoning_variables(request: ChatRequest, support: ReasoningSupport) -> dict[str, Any]:
    """The template variables that turn thinking on or off and set the nearest known effort."""
    thinking, effort = wants_thinking(request), _effort(request)
    variables: dict[str, Any] = {} if thinking is None else dict.fromkeys(SWITCHES, thinking)
    if effort is None and thinking and support.is_off_until_asked and support.effort_variable:
        effort = "medium"
    if effort == "none" or (thinking is False and support.no_effort):
        effort = support.no_effort
    elif effort in EFFORTS and support.efforts:
        wanted = EFFORTS.index(effort)
        # Of two efforts that are equally near, the higher wins.
        effort = min(support.efforts[::-1], key=lambda each: abs(EFFORTS.index(each) - wanted))
    if effort is not None:
        variables[support.effort_variable or EFFORT_VARIABLES[0]] = effort
    return variables


class PromptRenderer:
    """Renders one request. It decides whether the reply is a new turn or continues the last one."""

    def __init__(self, template: ChatTemplate, request: ChatRequest) -> None:
        self._template = template
        self._request = request
        self._tools = () if request.tool_choice == "none" else request.tools
        # Where the messages are in the text that `render` returned.
        self.labels: list[Label] = []

    def render(self) -> Rendered:
        request = self._request
        if self._continues():
            return self._continuation(request.messages[:-1], request.messages[-1])
        if not request.add_generation_prompt:
            return Rendered(self._render(request.messages, prompt=False), "before")
        return self._new_turn(request.messages, wants_thinking(request))

    def _continues(self) -> bool:
        request = self._request
        last = request.messages[-1] if request.messages else None
        can_continue = last is not None and last.role == "assistant" and not last.tool_calls
        # A constraint describes a whole reply, and a prefix would be part of it.
        is_forced = request.tools and request.tool_choice not in ("auto", "none")
        is_constrained = bool(request.output_format or is_forced)
        if request.continue_final_message is None:
            # A prefix comes alone. Several in a row are finished replies, as in a group chat.
            is_prefix = can_continue and all(m.role != "assistant" for m in request.messages[-2:-1])
            return is_prefix and request.add_generation_prompt and not is_constrained
        if request.continue_final_message and (is_constrained or not can_continue):
            raise InvalidRequestError(
                "'continue_final_message' needs a last message from the assistant without tool "
                "calls, and cannot be combined with an output format or a forced tool.",
                param="continue_final_message",
            )
        return request.continue_final_message

    def _new_turn(self, messages: Sequence[Message], thinking: bool | None) -> Rendered:
        text = self._render(messages, prompt=True)
        reasoning = self._template.reasoning
        if reasoning is None:
            return Rendered(text, "after", is_padded=text.endswith(":"))
        text += reasoning.message_start(text)
        phase = reasoning.phase_after(text)
        # Templates without a switch, or that ignore it, have the reasoning closed for them.
        if thinking is False and phase == "inside":
            text, phase = text + reasoning.closing, "after"
        elif thinking is False and phase == "before" and self._template.expects_reasoning:
            empty = reasoning.opening + reasoning.closing
            # Under a switch, a model may still open its reasoning. A budget of 0 then closes it.
            if text.endswith(empty):
                phase = "after"
            elif not self._template.thinking.has_switch:
                text, phase = text + empty, "after"
        closes = () if reasoning.answer else reasoning.closes
        return Rendered(text, phase, is_padded=text.endswith((":", *closes)))

    def _continuation(self, history: Sequence[Message], last: Message) -> Rendered:
        text, reasoning = message_text(last, self._template), self._template.reasoning
        thought = self._unfinished_thought(last, text, reasoning) if reasoning else None
        if reasoning and reasoning.open and thought is not None:
            start = self._new_turn(history, thinking=True)
            # A caller who writes the tag also writes the whitespace after it.
            opening = reasoning.open if text else reasoning.opening
            opening = "" if start.phase == "inside" else opening
            return Rendered(start.text + opening + thought, "inside", continues=True)
        if not text:
            return self._new_turn(history, wants_thinking(self._request))
        whole, found, _ = self._render([*history, last], prompt=False, end=CUT).partition(CUT)
        if not found:
            raise InvalidRequestError(
                "This model's chat template leaves out the last message, so it cannot be "
                "continued. Set 'continue_final_message' to false.",
                param="messages",
            )
        return Rendered(whole, "after", continues=True)

    def _unfinished_thought(
        self, last: Message, text: str, reasoning: ReasoningFormat
    ) -> str | None:
        escape = self._template.escaper.escape_text
        if not text and last.reasoning:
            return escape(last.reasoning)
        if text.startswith(escape(reasoning.open)) and escape(reasoning.close) not in text:
            return text.removeprefix(escape(reasoning.open))
        return None

    def _render(self, messages: Sequence[Message], *, prompt: bool, end: str = "") -> str:
        template = self._template
        variables = self._variables() | {"add_generation_prompt": prompt}
        thinks = wants_thinking(self._request) is not False

        has_images = any(not isinstance(p, str) for message in messages for p in message.content)

        def render(*, labels: bool = False) -> str:
            conversation = Conversation(
                template,
                self._tools,
                self._request.output_format,
                thinks=thinks,
                describes_tools=describes_tools,
                labels=labels,
            )
            text = conversation.render(messages, variables, end)
            # The worker writes the model's own tokens round each image.
            if has_images and template.image_placeholder:
                return text.replace(template.image_placeholder, IMAGE)
            return text

        describes_tools = not template.tools.variable
        try:
            text = render()
        except RenderError:
            if describes_tools or not self._tools:
                raise
            # Templates that rewrite schemas in a notation of their own fail on many valid ones.
            describes_tools = True
            text = render()
        # Without labels the prompt is still right, and only its boundaries are unknown.
        with suppress(RenderError, RenderTimeoutError):
            self.labels = find_labels(text, render(labels=True))
        return text

    def _variables(self) -> dict[str, Any]:
        request = self._request
        if reserved := [name for name in _RESERVED if name in request.template_kwargs]:
            raise InvalidRequestError(
                f"'chat_template_kwargs' cannot set '{reserved[0]}', which the server provides.",
                param="chat_template_kwargs",
            )
        variables = {k: v for k, v in request.template_kwargs.items() if k != "reasoning_effort"}
        variables |= _reasoning_variables(request, self._template.thinking)
        escaped: dict[str, Any] = self._template.escaper.escape(variables)
        return escaped
