"""Renders a request to escaped text, and says where that leaves the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from app.chat.conversation import Conversation
from app.chat.escaping import CUT, IMAGE
from app.chat.reasoning import Phase, ReasoningFormat
from app.chat.template import ChatTemplate
from app.core.errors import InvalidRequestError
from app.core.requests import ChatRequest, Message

_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "pad_token")
_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    phase: Phase
    continues: bool = False


def wants_thinking(request: ChatRequest) -> bool | None:
    """None leaves it to the template."""
    kwargs = request.template_kwargs
    for switch in (request.enable_thinking, *map(kwargs.get, _THINKING_SWITCHES)):
        if isinstance(switch, bool):
            return switch
    if request.thinking_budget is not None:
        return request.thinking_budget != 0
    return request.reasoning_effort != "none" if request.reasoning_effort else None


class Renderer:
    def __init__(self, template: ChatTemplate, request: ChatRequest) -> None:
        self._template = template
        self._request = request
        self._conversation = Conversation(template)
        self._tools = () if request.tool_choice == "none" else request.tools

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
            return Rendered(text, "after")
        phase = reasoning.phase_after(text)
        # Templates without a switch, or that ignore it, have the reasoning closed for them.
        if thinking is False and phase == "inside":
            return Rendered(text + reasoning.close, "after")
        if thinking is False and phase == "before" and self._template.expects_reasoning:
            has_switch = not self._template.variables.isdisjoint(_THINKING_SWITCHES)
            return Rendered(text + ("" if has_switch else reasoning.empty), "after")
        return Rendered(text, phase)

    def _continuation(self, history: Sequence[Message], last: Message) -> Rendered:
        text, reasoning = self._conversation.text(last), self._template.reasoning
        if reasoning and (thought := self._unfinished_thought(last, text, reasoning)) is not None:
            start = self._new_turn(history, thinking=True)
            opening = "" if start.phase == "inside" else reasoning.open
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
        turns = self._conversation.turns(messages, self._tools, end)
        text = template.render(turns, self._variables() | {"add_generation_prompt": prompt})
        # The worker writes the model's own tokens round each image.
        has_images = any(not isinstance(p, str) for message in messages for p in message.content)
        if has_images and template.image_placeholder:
            return text.replace(template.image_placeholder, IMAGE)
        return text

    def _variables(self) -> dict[str, Any]:
        request = self._request
        if reserved := [name for name in _RESERVED if name in request.template_kwargs]:
            raise InvalidRequestError(
                f"'chat_template_kwargs' cannot set '{reserved[0]}', which the server provides.",
                param="chat_template_kwargs",
            )
        variables = dict(request.template_kwargs)
        if (thinking := wants_thinking(request)) is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, thinking)
        if request.reasoning_effort not in (None, "none"):
            variables["reasoning_effort"] = request.reasoning_effort
        escaped: dict[str, Any] = self._template.escaper.escape(variables)
        if self._tools and self._template.writes_tools:
            escaped["tools"] = self._conversation.tools(self._tools)
        return escaped
