"""A request's messages and tools, escaped and arranged as its template can take them."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from app.chat.escaping import IMAGE
from app.chat.formats import dump
from app.chat.template import ChatTemplate, Turn
from app.core.requests import Message, Tool, ToolCall

_TOOL_INSTRUCTIONS = """You can call these functions, described in JSON:
{tools}

To call one, write this, with its name and arguments:
{example}

Its result comes back between <tool_response> and </tool_response>. If you need no function, \
just answer."""


@dataclass(slots=True)
class _Draft:
    role: str
    # Escaped, with `IMAGE` for each image.
    text: str
    fields: Turn = field(default_factory=dict)


class Conversation:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._escape = template.escaper.escape

    def tools(self, tools: Iterable[Tool]) -> list[Turn]:
        return [{"type": "function", "function": self._escape(_describe(tool))} for tool in tools]

    def turns(self, messages: Sequence[Message], tools: Sequence[Tool], end: str) -> list[Turn]:
        """`end` is added to the last message's text."""
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        drafts = [self._draft(message, names) for message in messages]
        if end:
            drafts[-1].text += end
        if tools and not self._template.writes_tools:
            self._add_tool_instructions(drafts, tools)
        return [self._turn(draft) for draft in self._arranged(drafts)]

    def text(self, message: Message) -> str:
        """Neighbouring text parts are joined by a line break."""
        text, after_text = [], False
        for part in message.content:
            if isinstance(part, str):
                text += ["\n" * after_text, self._escape(part)]
            else:
                text.append(IMAGE)
            after_text = isinstance(part, str)
        return "".join(text)

    def _draft(self, message: Message, tool_names: dict[str, str]) -> _Draft:
        draft = _Draft(message.role, self.text(message))
        if message.role == "developer" and not self._template.has_developer:
            draft.role = "system"
        if message.name:
            draft.fields["name"] = self._escape(message.name)
        if message.reasoning:
            draft.fields["reasoning_content"] = self._escape(message.reasoning)
            # Harmony's name for it. Its template takes either this or text beside a call.
            if not (draft.text and message.tool_calls):
                draft.fields["thinking"] = draft.fields["reasoning_content"]
        if not self._template.writes_tools:
            return self._with_tools_as_text(draft, message)
        if message.tool_calls:
            draft.fields["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if message.role == "tool":
            call_id = message.tool_call_id or ""
            draft.fields["tool_call_id"] = self._id(call_id)
            draft.fields.setdefault("name", self._escape(tool_names.get(call_id, "tool")))
        return draft

    def _call(self, call: ToolCall) -> Turn:
        arguments = self._escape(_arguments(call))
        if self._template.needs_json_arguments:
            arguments = dump(arguments)
        function = {"name": self._escape(call.name), "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        escaped = self._template.escaper.escape_text(call_id)
        if self._template.needs_short_ids:
            return hashlib.sha256(escaped.encode()).hexdigest()[:9]
        return escaped

    def _with_tools_as_text(self, draft: _Draft, message: Message) -> _Draft:
        if message.role == "tool":
            return _Draft("result", f"<tool_response>\n{draft.text}\n</tool_response>")
        if message.tool_calls:
            calls = [self._escape([call.name, _arguments(call)]) for call in message.tool_calls]
            draft.text = "\n".join(filter(None, [draft.text, self._template.format.write(calls)]))
        return draft

    def _add_tool_instructions(self, drafts: list[_Draft], tools: Sequence[Tool]) -> None:
        instructions = _TOOL_INSTRUCTIONS.format(
            tools="\n".join(dump(self._escape(_describe(tool))) for tool in tools),
            example=self._template.format.write([("NAME", {"PARAMETER": "VALUE"})]),
        )
        if drafts and drafts[0].role in ("system", "developer"):
            drafts[0].text += "\n\n" + instructions
        else:
            drafts.insert(0, _Draft("system", instructions))

    def _arranged(self, drafts: list[_Draft]) -> list[_Draft]:
        """Turns what the template has no place for into user text, and joins what it must."""
        template = self._template
        arranged: list[_Draft] = []
        # The last arranged turn ends with text that was not the user's own.
        was_moved = False
        for draft in drafts:
            previous = arranged[-1] if arranged else None
            moved = draft.role == "result" or not self._has_place(draft, arranged)
            if moved:
                draft.role = "user"
            if draft.role in ("system", "developer"):
                joins = not template.has_late_system
            else:
                joins = not template.repeats_roles or moved or was_moved
            if previous and joins and _can_join(previous, draft):
                previous.text = "\n\n".join(filter(None, [previous.text, draft.text]))
                previous.fields |= draft.fields
            else:
                arranged.append(draft)
            was_moved = moved
        return arranged

    def _has_place(self, draft: _Draft, earlier: list[_Draft]) -> bool:
        if draft.role not in ("system", "developer"):
            return True
        leads = not earlier or (len(earlier) == 1 and _can_join(earlier[0], draft))
        return self._template.has_system and (leads or self._template.has_late_system)

    def _turn(self, draft: _Draft) -> Turn:
        turn = self._template.turn(draft.role, draft.text, **draft.fields)
        if IMAGE in draft.text and draft.role == "user" and self._template.image_placeholder:
            parts = filter(None, re.split(f"({IMAGE})", draft.text))
            turn["content"] = [
                {"type": "image"} if part == IMAGE else {"type": "text", "text": part}
                for part in parts
            ]
        return turn


def _can_join(first: _Draft, second: _Draft) -> bool:
    roles = {first.role, second.role}
    same = len(roles) == 1 or roles == {"system", "developer"}
    return same and "tool" not in roles and "tool_calls" not in first.fields


def _describe(tool: Tool) -> dict[str, Any]:
    # Many templates walk `properties` without checking that it is there.
    parameters = tool.parameters or {"type": "object"}
    if "properties" not in parameters:
        parameters = {**parameters, "properties": {}}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Templates take an object. A call that was cut short is shown as the text that it is."""
    try:
        value = json.loads(call.arguments or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": call.arguments}
