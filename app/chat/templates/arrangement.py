"""Moves, joins, splits and adds messages until a template has the right place for each."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from app.chat.templates.escaping import BRIDGE
from app.chat.templates.template import ChatTemplate
from app.core.requests import Message, Tool, ToolCall, count_instructions

# The role of a tool's result that the template does not write itself.
RESULT = "result"
_INSTRUCTING = ("system", "developer")

_ANNOUNCEMENT = "You can now call these functions too, in the same way as the others:\n{tools}"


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


def in_call_order(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages with each run of results in the order of its calls, and named after them.

    Most templates show no ids, so a model pairs results with calls by their order.
    """
    calls: list[ToolCall] = []
    since: list[Message] = []
    for message in messages:
        if message.role != "assistant":
            since.append(message)
            continue
        if since:
            yield from _answering(calls, since)
            calls, since = [], []
        calls += message.tool_calls
        yield message
    yield from _answering(calls, since)


def _answering(calls: list[ToolCall], messages: list[Message]) -> Iterator[Message]:
    """The results among `messages`, and then the others, which would part them from their calls."""
    if not calls:
        yield from messages
        return
    # Some clients give every call the same id.
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.id].append(place)
    known: dict[int, Message] = {}
    unknown: deque[Message] = deque()
    for result in (message for message in messages if message.role == "tool"):
        if free := places[result.tool_call_id]:
            known[free.popleft()] = result
        else:
            unknown.append(result)
    for place, call in enumerate(calls):
        if not (known or unknown):
            break
        # A call with no result gets an empty one, or the next call's would pass for its own.
        if place in known:
            result = known.pop(place)
        else:
            result = unknown.popleft() if unknown else Message("tool", tool_call_id=call.id)
        yield replace(result, name=result.name or call.name)
    yield from unknown
    yield from (message for message in messages if message.role != "tool")


def place_tools(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    describe: Callable[[Tool], str],
    *,
    is_last_open: bool,
) -> tuple[list[Message], list[Tool]]:
    """The messages with a system message for each addition, and the tools to list at the start.

    Tools are described where they join a conversation, so that the prefix before them stays cached.
    With `is_last_open` the reply continues the last message, so nothing may follow that.
    """
    listed: list[Tool] = []
    late: defaultdict[int, list[Tool]] = defaultdict(list)
    opening, places = count_instructions(messages), _tool_places(messages, tools)
    for tool in tools:
        place = (
            0 if tool.added_at is None else min(places[tool.added_at], len(messages) - is_last_open)
        )
        if place > opening:
            late[place].append(tool)
        elif tool.added_at is not None or not tool.is_deferred:
            listed.append(tool)
    if not listed:
        # A template explains how to call tools only when it has some to list.
        return list(messages), list(tools)
    placed = list(messages)
    for place, added in sorted(late.items(), reverse=True):
        text = _ANNOUNCEMENT.format(tools="\n".join(map(describe, added)))
        placed.insert(place, Message("system", (text,), source=added[0].added_at))
    return placed, listed


def _tool_places(messages: Sequence[Message], tools: Sequence[Tool]) -> dict[int, int]:
    """For each `added_at`, the number of messages that come before its tools."""
    places, place = {}, 0
    for source in sorted({tool.added_at for tool in tools if tool.added_at is not None}):
        # Nothing may come between a call and its results.
        while place < len(messages) and (
            (own := messages[place].source) is None
            or own <= source
            or messages[place].role == "tool"
        ):
            place += 1
        places[source] = place
    return places
