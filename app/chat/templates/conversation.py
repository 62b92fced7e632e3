"""A request's messages and tools, escaped and written as its template can take them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from app.chat.formats.tools import dump
from app.chat.templates.arrangement import RESULT, Draft, arranged
from app.chat.templates.escaping import BRIDGE, IMAGE, SPLICE
from app.chat.templates.probe import Turn
from app.chat.templates.reasoning_support import FIELDS
from app.chat.templates.template import ChatTemplate
from app.core.requests import Message, Tool, ToolCall, newest_user_index

_TOOL_INSTRUCTIONS = """You can call these functions, described in JSON:
{tools}

To call one, write this, with its name and arguments:
{example}

{results}If you need no function, just answer."""
_RESULT_INSTRUCTIONS = "Its result comes back between <tool_response> and </tool_response>. "


class Conversation:
    """With `describes_tools`, the system prompt lists the tools, and the template gets none."""

    def __init__(
        self, template: ChatTemplate, tools: Sequence[Tool], *, thinks: bool, describes_tools: bool
    ) -> None:
        self._template = template
        self._support = template.tools
        self._escape = template.escaper.escape
        self._tools = tools
        self._thinks = thinks
        self._describes_tools = describes_tools
        # Text that goes in front of a call once the template has written that.
        self._splices: list[str] = []

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], end: str) -> str:
        """`end` is added to the last message's text."""
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        loop_start = newest_user_index(messages)
        drafts = [self._draft(m, names, in_loop=n > loop_start) for n, m in enumerate(messages)]
        if end:
            drafts[-1].text += end
        described = [self._escape(_describe(tool)) for tool in self._tools]
        if described and self._describes_tools:
            self._add_tool_instructions(drafts, described)
        elif described:
            listed = [{"type": "function", "function": tool} for tool in described]
            variables = {**variables, self._support.variable: listed}
        turns = [self._turn(draft) for draft in arranged(drafts, self._template)]
        return self._finished(self._template.render(turns, variables))

    def _draft(self, message: Message, tool_names: dict[str, str], *, in_loop: bool) -> Draft:
        template = self._template
        draft = Draft(message.role, message_text(message, template))
        if message.role == "developer" and not template.has_developer:
            draft.role = "system"
        if message.name:
            draft.fields["name"] = self._escape(message.name)
        if in_loop or not template.thinking.is_inline:
            draft.reasoning = self._escape(message.reasoning or "")
        if self._support.writes_calls:
            draft.calls = tuple(message.tool_calls)
        elif message.tool_calls:
            calls = [self._escape([call.name, _arguments(call)]) for call in message.tool_calls]
            draft.text = "\n".join(filter(None, [draft.text, template.format.write(calls)]))
        if message.role != "tool":
            return draft
        if not self._support.writes_results:
            return Draft(RESULT, f"<tool_response>\n{draft.text}\n</tool_response>")
        draft.call_id = message.tool_call_id or ""
        draft.fields["tool_call_id"] = self._id(draft.call_id)
        draft.fields.setdefault("name", self._escape(tool_names.get(draft.call_id, "tool")))
        return draft

    def _add_tool_instructions(self, drafts: list[Draft], described: list[Turn]) -> None:
        instructions = _TOOL_INSTRUCTIONS.format(
            tools="\n".join(map(dump, described)),
            example=self._template.format.write([("NAME", {"PARAMETER": "VALUE"})]),
            results="" if self._support.writes_results else _RESULT_INSTRUCTIONS,
        )
        if drafts and drafts[0].role in ("system", "developer"):
            drafts[0].text += "\n\n" + instructions
        else:
            drafts.insert(0, Draft("system", instructions))

    def _turn(self, draft: Draft) -> Turn:
        template, thinking = self._template, self._template.thinking
        text, reasoning = draft.text, draft.reasoning
        fields: Turn = dict(draft.fields)
        if draft.calls:
            fields["tool_calls"] = [self._call(call) for call in draft.calls]
        if draft.calls and text and self._support.misplaces_text:
            first = fields["tool_calls"][0]["function"]
            first["name"] = f"{SPLICE}{len(self._splices)};{first['name']}"
            self._splices.append(text)
            text = ""
        if reasoning and draft.calls and thinking.excludes_text:
            text, reasoning = "", "\n\n".join(filter(None, [reasoning, text]))
        if reasoning and not thinking.is_inline:
            fields |= dict.fromkeys(FIELDS, reasoning)
        elif reasoning and template.reasoning and self._thinks:
            text = template.reasoning.opening + reasoning + template.reasoning.closing + text

        turn = template.turn(draft.role, text, **fields)
        if IMAGE in text and draft.role == "user" and template.image_placeholder:
            turn["content"] = [
                {"type": "image"} if part == IMAGE else {"type": "text", "text": part}
                for part in filter(None, re.split(f"({IMAGE})", text))
            ]
        return turn

    def _call(self, call: ToolCall) -> Turn:
        arguments = self._escape(_arguments(call))
        if self._support.needs_json_arguments:
            arguments = dump(arguments)
        function = {"name": self._escape(call.name), "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        escaped = self._template.escaper.escape_text(call_id)
        if self._support.needs_short_ids:
            return hashlib.sha256(escaped.encode()).hexdigest()[:9]
        return escaped

    def _finished(self, text: str) -> str:
        """Takes out the marks that were there only for the template."""
        if self._splices:
            opening = re.escape(self._template.format.openings[0])
            text = re.sub(
                rf"({opening})?{SPLICE}(\d+);",
                lambda mark: self._splices[int(mark[2])] + mark[1] if mark[1] else "",
                text,
            )
        return text.replace(self._support.bridge, "").replace(BRIDGE, "")


def message_text(message: Message, template: ChatTemplate) -> str:
    """Escaped. Neighbouring text parts are joined by a line break."""
    text, after_text = [], False
    for part in message.content:
        if isinstance(part, str):
            text += ["\n" * after_text, template.escaper.escape_text(part)]
        else:
            text.append(IMAGE)
        after_text = isinstance(part, str)
    return "".join(text)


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
