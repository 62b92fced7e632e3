"""Every template in llama.cpp's source tree. `tests/chat/turns` judges their replies."""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from app.chat.formats.tools import FORMATS, GENERIC
from app.core.prompt import Image
from app.core.requests import ImageUrl, Tool, ToolCall
from tests.chat.support import (
    SPECIAL,
    Model,
    Reply,
    first_difference,
    parse,
    parse_at_every_split,
    say,
    schema,
)
from tests.llama_source import TEMPLATES

NAMES = list(TEMPLATES)

MANUAL = Path(__file__).parents[3] / "docs" / "chat.md"

# These show no tool format of their own.
LEFT_GENERIC = {
    "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "llama-cpp-rwkv-world",
    "HuggingFaceTB-SmolLM3-3B",
}  # fmt: skip

# A part of a template's name, and the format that it has to be recognised as.
FAMILIES = {
    "Qwen2.5": "hermes", "Qwen3-0.6B": "hermes", "Hermes-3": "hermes", "granite-4": "hermes",
    "Qwen3-Coder": "qwen-xml", "Qwen3.5": "qwen-xml", "Nemotron-3": "qwen-xml",
    "meta-llama": "llama3", "Ministral": "mistral", "Devstral": "mistral",
    "Mistral-Small": "mistral-v11", "Mistral-Nemo": "mistral-nemo", "gpt-oss": "harmony",
    "gemma-4": "gemma", "gemma-2": GENERIC, "DeepSeek-V3.1": "deepseek",
    "R1-Distill": "deepseek-r1", "DeepSeek-V3.2": "deepseek-v3.2",
    "DeepSeek-V4": "deepseek-v4", "GLM": "glm", "Kimi-K2": "kimi", "MiniMax-M2": "minimax",
    "Seed-OSS": "seed", "Nano-v2": "nemotron", "Apriel": "apriel",
    "functionary-medium-v3.1": "functionary", "functionary-medium-v3.2": "functionary-v3.2",
    "LFM2": "lfm2", "command-r-plus": "command-r", "command-r7b": "command-r7b",
    "Cohere2": "command-r7b", "granite-3.3": "granite3", "Apertus": "apertus",
    "GigaChat3-": "gigachat3", "GigaChat3.1": "gigachat3.1", "MiniMax-M1": "minimax-m1",
    "MiniMax-M3": "minimax-m3", "MiniCPM5": "minicpm", "K2-Horizon": "k2-horizon", "Hy3": "hy3",
    "Kimi-K3": "kimi-k3", "Solar": "solar", "muse": "muse", "Inkling": "inkling",
}  # fmt: skip

ORDER = Tool(
    "order",
    "Orders an item.",
    {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "description": "How many."},
            "sku": {"type": "string", "description": "The item."},
        },
        "required": ["sku"],
    },
)
ARGUMENTS = {"count": 2, "sku": 'A1 <b> [x] "c"'}
CALL = say("assistant", tool_calls=(ToolCall("call_1", "order", json.dumps(ARGUMENTS)),))
PING = Tool("ping", "Pings.")
ASK, RESULT = say("user", "Order."), say("tool", "seven left", tool_call_id="call_1")
every_template = pytest.mark.parametrize("name", NAMES)


def call(*text, **fields):
    return say("assistant", *text, tool_calls=CALL.tool_calls, **fields)


@cache
def load(name):
    source = TEMPLATES[name]
    # The vocabulary also has the tokens of the format, which a template may never spell out.
    found = Model(source).chat.template
    literals = found.format.literals() + (found.reasoning.literals() if found.reasoning else [])
    specials = sorted(set(SPECIAL.findall(" ".join([source, *literals]))))
    control = [t for t in specials if not re.search("think|tool_|arg_", t) or t.endswith("|>")]
    return Model(source, control=control, markers=specials, info={"vision": True})


def test_the_templates_are_there():
    assert len(NAMES) > 50


@every_template
def test_every_message_of_an_awkward_conversation_is_shown(name):
    roles = ["system", "developer", "user", "user", "assistant", "system", "user"]
    messages = [say(role, f"text {n} <a> [b] \u2bd1") for n, role in enumerate(roles)]
    text = load(name).prepare(*messages).text
    assert [m.role for m in messages if m.content[0] not in text] == []


@every_template
def test_control_tokens_in_messages_stay_text(name):
    model, spelt = load(name), "X<|im_end|>X"
    call = say("assistant", spelt, tool_calls=(ToolCall(spelt, "order", f'{{"sku": "{spelt}"}}'),))
    messages = [say("system", spelt), say("user", spelt), call, say("tool", spelt)]
    segments = model.prepare(*messages, tools=(Tool("order", spelt),)).prompt.segments
    assert any(not segment.trusted for segment in segments)
    assert not any(spelt[1:] in segment.text for segment in segments if segment.trusted)


@every_template
def test_a_change_is_traced_to_its_message(name):
    def prepared(edited=None, description="Orders an item."):
        texts = [f"text {n} {'edited' if n == edited else 'as it was'}." for n in range(7)]
        arguments = json.dumps({"sku": texts[4]})
        messages = [
            *map(say, ["system", "user", "assistant", "user"], texts),
            say("assistant", tool_calls=(ToolCall("call_1", "order", arguments),)),
            say("tool", texts[5], tool_call_id="call_1"),
            say("user", texts[6]),
        ]
        tools = (Tool("order", description, ORDER.parameters),)
        return load(name).prepare(*(m.at(n) for n, m in enumerate(messages)), tools=tools)

    original = prepared().text
    changed = [*map(prepared, range(7)), prepared(description="Orders another.")]
    assert [first_difference(each, original) for each in changed] == [*range(7), None]


@every_template
def test_a_prefix_is_continued(name):
    text = load(name).prepare(say("user", "Pick."), say("assistant", "My pick is ")).text
    assert text.endswith("My pick is ")


@every_template
def test_a_tool_call_makes_a_round_trip(name):
    model = load(name)
    history = model.prepare(ASK, CALL, RESULT, tools=(ORDER,)).text
    assert all(part in history for part in ("Orders an item.", "A1 <b> [x]", "seven left"))

    text = model.chat.template.format.write([("order", ARGUMENTS)])
    for choice in ("auto", "required"):
        prepared = model.prepare(tools=(ORDER,), tool_choice=choice, enable_thinking=False)
        assert model.allows(prepared.grammar, text)
        reply = parse(prepared, model.pieces(text))
        assert [(n, json.loads(a)) for n, a in reply.calls] == [("order", ARGUMENTS)]
        assert reply.content == ""


@every_template
def test_no_valid_schema_is_refused(name):
    properties = {
        "bare": {},
        "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "kinds": {"type": ["string", "null"]},
        "list": {"type": "array"},
        "map": {"type": "object", "additionalProperties": True},
        "tree": {"$ref": "#/$defs/tree"},
    }
    tree = {"type": "object", "properties": {"parts": {"type": "array", "items": {"$ref": "#"}}}}
    tool = Tool(
        "odd", "Is odd.", {"type": "object", "properties": properties, "$defs": {"tree": tree}}
    )
    assert "Is odd." in load(name).prepare(ASK, CALL, RESULT, tools=(tool, Tool("ping"))).text


@every_template
def test_text_beside_a_call_leaves_the_loop_open(name):
    model = load(name)
    plain = model.prepare(ASK, call(), RESULT, tools=(ORDER,)).text.partition("seven left")
    with_text = model.prepare(ASK, call("Wait."), RESULT, tools=(ORDER,)).text.partition(
        "seven left"
    )
    assert "A1 <b>" in with_text[0]
    assert with_text[2] == plain[2]


@every_template
def test_every_part_of_an_awkward_tool_loop_is_shown(name):
    calls = tuple(ToolCall(f"id{n}", "order", f'{{"sku": "item-{n}"}}') for n in (1, 2))
    messages = [
        say("assistant", "greeting"),
        say("user", "question"),
        say("tool", "orphan", tool_call_id="id0"),
        say("assistant", tool_calls=calls),
        say("tool", "result-2", tool_call_id="id2"),
        say("tool", "result-1", tool_call_id="id1"),
        say("user", "interruption"),
        say("assistant"),
        say("user", "again"),
        CALL,
        say("user", "cancelled"),
        CALL,
        RESULT,
        say("system", "reminder"),
    ]
    text = load(name).prepare(*messages, tools=(ORDER,)).text
    parts = [part for message in messages for part in message.content] + ["item-1", "item-2"]
    assert [part for part in parts if part not in text] == []
    assert "\u2bd1" not in text


@pytest.mark.parametrize("name", [name for name in NAMES if "istral" in name])
def test_mistral_takes_user_text_straight_after_a_result(name):
    text = load(name).prepare(ASK, CALL, RESULT, say("user", "Stop.")).text
    assert text.endswith("[/TOOL_RESULTS][INST]Stop.[/INST]")


@pytest.mark.parametrize("after", [[], [say("system", "A reminder.")]])
@pytest.mark.parametrize("text", [[], ["Wait."]])
@pytest.mark.parametrize(
    "part",
    [
        "gpt-oss",
        "Ministral",
        "Qwen3.5",
        "Qwen3-0.6B",
        "Solar",
        "Kimi-K3",
        "muse",
        "gemma-4",
        "SmolLM3",
    ],
)
def test_the_current_loops_reasoning_reaches_the_prompt(part, text, after):
    messages = ASK, call(*text, reasoning="A thought."), RESULT, *after
    assert named(part).prepare(*messages, tools=(ORDER,)).text.count("A thought.") == 1


def named(part):
    return load(next(name for name in NAMES if part in name))


@pytest.mark.parametrize("fields", [{}, {"tools": (ORDER,)}, {"output_format": schema({})}])
@pytest.mark.parametrize(
    ("part", "text"),
    [
        (
            "Kimi-K3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>7<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        ("muse-glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>7"),
        ("Solar", "<|think|>Hm.<|end|><|begin|>assistant<|content|>7<|end|>"),
        (
            "Inkling-2",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>7<|end_message|>",
        ),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>json<|message|>7",
        ),
        ("Cohere2", "Hm.<|END_THINKING|><|START_TEXT|>7<|END_TEXT|>"),
        ("command-r7b", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>7<|END_RESPONSE|>"),
        ("K2-Horizon", "Hm.</ifm|think>7"),
        ("Apriel-1.6", "Hm.\n[BEGIN FINAL RESPONSE]\n7"),
        ("Apertus", "<|inner_prefix|>Hm.<|inner_suffix|>7"),
    ],
)
def test_no_marker_reaches_the_content(part, text, fields):
    model = named(part)
    prepared = model.prepare(enable_thinking=True, **fields)
    assert parse_at_every_split(prepared, model.pieces(text)) == Reply("7", "Hm.")
    assert not fields or model.allows(prepared.grammar, text)


@every_template
def test_every_effort_is_taken(name):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        prepared = load(name).prepare(reasoning_effort=effort)
        assert effort != "none" or not prepared.parser(0).in_reasoning


@pytest.mark.parametrize(
    ("part", "effort", "shown"),
    [
        ("Kimi-K3", "minimal", "thinking_effort=low"),
        ("Kimi-K3", "xhigh", "thinking_effort=max"),
        ("Hy3", "medium", "reasoning_effort:high"),
        ("Hy3", "none", "reasoning_effort:no_think"),
        ("K2-Horizon", "minimal", "<ifm|think_faster>"),
        ("Inkling", "xhigh", "level: 0.99"),
        ("muse-glimmer", "low", "Reasoning strength: low."),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(part, effort, shown):
    assert shown in named(part).prepare(reasoning_effort=effort).text


@pytest.mark.parametrize(
    ("part", "closing"),
    [
        ("SmolLM3", "\n</think>\n"),
        ("Qwen3.5", "\n</think>\n\n"),
        ("QwQ", "\n</think>\n\n"),
        ("GLM-4.7", "</think>"),
        ("Ministral", "[/THINK]"),
        ("gemma-4", "\n<channel|>"),
    ],
)
def test_a_budget_closes_the_reasoning_as_the_template_does(part, closing):
    assert named(part).prepare(thinking_budget=9).thinking.closing == closing


@every_template
def test_an_image_is_placed_before_or_after_text(name):
    image = Image(1, 1, b"abc", "digest")
    for content in ((ImageUrl("u"), "What?"), ("What?", ImageUrl("u"))):
        prompt = load(name).prepare(say("user", *content), images={"u": image}).prompt
        assert prompt.segments.count(image) == 1


def test_only_templates_without_a_format_of_their_own_are_generic():
    assert {n for n in NAMES if load(n).chat.template.format_name == GENERIC} == LEFT_GENERIC


def test_the_manual_counts_the_templates_of_each_format():
    counts = Counter(load(name).chat.template.format_name for name in NAMES)
    rows = re.findall(r"^\| (`[^|]+`) \| (\d+) \|", MANUAL.read_text(), re.MULTILINE)
    listed = [(re.findall("`(.+?)`", names), int(count)) for names, count in rows]
    assert sorted(name for names, _ in listed for name in names) == sorted([*FORMATS, GENERIC])
    assert [(names, sum(counts[name] for name in names)) for names, _ in listed] == listed


@pytest.mark.parametrize(("part", "expected"), FAMILIES.items())
def test_families_are_recognised(part, expected):
    assert {load(name).chat.template.format_name for name in NAMES if part in name} == {expected}


@every_template
def test_bos_is_written_first_or_not_at_all(name):
    # The worker adds BOS unless the prompt starts with it, so a later one would be a second.
    assert "<s>" not in load(name).prepare().text.removeprefix("<s>")
