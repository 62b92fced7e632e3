"""Pairs tool results with their calls. Most templates show no ids, so a model goes by order."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from app.core.requests import Message, ToolCall


def in_call_order(messages: Sequence[Message]) -> Iterator[Message]:
    """The messages with each run of results in the order of its calls, and named after them."""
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
