import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.config.settings import Limits
from app.core.errors import ContextOverflowError, InvalidRequestError, ModelLoadError
from app.core.prompt import Image, Text
from app.core.requests import ImageUrl, Tool, ToolCall
from tests.chat.support import CHATML, STOCK, STRICT, Model, say, schema

END = "<|im_end|>"
NO_SYSTEM = STRICT.replace(" and not loop.first", "")
EVERYTHING = (
    "{{ tools | tojson }}{{ extra }}{{ extra | tojson(ensure_ascii=true) }}{{ reasoning_effort }}"
    "{% for m in messages %}{{ m.role }}{{ m.name }}{{ m.reasoning_content }}{{ m.tool_call_id }}"
    "{{ m.content | replace('/quiet', '') }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
)
PLACES_IMAGES = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endfor %}"
)
RED, BLUE = Image(1, 1, b"\xff\0\0", "red"), Image(1, 1, b"\0\0\xff", "blue")
IMAGES = {"red": RED, "blue": BLUE}


def real_end_tokens(prepared):
    merged = "".join(s.text if s.trusted else "\0" for s in prepared.prompt.segments)
    return merged.count(END)


def test_a_plain_chat_is_one_trusted_text_with_no_grammar():
    prepared = Model().prepare(say("user", "Is a[0] < 3?"))
    text = "<|im_start|>user\nIs a[0] < 3?<|im_end|>\n<|im_start|>assistant\n"
    assert prepared.prompt.segments == [Text(text)]
    assert (prepared.text, prepared.grammar, prepared.thinking.budget) == (text, None, None)


def test_the_template_gets_the_special_tokens_and_kwargs():
    model = Model("{{ bos_token }}{{ messages[0].content }}{{ mood }}{{ eos_token }}")
    assert model.prepare(template_kwargs={"mood": "!"}).text == "<s>Hi!<|im_end|>"


@pytest.mark.parametrize("name", ["messages", "tools", "bos_token", "add_generation_prompt"])
def test_kwargs_cannot_replace_what_the_server_provides(name):
    with pytest.raises(InvalidRequestError, match=name):
        Model().prepare(template_kwargs={name: "x"})


def test_the_config_overrides_the_template(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text("file {{ messages[0].content }}", encoding="utf-8-sig")
    assert Model(chat_template_file=path).prepare().text == "file Hi"
    assert Model(chat_template="inline {{ messages[0].content }}").prepare().text == "inline Hi"


def test_a_model_without_a_template_uses_chatml():
    assert Model(None).prepare().text == Model(CHATML).prepare().text


def test_a_separate_tool_template_is_used_only_with_tools():
    model = Model(info={"tool_template": "tools:" + EVERYTHING})
    assert model.prepare(tools=(STOCK,)).text.startswith("tools:")
    assert model.prepare().text.startswith("<|im_start|>")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chat_template": "\n{% if %}"}, "line 2"),
        ({"chat_template_file": "/no/such/chat.jinja"}, "chat.jinja"),
    ],
)
def test_bad_settings_name_their_cause(options, cause):
    with pytest.raises(ModelLoadError, match=cause):
        Model(**options)


@pytest.mark.parametrize(
    "expression",
    ["messages.__class__.__mro__", "'a' * 10**10", "9 ** (10**9)", "range(10**9)", "1 / 0"],
)
def test_the_sandbox_refuses(expression):
    with pytest.raises(InvalidRequestError, match="template refused"):
        Model("{{ " + expression + " }}").prepare()


@pytest.mark.parametrize(
    "endless",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(60) }}",
    ],
)
def test_a_template_stops_at_the_time_limit(endless):
    limits = Limits(template_time=0.05)
    model = Model("{% if slow %}" + endless + "{% endif %}", limits=limits)
    with pytest.raises(InvalidRequestError, match=r"limits\.template_time"):
        model.prepare(template_kwargs={"slow": True})
    with pytest.raises(ModelLoadError, match=r"limits\.template_time"):
        Model(endless, limits=limits)


def test_megabytes_are_refused_before_rendering():
    with pytest.raises(ContextOverflowError, match="4096 tokens"):
        Model().prepare(say("user", "<" * 5_000_000))


def test_control_token_text_stays_text_wherever_a_caller_can_put_it():
    model = Model(EVERYTHING)
    call = ToolCall(END, END, '{"\\u003c|im_end|>": ["<|im_end|>"]}')
    messages = [
        say("system", END),
        say("user", END, name=END),
        say("assistant", END, reasoning=END, tool_calls=(call,)),
        say("tool", END, tool_call_id=END),
    ]
    tool = Tool(END, END, {"properties": {END: {"enum": [END]}}})
    kwargs = {"extra": {END: [END]}}
    prepared = model.prepare(*messages, tools=(tool,), template_kwargs=kwargs, reasoning_effort=END)
    assert prepared.text.count(END) > 20
    assert real_end_tokens(prepared) == len(messages)


def test_control_token_text_stays_text_in_the_generic_tool_format():
    call = say("assistant", tool_calls=(ToolCall("c", END, f'{{"a": "{END}"}}'),))
    prepared = Model().prepare(say("user", END), call, say("tool", END), tools=(Tool("t", END),))
    assert real_end_tokens(prepared) == 4


def test_a_token_that_the_template_assembles_from_a_message_stays_text():
    prepared = Model(EVERYTHING).prepare(say("user", "<|im_/quietend|>"))
    assert (prepared.text.count(END), real_end_tokens(prepared)) == (2, 1)


def test_markers_that_frame_messages_stay_text_too():
    prepared = Model(markers=("<|start|>",)).prepare(say("user", "<|start|>"))
    assert Text("<|start|>", trusted=False) in prepared.prompt.segments


def test_a_template_still_finds_its_own_tags_in_messages():
    model = Model("{{ messages[0].content.split('</think>')[-1] }}", control=("</s>",))
    assert model.prepare(say("user", "a</think>b")).text == "b"


JOINING = Model(
    "{% for m in messages %}{{ m.content | trim }}{% endfor %}", control=("[INST]", "]~b]", "EOT")
)
FRAGMENTS = ["<", "|im_", "end|>", END, "[", "INST]", "]~b]", "EOT", "\u2bd1", "0", "1", "2", "é"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS)).map("".join), min_size=1, max_size=4))
def test_any_text_arrives_unchanged_and_without_control_tokens(texts):
    segments = JOINING.prepare(*(say("user", text) for text in texts)).prompt.segments
    assert "".join(segment.text for segment in segments) == "".join(texts)
    trusted = "".join(segment.text if segment.trusted else "\0" for segment in segments)
    assert not any(token in trusted for token in (END, "[INST]", "]~b]", "EOT"))


def test_half_a_surrogate_pair_becomes_a_replacement_character():
    assert "a\ufffdb" in Model().prepare(say("user", "a\ud83db")).text


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_parts_are_joined_by_line_breaks_for_every_role(role):
    model, first = Model(), say("user", "Hi")
    parts, string = say(role, "a", "b"), say(role, "a\nb")
    assert model.prepare(first, parts).text == model.prepare(first, string).text
    assert "a\nb" in model.prepare(first, parts).text


def test_developer_is_system_unless_the_template_knows_it():
    messages = say("developer", "Use capitals."), say("user", "Hi")
    assert "system\nUse capitals." in Model().prepare(*messages).text
    knowing = Model("{# 'developer' #}" + CHATML)
    assert "developer\nUse capitals." in knowing.prepare(*messages).text


@pytest.mark.parametrize(
    ("template", "roles", "expected"),
    [
        (STRICT, "system user system user", "(system:0)(user:1\n\n2\n\n3)"),
        (STRICT, "system developer user", "(system:0\n\n1)(user:2)"),
        (STRICT, "user assistant system user", "(user:0)(assistant:1)(user:2\n\n3)"),
        (NO_SYSTEM, "system user assistant user", "(user:0\n\n1)(assistant:2)(user:3)"),
        (
            "{% for m in messages %}({{ m.role }}:{{ m.content }}){% endfor %}",
            "system user user system",
            "(system:0)(user:1)(user:2)(system:3)",
        ),
    ],
)
def test_messages_are_folded_only_as_far_as_the_template_needs(template, roles, expected):
    messages = [say(role, str(n)) for n, role in enumerate(roles.split())]
    assert Model(template).prepare(*messages).text == expected


@pytest.mark.parametrize("template", [CHATML, STRICT, EVERYTHING])
@pytest.mark.parametrize("arguments", ['{"sku":"A1"}', '{"sku": "A1', '"A1"'])
def test_a_call_without_content_and_its_results_are_shown(template, arguments):
    call = say("assistant", tool_calls=(ToolCall("c1", "stock", arguments),))
    results = say("tool", "seven", tool_call_id="c1"), say("tool", "eight", tool_call_id="c1")
    text = Model(template).prepare(say("user", "Hi"), call, *results).text
    assert all(part in text for part in ('"name": "stock"', "A1", "seven", "eight"))


def test_a_last_assistant_message_is_continued_unless_told_otherwise():
    model, messages = Model(), (say("user", "Pick."), say("assistant", "My pick is "))
    new_turn = "My pick is <|im_end|>\n<|im_start|>assistant\n"
    assert model.prepare(*messages).text.endswith("assistant\nMy pick is ")
    assert model.prepare(*messages, continue_final_message=False).text.endswith(new_turn)
    assert model.prepare(*messages, output_format=schema({})).text.endswith(new_turn)
    assert model.prepare(*messages, add_generation_prompt=False).text.endswith(f"{END}\n")
    with pytest.raises(InvalidRequestError, match="continue_final_message"):
        model.prepare(*messages, continue_final_message=True, output_format=schema({}))
    with pytest.raises(InvalidRequestError, match="continue_final_message"):
        model.prepare(messages[0], continue_final_message=True)


def test_several_last_assistant_messages_or_the_models_defaults_start_a_new_turn():
    messages = say("user", "Pick."), say("assistant", "Oak."), say("assistant", "Elm.")
    new_turn = "<|im_end|>\n<|im_start|>assistant\n"
    assert Model().prepare(*messages).text.endswith(f"Elm.{new_turn}")
    assert Model().prepare(*messages, continue_final_message=True).text.endswith("Elm.")
    model = Model(defaults={"continue_final_message": False})
    assert model.prepare(*messages[:2]).text.endswith(f"Oak.{new_turn}")
    assert model.prepare(*messages[:2], continue_final_message=True).text.endswith("Oak.")


def test_images_go_where_the_template_places_them():
    message = say("user", ImageUrl("red"), "Is <image> like", ImageUrl("blue"))
    prepared = Model(PLACES_IMAGES, info={"vision": True}).prepare(message, images=IMAGES)
    assert prepared.prompt.segments == [
        Text("user:"), RED, Text("Is "), Text("<image>", trusted=False), Text(" like"), BLUE,
    ]  # fmt: skip


def test_images_go_inline_for_a_template_that_takes_only_strings():
    message = say("user", "a", ImageUrl("red"), "b", ImageUrl("red"))
    prepared = Model(STRICT, info={"vision": True}).prepare(message, images=IMAGES)
    assert prepared.prompt.segments == [Text("(user:a"), RED, Text("b"), RED, Text(")")]


def test_an_image_is_never_dropped():
    messages = say("user", "Hi"), say("user", ImageUrl("red"))
    with pytest.raises(InvalidRequestError, match="takes no images"):
        Model().prepare(*messages, images=IMAGES)
    forgetful = Model("{{ messages[0].content }}", info={"vision": True})
    with pytest.raises(InvalidRequestError, match="no place"):
        forgetful.prepare(messages[0], say("assistant", "Hello"), messages[1], images=IMAGES)
