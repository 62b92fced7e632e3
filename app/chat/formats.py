"""How each family of models writes tool calls. The parser and the grammar both follow these.

Calls are written as `before CALL (between CALL)* after`, and a call as
`open NAME middle ARGUMENTS close`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

# In a literal, this stands for an id that the model makes up.
ID = "\x01"
ID_PATTERN = "[A-Za-z0-9]{1,32}"

Call = tuple[str, Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Json:
    """The arguments are a JSON object."""


@dataclass(frozen=True, slots=True)
class Tagged:
    """Each argument is `open KEY middle VALUE close`: a string as it is, anything else as JSON."""

    open: str
    middle: str
    close: str
    # Replaces `middle` before a JSON value, in a format that says which kind follows.
    json_middle: str | None = None


@dataclass(frozen=True, slots=True)
class Braced:
    """Like JSON without spaces, with bare keys, and with unescaped strings between `quote`s."""

    quote: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    before: str = ""
    open: str
    middle: str
    arguments: Json | Tagged | Braced = Json()
    close: str = ""
    between: str = ""
    after: str = ""
    # A call is a whole message: it neither follows text nor has another beside it.
    alone: bool = False
    # Other pairs of `open` and `middle` that such a model writes, although its template does not.
    other_heads: tuple[tuple[str, str], ...] = ()

    @property
    def heads(self) -> tuple[tuple[str, str], ...]:
        return ((self.before + self.open, self.middle), *self.other_heads)

    def literals(self) -> list[str]:
        literals = [self.close, self.between, self.after, *(p for h in self.heads for p in h)]
        match self.arguments:
            case Tagged(open, middle, close, json_middle):
                literals += [open, middle, close, json_middle or ""]
            case Braced(quote):
                literals.append(quote)
        return literals

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            self.open + name + self.middle + self.write_arguments(arguments) + self.close
            for name, arguments in calls
        )
        return (self.before + self.between.join(written) + self.after).replace(ID, "0")

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        match self.arguments:
            case Tagged() as tags:
                return "".join(_write_tagged(tags, *item) for item in arguments.items())
            case Braced(quote):
                return _write_braced(arguments, quote)
        return dump(arguments)


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_tagged(tags: Tagged, key: str, value: Any) -> str:
    if isinstance(value, str):
        return tags.open + key + tags.middle + value + tags.close
    return tags.open + key + (tags.json_middle or tags.middle) + dump(value) + tags.close


def _write_braced(value: Any, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{_write_braced(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_braced(item, quote) for item in value) + "]"
    return dump(value)


def _json_call(before: str, between: str, after: str) -> ToolFormat:
    return ToolFormat(
        before=before, open='{"name": "', middle='", "arguments": ', close="}", between=between,
        after=after,
    )  # fmt: skip


def _xml_call(tag: str) -> ToolFormat:
    return ToolFormat(
        open=f"<{tag}>\n<function=",
        middle=">\n",
        arguments=Tagged("<parameter=", ">\n", "\n</parameter>\n"),
        close=f"</function>\n</{tag}>",
        between="\n",
    )


def _deepseek_call(open: str, middle: str, close: str) -> ToolFormat:
    return ToolFormat(
        before=_bars("<|tool▁calls▁begin|>"),
        open=_bars("<|tool▁call▁begin|>" + open),
        middle=_bars(middle),
        close=_bars(close + "<|tool▁call▁end|>"),
        after=_bars("<|tool▁calls▁end|>"),
    )


def _dsml_call(section: str) -> ToolFormat:
    return ToolFormat(
        before=_bars(f"<|DSML|{section}>\n"),
        open=_bars('<|DSML|invoke name="'),
        middle='">\n',
        arguments=Tagged(
            _bars('<|DSML|parameter name="'),
            '" string="true">',
            _bars("</|DSML|parameter>\n"),
            json_middle='" string="false">',
        ),
        close=_bars("</|DSML|invoke>"),
        between="\n",
        after=_bars(f"\n</|DSML|{section}>"),
    )


def _bars(text: str) -> str:
    """DeepSeek's tokens use full-width bars."""
    return text.replace("|", "\uff5c")


HERMES = ToolFormat(
    open='<tool_call>\n{"name": "', middle='", "arguments": ', close="}\n</tool_call>", between="\n"
)

# Detection takes the first that fits.
FORMATS = {
    "hermes": HERMES,
    "qwen-xml": _xml_call("tool_call"),
    "seed": _xml_call("seed:tool_call"),
    "llama3": ToolFormat(
        open='{"name": "',
        middle='", "parameters": ',
        close="}",
        alone=True,
        other_heads=tuple(
            (start, '", "parameters": ')
            for start in (
                '<|python_tag|>{"name": "',
                '{"type": "function", "name": "',
                '<|python_tag|>{"type": "function", "name": "',
            )
        ),
    ),
    "mistral": ToolFormat(open="[TOOL_CALLS]", middle="[ARGS]"),
    "mistral-v11": ToolFormat(open="[TOOL_CALLS]", middle=f"[CALL_ID]{ID}[ARGS]"),
    "mistral-nemo": replace(_json_call("[TOOL_CALLS][", ", ", "]"), close=f', "id": "{ID}"}}'),
    "harmony": ToolFormat(
        open=" to=functions.",
        middle="<|channel|>commentary json<|message|>",
        alone=True,
        other_heads=(
            (" to=functions.", "<|channel|>commentary <|constrain|>json<|message|>"),
            (" to=functions.", "<|channel|>commentary <|constrain|> json<|message|>"),
            ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
            ("<|channel|>commentary to=functions.", "<|constrain|>json<|message|>"),
            ("<|channel|>commentary to=functions.", " json<|message|>"),
            ("<|channel|>commentary to=functions.", "<|message|>"),
        ),
    ),
    "gemma": ToolFormat(
        open="<|tool_call>call:", middle="", arguments=Braced('<|"|>'), close="<tool_call|>"
    ),
    "deepseek": _deepseek_call("", "<|tool▁sep|>", ""),
    "deepseek-r1": _deepseek_call("function<|tool▁sep|>", "\n```json\n", "\n```"),
    "deepseek-v3.2": _dsml_call("function_calls"),
    "deepseek-v4": _dsml_call("tool_calls"),
    "glm": ToolFormat(
        open="<tool_call>",
        middle="\n",
        arguments=Tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        close="</tool_call>",
        between="\n",
    ),
    "kimi": ToolFormat(
        before="<|tool_calls_section_begin|>",
        open="<|tool_call_begin|>functions.",
        middle=f":{ID}<|tool_call_argument_begin|>",
        close="<|tool_call_end|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax": ToolFormat(
        before="<minimax:tool_call>\n",
        open='<invoke name="',
        middle='">\n',
        arguments=Tagged('<parameter name="', '">', "</parameter>\n"),
        close="</invoke>",
        between="\n",
        after="\n</minimax:tool_call>",
    ),
    "nemotron": _json_call("<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "apriel": _json_call("<tool_calls>[", ", ", "]</tool_calls>"),
    "functionary": ToolFormat(open="<function=", middle=">", close="</function>"),
}
