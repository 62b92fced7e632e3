"""Chat messages and tools, as OpenAI's API spells them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]


class ToolCall(NamedTuple):
    """A call to a function, whose arguments are JSON text."""

    id: str
    name: str
    arguments: str


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str, calls: Sequence[ToolCall] = ()) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in calls
        ]
    return message


def tool_result(call: ToolCall, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "content": text}


def tool(name: str, description: str, /, **types: str) -> dict[str, Any]:
    """Declare a function. The keywords are its parameters, which are all required."""
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
