"""Moves, joins and splits messages until a template has a place for each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from app.chat.templates.escaping import BRIDGE
from app.chat.templates.template import ChatTemplate
from app.core.requests import ToolCall

# The role of a tool's result that the template does not write itself.
RESULT = "result"
_INSTRUCTING = ("system", "developer")


@dataclass(slots=True)
class Draft:
    role: str
    # Escaped, with `IMAGE` for each image.
    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    # Of the call that a result answers.
    call_id: str = ""
    fields: dict[str, str] = field(default_factory=dict)


def arranged(drafts: list[Draft], template: ChatTemplate) -> list[Draft]:
    drafts = _placed(drafts, template)
    if not template.tools.writes_parallel_calls:
        drafts = list(_one_call_each(drafts))
    return list(_padded(drafts, template))


def _placed(drafts: list[Draft], template: ChatTemplate) -> list[Draft]:
    """Turns what the template has no place for into other text, and joins what it must."""
    placed: list[Draft] = []
    # The last placed turn ends with text that was not the user's own.
    was_moved = False
    for draft in drafts:
        previous = placed[-1] if placed else None
        moved = not _has_place(draft, placed, template)
        if moved and draft.role in _INSTRUCTING and previous and previous.role == "tool":
            # As user text it would end the tool loop, and templates then drop the loop's reasoning.
            previous.text = _paragraphs(previous.text, draft.text)
            continue
        if moved:
            draft = Draft("user", draft.text)
        if draft.role in _INSTRUCTING:
            joins = not template.has_late_system
        else:
            # Text, and calls straight after it, were one reply.
            joins = not template.repeats_roles or moved or was_moved or bool(draft.calls)
        if previous and joins and _can_join(previous, draft):
            previous.text = _paragraphs(previous.text, draft.text)
            previous.reasoning = _paragraphs(previous.reasoning, draft.reasoning)
            previous.calls = draft.calls
            previous.fields |= draft.fields
        else:
            placed.append(replace(draft, fields=dict(draft.fields)))
        was_moved = moved
    return placed


def _has_place(draft: Draft, earlier: list[Draft], template: ChatTemplate) -> bool:
    if draft.role == "tool" and not template.tools.takes_result_without_call:
        caller = next((each for each in reversed(earlier) if each.role != "tool"), None)
        return bool(caller and (caller.calls or not template.tools.writes_calls))
    if draft.role not in _INSTRUCTING:
        return draft.role != RESULT
    leads = not earlier or (len(earlier) == 1 and _can_join(earlier[0], draft))
    return template.has_system and (leads or template.has_late_system)


def _can_join(first: Draft, second: Draft) -> bool:
    roles = {first.role, second.role}
    same = len(roles) == 1 or roles == set(_INSTRUCTING)
    return same and "tool" not in roles and not first.calls


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _one_call_each(drafts: list[Draft]) -> Iterator[Draft]:
    """Parallel calls become a turn each, followed by its own result."""
    index = 0
    while index < len(drafts):
        draft = drafts[index]
        index += 1
        if len(draft.calls) < 2:
            yield draft
            continue
        results = list(takewhile(lambda each: each.role == "tool", drafts[index:]))
        index += len(results)
        ids = {call.id for call in draft.calls}
        for position, call in enumerate(draft.calls):
            yield replace(Draft("assistant", "") if position else draft, calls=(call,))
            # Results whose ids name no call are taken in order.
            own = [n for n, r in enumerate(results) if r.call_id == call.id or r.call_id not in ids]
            if own:
                yield results.pop(own[0])
        yield from results


def _padded(drafts: list[Draft], template: ChatTemplate) -> Iterator[Draft]:
    """Adds empty turns for a template that insists on roles taking turns."""
    previous = Draft("system", "")
    has_user = False
    for draft in drafts:
        has_user |= draft.role == "user"
        if draft.role == "assistant" and not has_user and template.needs_user_first:
            has_user = True
            yield Draft("user", "")
        is_in_loop = previous.role == "tool" or previous.calls
        if draft.role == "user" and is_in_loop and template.tools.needs_bridge:
            yield Draft("assistant", BRIDGE)
        is_empty = draft.role == "assistant" and not draft.text and not draft.calls
        yield replace(draft, text=BRIDGE) if is_empty and not template.takes_empty_reply else draft
        previous = draft
