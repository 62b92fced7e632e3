"""How many tokens a reply may spend on reasoning."""

from app.chat.reasoning import EFFORT_BUDGETS
from app.chat.rendering import wants_thinking
from app.chat.reply import ReplyShape
from app.chat.template import ChatTemplate
from app.core.requests import ChatRequest
from app.core.sampling import ThinkingBudget


def thinking_budget(
    template: ChatTemplate, shape: ReplyShape, request: ChatRequest
) -> ThinkingBudget | None:
    tokens = request.thinking_budget
    if tokens is None and "reasoning_effort" not in template.variables:
        tokens = EFFORT_BUDGETS.get(request.reasoning_effort or "")
    if wants_thinking(request) is False:
        tokens = 0
    if tokens is None or tokens < 0 or shape.reasoning is None or shape.phase == "after":
        return None
    reasoning = shape.reasoning
    return ThinkingBudget(reasoning.open, reasoning.close, shape.phase == "inside", tokens)
