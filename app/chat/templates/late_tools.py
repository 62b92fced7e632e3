"""Describes tools where they join a conversation, so that the prefix before them stays cached."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from app.core.requests import Message, Tool, count_instructions

_ANNOUNCEMENT = "You can now call these functions too, in the same way as the others:\n{tools}"


def place_tools(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    describe: Callable[[Tool], str],
    *,
    is_last_open: bool,
) -> tuple[list[Message], list[Tool]]:
    """The messages with a system message for each addition, and the tools to list at the start.

    With `is_last_open` the reply continues the last message, so nothing may follow that.
    """
    listed: list[Tool] = []
    late: defaultdict[int, list[Tool]] = defaultdict(list)
    opening, places = count_instructions(messages), _places(messages, tools)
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


def _places(messages: Sequence[Message], tools: Sequence[Tool]) -> dict[int, int]:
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
