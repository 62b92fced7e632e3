"""Writes a request's messages and tools in the form that its template can take."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from app.chat.templates.arrangement import RESULT, Turn, arranged, in_call_order, place_tools
from app.chat.templates.boundaries import label, labelled
from app.chat.templates.escaping import BRIDGE, IMAGE, SPLICE
from app.chat.templates.reasoning_support import FIELDS
from app.chat.templates.template import ChatTemplate
from app.chat.templates.trial import TurnDict
from app.core.call_syntax import dump
from app.core.requests import Message, OutputFormat, Tool, ToolCall, newest_user_index

_TOOL_INSTRUCTIONS = """You can call these functions, described in JSON:
{tools}

To call one, write this, with its name and arguments:
{example}

{results}If you need no function, just answer."""
_RESULT_INSTRUCTIONS = "Its result comes back between <tool_response> and </tool_response>. "
_OUTPUT_INSTRUCTIONS = {
    kind: f"When you need no more tool calls, give your final answer as {form}:\n"
    for kind, form in {
        "json_schema": "JSON that matches this schema",
        "regex": "text that matches this regular expression",
        "gbnf": "text that matches this grammar",
    }.items()
}


class Conversation:
    """Escapes and arranges messages for one render, and runs the template on them.

    With `describes_tools`, the system prompt lists the tools, and the template is given none.
    With `labels`, each message says where it came from, and the result is not a prompt.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tools: Sequence[Tool],
        output: OutputFormat | None,
        *,
        thinks: bool,
        describes_tools: bool,
        labels: bool = False,
    ) -> None:
        self._template = template
        self._support = template.tools
        self._escape = template.escaper.escape
        self._tools = tools
        self._output = output
        self._thinks = thinks
        self._describes_tools = describes_tools
        self._labels = labels
        # Text that goes in front of a call once the template has written that.
        self._splices: list[str] = []

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], end: str) -> str:
        """Renders the messages, with `end` added to the text of the last."""
        messages, tools = place_tools(
            messages, self._tools, lambda tool: dump(_describe(tool)), is_last_open=bool(end)
        )
        messages = list(in_call_order(messages))
        whole = len(messages) - bool(end)
        messages[:whole] = map(self._with_reasoning_apart, messages[:whole])
        loop_start = newest_user_index(messages)
        turns = [self._turn(m, in_loop=n > loop_start) for n, m in enumerate(messages)]
        if end:
            turns[-1].text += end
        described = [self._escape(_describe(tool)) for tool in tools]
        for tool in described if self._labels else ():
            tool["name"] = label(None) + tool["name"]
            tool["description"] = labelled(tool["description"], None)
        if described and self._describes_tools:
            self._add_tool_instructions(turns, described)
        elif described:
            listed = [{"type": "function", "function": tool} for tool in described]
            variables = {**variables, self._support.variable: listed}
        if described and (output := self._output):
            # The grammar would mask an answer in prose, and leave the model only more calls.
            value = output.value if isinstance(output.value, str) else dump(output.value)
            instruction = _OUTPUT_INSTRUCTIONS[output.kind] + self._escape(value)
            _instruct(turns, labelled(instruction, None) if self._labels else instruction)
        written = [self._as_dict(turn) for turn in arranged(turns, self._template)]
        return self._finished(self._template.render(written, variables))

    def _with_reasoning_apart(self, message: Message) -> Message:
        """A reply may come back with its reasoning in the text, between the model's own tags."""
        tags, (text, *rest) = self._template.hidden_tags, message.content or ("",)
        if not (tags and message.role == "assistant" and isinstance(text, str)):
            return message
        thought, close, answer = text.removeprefix(tags.open).partition(tags.close)
        if not (close and text.startswith(tags.open)):
            return message
        return replace(message, content=(answer, *rest), reasoning=message.reasoning or thought)

    def _turn(self, message: Message, *, in_loop: bool) -> Turn:
        template = self._template
        turn = Turn(message.role, message_text(message, template, labels=self._labels))
        if message.role == "developer" and not template.has_developer:
            turn.role = "system"
        if message.name:
            turn.fields["name"] = self._escape(message.name)
        if in_loop or not template.thinking.is_inline:
            turn.reasoning = self._escape(message.reasoning or "")
        if self._labels:
            turn.reasoning = labelled(turn.reasoning, message.source)
        if self._support.writes_calls:
            turn.calls = tuple(message.tool_calls)
        elif message.tool_calls:
            calls = [self._escaped_call(call) for call in message.tool_calls]
            turn.text = "\n".join(filter(None, [turn.text, template.format.write(calls)]))
        if message.role != "tool":
            return turn
        if not self._support.writes_results:
            return Turn(RESULT, f"<tool_response>\n{turn.text}\n</tool_response>")
        turn.fields["tool_call_id"] = self._id(message.tool_call_id or "")
        turn.fields.setdefault("name", "tool")
        return turn

    def _add_tool_instructions(self, turns: list[Turn], described: list[TurnDict]) -> None:
        instructions = _TOOL_INSTRUCTIONS.format(
            tools="\n".join(map(dump, described)),
            example=self._template.format.write([("NAME", {"PARAMETER": "VALUE"})]),
            results="" if self._support.writes_results else _RESULT_INSTRUCTIONS,
        )
        _instruct(turns, instructions)

    def _as_dict(self, turn: Turn) -> TurnDict:
        template, thinking = self._template, self._template.thinking
        text, reasoning = turn.text, turn.reasoning
        fields: TurnDict = dict(turn.fields)
        if turn.calls:
            fields["tool_calls"] = [self._call(call) for call in turn.calls]
        if turn.calls and text and self._support.misplaces_text:
            first = fields["tool_calls"][0]["function"]
            first["name"] = f"{SPLICE}{len(self._splices)};{first['name']}"
            self._splices.append(text)
            text = ""
        if reasoning and turn.calls and thinking.excludes_text:
            text, reasoning = "", "\n\n".join(filter(None, [reasoning, text]))
        if reasoning and not thinking.is_inline:
            fields |= dict.fromkeys(FIELDS, reasoning)
        elif reasoning and template.reasoning and self._thinks:
            text = template.reasoning.opening + reasoning + template.reasoning.closing + text

        written = template.turn(turn.role, text, **fields)
        if IMAGE in text and turn.role == "user" and template.image_placeholder:
            written["content"] = [
                {"type": "image"} if part == IMAGE else {"type": "text", "text": part}
                for part in filter(None, re.split(f"({IMAGE})", text))
            ]
        return written

    def _call(self, call: ToolCall) -> TurnDict:
        name, arguments = self._escaped_call(call)
        as_json = self._support.needs_json_arguments
        function = {"name": name, "arguments": dump(arguments) if as_json else arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _escaped_call(self, call: ToolCall) -> tuple[str, dict[str, Any]]:
        name, arguments = self._escape([call.name, _arguments(call)])
        if self._labels:
            name = label(call.source) + name
            texts = {key: value for key, value in arguments.items() if isinstance(value, str)}
            arguments |= {key: labelled(text, call.source) for key, text in texts.items()}
        return name, arguments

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


def message_text(message: Message, template: ChatTemplate, *, labels: bool = False) -> str:
    """A message's content, escaped. Neighbouring text parts are joined by a line break."""
    text, after_text = [], False
    for part, source in zip(
        message.content, message.part_sources or repeat(message.source), strict=False
    ):
        if isinstance(part, str):
            escaped = template.escaper.escape_text(part)
            text += ["\n" * after_text, labelled(escaped, source) if labels else escaped]
        else:
            # A label beside an image is one more text part, which may change the render.
            is_alone = labels and len(message.content) == 1
            text.append(IMAGE + label(source) if is_alone else IMAGE)
        after_text = isinstance(part, str)
    return "".join(text)


def _instruct(turns: list[Turn], instructions: str) -> None:
    if turns and turns[0].role in ("system", "developer"):
        turns[0].text += "\n\n" + instructions
    else:
        turns.insert(0, Turn("system", instructions))


def _describe(tool: Tool) -> dict[str, Any]:
    # Many templates walk `properties` without checking that it is there.
    parameters = tool.parameters or {"type": "object"}
    if "properties" not in parameters:
        parameters = {**parameters, "properties": {}}
    described = _required_first(parameters)
    return {"name": tool.name, "description": tool.description, "parameters": described}


def _required_first(part: Any) -> Any:
    """A schema in the order of a function's signature, which is what models are trained on.

    In alphabetical order, a small model invents values for the optional properties that lead.
    """
    if isinstance(part, list):
        return [_required_first(each) for each in part]
    if not isinstance(part, Mapping):
        return part
    ordered = {key: _required_first(value) for key, value in part.items()}
    listed, required = ordered.get("properties"), ordered.get("required")
    if isinstance(listed, dict) and isinstance(required, list):
        first = {
            name: listed[name] for name in required if isinstance(name, str) and name in listed
        }
        ordered["properties"] = first | listed
    return ordered


def _arguments(call: ToolCall) -> dict[str, Any]:
    """A call's arguments as the object that templates take. Invalid JSON is wrapped as text."""
    try:
        value = json.loads(call.arguments or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": call.arguments}
