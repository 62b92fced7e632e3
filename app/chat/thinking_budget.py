"""How many tokens a reply may spend on reasoning."""

from app.chat.formats.reasoning import EFFORT_BUDGETS
from app.chat.formats.spec import ReplySpec
from app.chat.formats.syntax import ID
from app.chat.templates.rendering import wants_thinking
from app.chat.templates.template import ChatTemplate
from app.core.requests import ChatRequest
from app.core.sampling import ThinkingBudget


def thinking_budget(
    template: ChatTemplate, spec: ReplySpec, request: ChatRequest
) -> ThinkingBudget | None:
    """The limit that the worker enforces, or None if this reply needs none."""
    tokens = request.thinking_budget
    if tokens is None and not template.thinking.effort_variable:
        tokens = EFFORT_BUDGETS.get(request.reasoning_effort or "")
    if wants_thinking(request) is False:
        tokens = 0
    if tokens is None or tokens < 0 or spec.reasoning is None or spec.phase == "after":
        return None
    reasoning = spec.reasoning
    # In a reply of several messages, the next could be more reasoning. So the answer's header is
    # forced too, unless a call may follow.
    closing = reasoning.closing + ("" if spec.tools else reasoning.answer)
    calls = (head.partition(ID)[0] for head in spec.heads_in_reasoning)
    # A closing tag of several tokens counts from its first token.
    closes = (spec.specials.first_token(close) for close in reasoning.closes)
    ends = tuple(dict.fromkeys([*closes, *calls]))
    return ThinkingBudget(reasoning.open, closing, spec.phase == "inside", tokens, ends)
