"""Moves, joins and splits messages until a template has a place for each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from app.chat.templates.escaping import BRIDGE
from app.chat.templates.template import ChatTemplate
from app.core.requests import ToolCall

# The role of a tool's result that the template does not write itself.
RESULT = "result"
_INSTRUCTING = ("system", "developer")


@dataclass(slots=True)
class Turn:
    """A message on its way to the template, which may still be moved, joined or split."""

    role: str
    # Escaped, with `IMAGE` for each image.
    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    fields: dict[str, str] = field(default_factory=dict)


def arranged(turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    """Rearranges turns so that the template accepts them all and drops none."""
    turns = _placed(turns, template)
    if not template.tools.writes_parallel_calls:
        turns = list(_one_call_each(turns))
    return list(_padded(turns, template))


def _placed(turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    """Turns what the template has no place for into other text, and joins what it must."""
    placed: list[Turn] = []
    # The last placed turn ends with text that was not the user's own.
    was_moved = False
    # The last placed turn that is not a result.
    caller: Turn | None = None
    for turn in turns:
        previous = placed[-1] if placed else None
        if previous and previous.role != "tool":
            caller = previous
        moved = not _has_place(turn, placed, caller, template)
        if moved and turn.role in _INSTRUCTING and previous and previous.role == "tool":
            # As user text it would end the tool loop, and templates then drop the loop's reasoning.
            previous.text = _paragraphs(previous.text, turn.text)
            continue
        if moved:
            turn = Turn("user", turn.text)
        if turn.role in _INSTRUCTING:
            joins = not template.has_late_system
        else:
            # Text, and calls straight after it, were one reply.
            joins = not template.repeats_roles or moved or was_moved or bool(turn.calls)
        if previous and joins and _can_join(previous, turn):
            previous.text = _paragraphs(previous.text, turn.text)
            previous.reasoning = _paragraphs(previous.reasoning, turn.reasoning)
            previous.calls = turn.calls
            previous.fields |= turn.fields
        else:
            placed.append(replace(turn, fields=dict(turn.fields)))
        was_moved = moved
    return placed


def _has_place(
    turn: Turn, earlier: list[Turn], caller: Turn | None, template: ChatTemplate
) -> bool:
    if turn.role == "tool" and not template.tools.takes_result_without_call:
        return bool(caller and (caller.calls or not template.tools.writes_calls))
    if turn.role not in _INSTRUCTING:
        return turn.role != RESULT
    leads = not earlier or (len(earlier) == 1 and _can_join(earlier[0], turn))
    return template.has_system and (leads or template.has_late_system)


def _can_join(first: Turn, second: Turn) -> bool:
    roles = {first.role, second.role}
    same = len(roles) == 1 or roles == set(_INSTRUCTING)
    return same and "tool" not in roles and not first.calls


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Parallel calls become a turn each, followed by its own result."""
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(turn.calls) < 2:
            yield turn
            continue
        first = index
        while index < len(turns) and turns[index].role == "tool":
            index += 1
        results = turns[first:index]
        for position, call in enumerate(turn.calls):
            yield replace(Turn("assistant", "") if position else turn, calls=(call,))
            yield from results[position : position + 1]
        yield from results[len(turn.calls) :]


def _padded(turns: list[Turn], template: ChatTemplate) -> Iterator[Turn]:
    """Adds empty turns for a template that insists on roles taking turns."""
    previous = Turn("system", "")
    has_user = False
    for turn in turns:
        has_user |= turn.role == "user"
        if turn.role == "assistant" and not has_user and template.needs_user_first:
            has_user = True
            yield Turn("user", "")
        is_in_loop = previous.role == "tool" or previous.calls
        if turn.role == "user" and is_in_loop and template.tools.needs_bridge:
            yield Turn("assistant", BRIDGE)
        is_empty = turn.role == "assistant" and not turn.text and not turn.calls
        yield replace(turn, text=BRIDGE) if is_empty and not template.takes_empty_reply else turn
        previous = turn
