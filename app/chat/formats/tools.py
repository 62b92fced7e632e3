"""The tool-call format of each family of models. A new format is one more entry in `FORMATS`."""

from dataclasses import replace

from app.core.call_syntax import ID, NAME, Braced, Elements, Json, Pythonic, Tagged, ToolFormat

# The name for a model with no known format. Its system prompt asks for calls in Hermes's format.
GENERIC = "generic"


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
        bare=("<function=", "</function>"),
    )


def _deepseek_call(open: str, middle: str, close: str) -> ToolFormat:
    return ToolFormat(
        before=_bars("<|tool▁calls▁begin|>"),
        open=_bars("<|tool▁call▁begin|>" + open),
        middle=_bars(middle),
        close=_bars(close + "<|tool▁call▁end|>"),
        after=_bars("<|tool▁calls▁end|>"),
        other_afters=("",),
    )


def _dsml_call(section: str, prefix: str = "|DSML|") -> ToolFormat:
    return ToolFormat(
        before=_bars(f"<{prefix}{section}>\n"),
        open=_bars(f'<{prefix}invoke name="'),
        middle='">\n',
        arguments=Tagged(
            _bars(f'<{prefix}parameter name="'),
            '" string="true">',
            _bars(f"</{prefix}parameter>\n"),
            json_middle='" string="false">',
        ),
        close=_bars(f"</{prefix}invoke>"),
        between="\n",
        after=_bars(f"\n</{prefix}{section}>"),
    )


def _key_value_call(spelling: str, middle: str) -> ToolFormat:
    """GLM's tags under other names, in a section of their own."""
    section, call, key, value = map(
        spelling.format, ("tool_calls", "tool_call", "arg_key", "arg_value")
    )
    return ToolFormat(
        before=f"<{section}>\n",
        open=f"<{call}>",
        middle=middle,
        arguments=Tagged(f"<{key}>", f"</{key}>\n<{value}>", f"</{value}>\n"),
        close=f"</{call}>",
        between="\n",
        after=f"\n</{section}>",
    )


def _bars(text: str) -> str:
    """DeepSeek's tokens use full-width bars."""
    return text.replace("|", "\uff5c")


_MINIMAX = "]<]minimax[>["

HERMES = ToolFormat(
    open='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    close="}\n</tool_call>",
    between="\n",
    bare=('{"name": "', "}"),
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
        single=True,
        other_openings=(
            '{"type": "function", "name": "',
            '<|python_tag|>{"name": "',
            '<|python_tag|>{"type": "function", "name": "',
        ),
        other_middles=('", "arguments": ',),
    ),
    "mistral": ToolFormat(open="[TOOL_CALLS]", middle="[ARGS]"),
    "mistral-v11": ToolFormat(
        open="[TOOL_CALLS]", middle=f"[CALL_ID]{ID}[ARGS]", other_middles=("[ARGS]",)
    ),
    "mistral-nemo": replace(
        _json_call("[TOOL_CALLS][", ", ", "]"), close=f', "id": "{ID}"}}', other_closes=("}",)
    ),
    "harmony": ToolFormat(
        open=" to=functions.",
        middle="<|channel|>commentary json<|message|>",
        between="<|end|><|start|>assistant",
        alone=True,
        single=True,
        other_heads=tuple(
            head
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for kind in (
                "",
                " json",
                " <|constrain|>json",
                " <|constrain|> json",
                "<|constrain|>json",
            )
            for head in (
                (" to=functions.", f"{channel}{kind}<|message|>"),
                (f"{channel} to=functions.", f"{kind}<|message|>"),
            )
        ),
    ),
    "gemma": ToolFormat(
        open="<|tool_call>call:",
        middle="",
        arguments=Braced('<|"|>'),
        close="<tool_call|>",
        text_after=True,
    ),
    "deepseek": _deepseek_call("", "<|tool▁sep|>", ""),
    "deepseek-r1": _deepseek_call("function<|tool▁sep|>", "\n```json\n", "\n```"),
    "deepseek-v3.2": _dsml_call("function_calls"),
    "deepseek-v4": _dsml_call("tool_calls"),
    "deepseek-v4.1": _dsml_call("calls", prefix="|DSML| "),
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
        other_openings=("<|tool_call_begin|>functions.",),
        other_afters=("",),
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
    "apriel": replace(
        _json_call("<tool_calls>[", ", ", "]</tool_calls>"), other_closes=(f', "id": "{ID}"}}',)
    ),
    "functionary": ToolFormat(open="<function=", middle=">", close="</function>"),
    "lfm2": ToolFormat(
        before="<|tool_call_start|>[",
        open="",
        middle="(",
        arguments=Pythonic(),
        close=")",
        between=", ",
        after="]<|tool_call_end|>",
        text_after=True,
    ),
    "llama4": ToolFormat(
        before="[",
        open="",
        middle="(",
        arguments=Pythonic(),
        close=")",
        between=", ",
        after="]",
        other_openings=("<|python_start|>[",),
        other_afters=("]<|python_end|>",),
    ),
    "command-r7b": ToolFormat(
        before="<|START_ACTION|>[\n    ",
        open=f'{{"tool_call_id": "{ID}", "tool_name": "',
        middle='", "parameters": ',
        close="}",
        between=",\n    ",
        after="\n]<|END_ACTION|>",
    ),
    "command-r": ToolFormat(
        before="Action:\n```json\n[\n    ",
        open='{\n        "tool_name": "',
        middle='",\n        "parameters": ',
        arguments=Json(indent=4),
        close="\n    }",
        between=",\n    ",
        after="\n]```",
        other_openings=('Action: ```json\n[\n    {\n        "tool_name": "',),
        no_call="directly-answer",
    ),
    "granite3": _json_call("<|tool_call|>[", ", ", "]"),
    "apertus": ToolFormat(
        before="<|tools_prefix|>[",
        open='{"',
        middle='": ',
        close="}",
        between=", ",
        after="]<|tools_suffix|>",
    ),
    "gigachat3": replace(
        _json_call("<|message_sep|>\n\nfunction call<|role_sep|>\n", "", ""),
        single=True,
        end="<|message_sep|>\n\n",
    ),
    "gigachat3.1": replace(_json_call("<|function_call|>", "", ""), single=True),
    "minimax-m1": _json_call("<tool_calls>\n", "\n", "\n</tool_calls>"),
    "minimax-m3": ToolFormat(
        before=f"{_MINIMAX}<tool_call>\n",
        open=f'{_MINIMAX}<invoke name="',
        middle='">',
        arguments=Elements(_MINIMAX),
        close=f"{_MINIMAX}</invoke>",
        between="\n",
        after=f"\n{_MINIMAX}</tool_call>",
    ),
    "minicpm": ToolFormat(
        open='<function name="',
        middle='">',
        arguments=Tagged('<param name="', '">', "</param>", guard=("<![CDATA[", "]]>")),
        close="</function>",
        between="\n",
    ),
    "k2-horizon": _key_value_call("ifm|{}", middle="\n"),
    "hy3": _key_value_call("{}:opensource", middle="<tool_sep:opensource>\n"),
    "kimi-k3": ToolFormat(
        before="<|open|>tools<|sep|>",
        open='<|open|>call tool="',
        middle=f'" index="{ID}"<|sep|>',
        arguments=Tagged(
            '<|open|>argument key="',
            '" type="string"<|sep|>',
            "<|close|>argument<|sep|>",
            json_middle=f'" type="{ID}"<|sep|>',
            escapes_keys=True,
        ),
        close="<|close|>call<|sep|>",
        after="<|close|>tools<|sep|>",
    ),
    "solar": ToolFormat(
        before="<|tool_calls|>",
        open=f"<|tool_call:begin|>{ID}<|tool_call:name|>",
        middle="<|tool_call:args|>",
        close="<|tool_call:end|>",
        alone=True,
    ),
    "muse": ToolFormat(
        open=" to=",
        middle=f'<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        arguments=Tagged('<atem:parameter name="', '">', "</atem:parameter>\n"),
        close="</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        alone=True,
    ),
    "inkling": ToolFormat(
        open="",
        middle=f'<|content_invoke_tool_json|>{{"name":"{NAME}","args":',
        arguments=Json(separators=(",", ":")),
        close="}<|end_message|>",
        between="<|message_model|>",
        alone=True,
    ),
    "functionary-v3.2": ToolFormat(open="", middle="\n", between=">>>", alone=True),
}
