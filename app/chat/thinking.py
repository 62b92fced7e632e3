"""Tells the worker how a reply sets its reasoning apart, and how long that may be."""

from app.chat.formats.reasoning import EFFORT_BUDGETS
from app.chat.formats.spec import ReplySpec
from app.chat.templates.rendering import wants_thinking
from app.chat.templates.template import ChatTemplate
from app.core.call_syntax import ID, is_untagged
from app.core.requests import ChatRequest
from app.core.sampling import Thinking


def describe_thinking(
    template: ChatTemplate, spec: ReplySpec, request: ChatRequest
) -> Thinking | None:
    reasoning = spec.reasoning
    if reasoning is None:
        return None
    may_reason = spec.phase != "after"
    openings = [o for o in spec.format.openings if spec.triggers and not is_untagged(o)]
    # Reasoning may merely mention a call's tag, so only a tool's name after it ends the reasoning.
    calls = ((o + tool.name).partition(ID)[0] for o in openings for tool in spec.tools)
    frames = {each.replace(ID, "json") for each in reasoning.literals()} - {"", *reasoning.opens}
    if not reasoning.answer and not may_reason:
        frames -= set(reasoning.closes)
    return Thinking(
        start="reasoning" if spec.phase == "inside" else "answer" if spec.continues else "between",
        opens=reasoning.opens if may_reason or reasoning.answer else (),
        closes=reasoning.closes,
        calls=tuple(dict.fromkeys(calls)) if may_reason else (),
        frames=tuple(sorted(frames)),
        budget=_budget(template, request) if may_reason else None,
        # In a reply of several messages, the next could be more reasoning. So the answer's header
        # is forced too, unless a call may follow.
        closing=reasoning.closing + ("" if spec.tools else reasoning.answer),
    )


def _budget(template: ChatTemplate, request: ChatRequest) -> int | None:
    if wants_thinking(request) is False:
        return 0
    tokens = request.thinking_budget
    if tokens is None and not template.thinking.effort_variable:
        return EFFORT_BUDGETS.get(request.reasoning_effort or "")
    return None if tokens is None or tokens < 0 else tokens
