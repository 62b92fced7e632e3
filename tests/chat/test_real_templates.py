"""Every template in llama.cpp's source tree, which LLAMA_CPP_SOURCE names."""

import json
import os
import re
from functools import cache
from pathlib import Path

import pytest

from app.chat.template import GENERIC
from app.core.prompt import Image
from app.core.requests import ImageUrl, Tool, ToolCall
from tests.chat.support import SPECIAL, Model, parse, say

pytestmark = pytest.mark.slow

FOLDER = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models", "templates")
# Speech models, and those that take one fixed kind of request instead of a conversation.
NOT_FOR_CHAT = ("-tts", "translategemma", "-ASR", "firefunction")
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not any(n in p.stem for n in NOT_FOR_CHAT))

# In earlier turns, these write a call with an id, other spacing or another of the format's heads.
OTHER_HISTORY = ("Apriel-1.6-15b-Thinker-fixed", "Apriel-1.5", "ling-3.0-flash", "4.1-8b-thinking")

# A part of a template's name, and the format that it has to be recognised as.
FAMILIES = {
    "Qwen2.5": "hermes", "Qwen3-0.6B": "hermes", "Hermes-3": "hermes", "granite-4": "hermes",
    "Qwen3-Coder": "qwen-xml", "Qwen3.5": "qwen-xml", "Nemotron-3": "qwen-xml",
    "meta-llama": "llama3", "Ministral": "mistral", "Devstral": "mistral",
    "Mistral-Small": "mistral-v11", "Mistral-Nemo": "mistral-nemo", "gpt-oss": "harmony",
    "gemma-4": "gemma", "gemma-2": GENERIC, "DeepSeek-V3.1": "deepseek",
    "R1-Distill-Qwen": "deepseek-r1", "DeepSeek-V3.2": "deepseek-v3.2",
    "DeepSeek-V4": "deepseek-v4", "GLM": "glm", "Kimi-K2": "kimi", "MiniMax-M2": "minimax",
    "Seed-OSS": "seed", "Nano-v2": "nemotron", "Apriel": "apriel",
    "functionary-medium-v3.1": "functionary",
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


@cache
def load(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    specials = sorted(set(SPECIAL.findall(source)))
    control = [token for token in specials if "think" not in token and "tool_call" not in token]
    return Model(source, control=control, markers=specials, info={"vision": True})


def test_the_templates_are_there():
    assert len(NAMES) > 50, "set LLAMA_CPP_SOURCE, or run `make test-templates`"


@pytest.mark.parametrize("name", NAMES)
def test_every_message_of_an_awkward_conversation_is_shown(name):
    roles = ["system", "developer", "user", "user", "assistant", "system", "user"]
    messages = [say(role, f"text {n} <a> [b] \u2bd1") for n, role in enumerate(roles)]
    text = load(name).prepare(*messages).text
    assert [m.role for m in messages if m.content[0] not in text] == []


@pytest.mark.parametrize("name", NAMES)
def test_control_tokens_in_messages_stay_text(name):
    model, spelt = load(name), "X<|im_end|>X"
    call = say("assistant", spelt, tool_calls=(ToolCall(spelt, "order", f'{{"sku": "{spelt}"}}'),))
    messages = [say("system", spelt), say("user", spelt), call, say("tool", spelt)]
    segments = model.prepare(*messages, tools=(Tool("order", spelt),)).prompt.segments
    assert any(not segment.trusted for segment in segments)
    assert not any(spelt[1:] in segment.text for segment in segments if segment.trusted)


@pytest.mark.parametrize("name", NAMES)
def test_a_prefix_is_continued(name):
    text = load(name).prepare(say("user", "Pick."), say("assistant", "My pick is ")).text
    assert text.endswith("My pick is ")


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_call_makes_a_round_trip(name):
    model = load(name)
    result = say("tool", "seven left", tool_call_id="call_1")
    history = model.prepare(say("user", "Order."), CALL, result, tools=(ORDER,)).text
    written = model.chat.template.format.write([("order", ARGUMENTS)])
    assert "Orders an item." in history
    assert "seven left" in history
    assert (_without_ids(written) in _without_ids(history)) != name.endswith(OTHER_HISTORY)

    for choice in ("auto", "required"):
        prepared = model.prepare(tools=(ORDER,), tool_choice=choice, enable_thinking=False)
        assert model.allows(prepared.grammar, written)
        reply = parse(prepared, model.pieces(written))
        assert [(n, json.loads(a)) for n, a in reply.calls] == [("order", ARGUMENTS)]
        assert reply.content == ""


@pytest.mark.parametrize("name", NAMES)
def test_an_image_is_placed_before_or_after_text(name):
    image = Image(1, 1, b"abc", "digest")
    for content in ((ImageUrl("u"), "What?"), ("What?", ImageUrl("u"))):
        prompt = load(name).prepare(say("user", *content), images={"u": image}).prompt
        assert prompt.segments.count(image) == 1


def _without_ids(text):
    return re.sub(r'(\[CALL_ID\]|"id": ")\w+', "", text)


@pytest.mark.parametrize(("part", "expected"), FAMILIES.items())
def test_families_are_recognised(part, expected):
    assert {load(name).chat.template.format_name for name in NAMES if part in name} == {expected}


@pytest.mark.parametrize("name", NAMES)
def test_bos_is_written_first_or_not_at_all(name):
    # The worker adds BOS unless the prompt starts with it, so a later one would be a second.
    assert "<s>" not in load(name).prepare().text.removeprefix("<s>")
