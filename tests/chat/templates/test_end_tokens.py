"""The tokens that end a reply under each template in llama.cpp's source tree."""

import re

import pytest

from app.core.defaults import ModelDefaults
from tests.chat.support import SPECIAL, Model
from tests.llama_source import SOURCE

FOLDER = SOURCE / "models" / "templates"
TOKEN = re.compile(rf"<[|\uff5c][^<>\s]+>|<\w+_(?:of_\w+|\d+)>|<seed:eos>|<sep>|{SPECIAL.pattern}")
# By a part of a template's name: its end tokens, and those that it has with tools.
EXPECTED = {
    "gpt-oss": ("<|return|>", "<|return|> <|call|>"),
    "Solar": ("", "<|calls|>"),
    "muse": ("<|eot|>",) * 2,
    "Inkling": ("<|content_model_end_sampling|>",) * 2,
    "Kimi-K3": ("<|end_of_msg|>",) * 2,
    "command-r7b": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "GLM": ("<|user|>", "<|user|> <|observation|>"),
    "gemma-4": ("<turn|>", "<turn|> <|tool_response>"),
    "GigaChat3-": ("<|message_sep|>", ""),
    "Apertus": ("<|assistant_end|>",) * 2,
    "Qwen3": ("<|im_stop|>",) * 2,
}


def ends(source, control, listed=()):
    """The end tokens without tools and with them, if the publisher lists `listed`."""
    ids = Model(control=control, markers=()).chat._info.vocabulary.control_tokens
    info = {"defaults": ModelDefaults(end_ids=tuple(ids[each] for each in listed))}
    chat = Model(source, control=control, markers=(), info=info).chat
    return [{t for t in ids if ids[t] in found} for found in (chat.end_ids, chat.tool_end_ids)]


def test_a_token_between_reasoning_and_answer_is_no_end_in_an_unknown_format():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning %}{{ m.reasoning }}<|part|>"
        "{% endif %}{{ m.content }}<|part|><|over|>{% endfor %}"
    )
    control = ["<|user|>", "<|part|>", "<|over|>"]
    assert ends(source, control, listed=["<|part|>"]) == [{"<|over|>"}] * 2


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.jinja")), ids=lambda path: path.stem)
def test_no_end_token_cuts_the_turn_that_a_template_writes(path):
    # The stand-in vocabulary already ends at <|im_end|>.
    source = path.read_text().replace("<|im_end|>", "<|im_stop|>")
    template = Model(source).chat.template
    tools, question = template.tools, template.turn("user", "Ask")
    thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Think")

    def written(turns, last, **variables):
        """From the first word of the assistant's turn to its last."""
        switches = {"add_generation_prompt": False, "enable_thinking": True, "thinking": True}
        text = template.render(turns, variables | switches)
        return re.search(f"(?s)(Think.*|first_value.*|){last}", text.rpartition("Ask")[2])[0], text

    if any(kind in path.stem for kind in ("-tts", "translategemma", "firefunction")):
        assert ends(source, TOKEN.findall(source)) == [set(), set()]
        return
    answer, whole = written([question, template.turn("assistant", "Say", **thought)], "Say")
    call = ""
    if tools.writes_calls:
        turns = [question, *tools.loop(**thought)[1:]]
        call, more = written(turns, "second_value", **tools.sample_variables)
        whole += more
    control = sorted(set(TOKEN.findall(source + whole)))
    plain, with_tools = ends(source, control)
    assert not plain.intersection(TOKEN.findall(answer))
    assert not with_tools.intersection(TOKEN.findall(answer + call))
    for family, expected in EXPECTED.items():
        if family in path.stem:
            assert [plain, with_tools] == [set(each.split()) for each in expected]
    # Nor does a publisher's list end a reply between its reasoning and its answer.
    assert not ends(source, control, listed=control)[0].intersection(TOKEN.findall(answer))
