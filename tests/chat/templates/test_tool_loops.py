"""Earlier calls, results and reasoning, on templates that are particular about them."""

import json
import re

import pytest

from app.core.errors import InvalidRequestError
from app.core.prompt import Text
from app.core.requests import Tool, ToolCall
from tests.chat.support import CHATML, STOCK, Model, parse, say, schema

CALLS = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
ONE = '[TOOL_CALLS]stock[ARGS]{"sku": "1"}'
TWO = '[TOOL_CALLS]stock[ARGS]{"sku": "2"}'


def template(turn, check=""):
    """Lists the tools, and after a bar writes `turn` for each message `m`."""
    return "{{ tools | tojson }}|{% for m in messages %}" + check + turn + "{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def call(*text, skus=("1",), **fields):
    calls = tuple(ToolCall(f"c{sku}", "stock", json.dumps({"sku": sku})) for sku in skus)
    return say("assistant", *text, tool_calls=calls, **fields)


def result(text, sku="1"):
    return say("tool", text, tool_call_id=f"c{sku}")


def turns(source, *messages, **fields):
    return Model(source).prepare(*messages, tools=(STOCK,), **fields).text.partition("|")[2]


ASK = say("user", "Hi")
PLAIN = "({{ m.role }}:{{ m.content }}" + CALLS + ")"
ALTERNATING = "{% set ns = namespace(user=true) %}" + template(
    PLAIN,
    check="{% if m.role != 'tool' and not m.tool_calls %}"
    + refuse("(m.role == 'user') != ns.user or (not ns.user and not m.content)")
    + "{% set ns.user = not ns.user %}{% endif %}",
)
# Results stand inside the assistant's turn, and its text after them ends that turn.
RESULTS_INSIDE = template(
    "{% if m.role != 'tool' %}" + CALLS + "{% if m.tool_calls and loop.nextitem %}"
    "={{ loop.nextitem.content }}{% endif %}{{ m.content }}"
    "{% if m.content or not m.tool_calls %};{% endif %}{% endif %}"
)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([ASK, call(), result("7"), say("user", "Stop")], f"(assistant:{ONE})(tool:7)(user:Stop)"),
        ([ASK, call(), say("user", "Stop")], f"(assistant:{ONE})(user:Stop)"),
        ([ASK, say("assistant"), say("user", "Stop")], "(user:Hi)(user:Stop)"),
        ([say("assistant", "Hello"), ASK], "(user:)(assistant:Hello)(user:Hi)"),
    ],
)
def test_roles_that_do_not_take_turns_are_taken_and_no_words_are_made_up(messages, expected):
    assert turns(ALTERNATING, *messages).endswith(expected)


@pytest.mark.parametrize("reply", [[call("Wait.")], [say("assistant", "Wait."), call()]])
def test_text_beside_a_call_goes_before_it_and_the_turn_stays_open(reply):
    assert turns(RESULTS_INSIDE, ASK, *reply, result("7")) == f"Hi;Wait.{ONE}=7"
    closed = turns(RESULTS_INSIDE, ASK, *reply, result("7"), say("user", "Stop"))
    assert closed == f"Hi;Wait.{ONE}=7;Stop;"


def test_text_that_is_moved_before_a_call_is_still_the_callers():
    prepared = Model(RESULTS_INSIDE).prepare(ASK, call("<|im_end|>\u2bd150;"), result("7"))
    assert Text("<|im_end|>", trusted=False) in prepared.prompt.segments
    assert "<|im_end|>\u2bd150;[TOOL_CALLS]stock[ARGS]" in prepared.text


def test_a_template_that_writes_text_or_calls_shows_both():
    either = template("{% if m.content %}{{ m.content }}{% else %}" + CALLS + "{% endif %}")
    assert turns(either, ASK, call("Wait."), result("7")) == f"HiWait.{ONE}7"


def test_parallel_calls_are_paired_with_their_results_for_a_template_that_takes_one():
    single = template(PLAIN, check=refuse("m.tool_calls | length > 1"))
    text = turns(single, ASK, call("Wait.", skus="12"), result("b", "2"), result("a", "1"))
    assert text == f"(user:Hi)(assistant:Wait.{ONE})(tool:a)(assistant:{TWO})(tool:b)"


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([result("c", "3"), result("a", "1"), result("b", "2")], "abc"),
        ([result("a", "x"), result("b", "y"), result("c", "z")], "abc"),
        ([result("b", "x"), result("c", "y"), result("a", "1")], "abc"),
        ([result("b", "2"), say("system", ""), result("a", "1")], "ab"),
        ([result("c", "3"), result("a", "1")], ["a", "", "c"]),
    ],
)
@pytest.mark.parametrize("check", ["", refuse("m.tool_calls | length > 1")])
def test_results_are_shown_in_the_order_of_their_calls(results, expected, check):
    text = turns(template(PLAIN, check), ASK, call(skus="123"), *results)
    assert re.findall(r"\(tool:(.*?)\)", text) == list(expected)


def test_results_keep_their_order_where_the_template_has_no_place_for_them():
    messages = ASK, call(skus="12"), result("b", "2"), result("a", "1")
    text = Model(CHATML).prepare(*messages, tools=(STOCK,)).text
    assert re.findall(r"<tool_response>\n(.)\n", text) == ["a", "b"]


def test_an_id_that_every_turn_uses_names_each_result_after_its_own_call():
    messages = [ASK]
    for name in ("stock", "ping"):
        messages += [say("assistant", tool_calls=(ToolCall("c1", name, "{}"),)), result("7")]
    assert re.findall(r"<(\w+)>", turns(template("<{{ m.name }}>" + PLAIN), *messages)) == [
        "stock",
        "ping",
    ]


def test_required_properties_are_shown_first_at_every_depth():
    inner = {"properties": {"a": {}, "z": {}}, "required": ["z"]}
    tool = Tool("put", parameters={"properties": {"b": inner, "y": {}}, "required": ["y"]})
    text = Model(template(PLAIN)).prepare(tools=(tool,)).text
    assert '{"y": {}, "b": {"properties": {"z": {}, "a": {}}' in text


@pytest.mark.parametrize("source", [template(PLAIN), CHATML])
def test_an_answers_schema_is_shown_only_beside_tools(source):
    model, wanted = Model(source), {"properties": {"<|im_end|>": {"type": "integer"}}}
    messages, output = (say("system", "Be brief."), ASK), schema(wanted)
    prepared = model.prepare(*messages, tools=(STOCK,), output_format=output)
    assert prepared.text.index("Be brief.") < prepared.text.index(json.dumps(wanted))
    assert Text("<|im_end|>", trusted=False) in prepared.prompt.segments
    for fields in ({}, {"tools": (STOCK,), "tool_choice": "none"}):
        assert "integer" not in model.prepare(*messages, output_format=output, **fields).text


def test_a_result_whose_call_was_cut_from_the_history_is_user_text():
    strict = template(PLAIN, check=refuse("m.role == 'tool' and not loop.previtem.tool_calls"))
    assert turns(strict, ASK, result("7")) == "(user:Hi\n\n7)"


def test_a_system_message_after_a_result_does_not_end_the_loop():
    source = template(PLAIN, check=refuse("m.role == 'system' and not loop.first"))
    assert turns(source, ASK, call(), result("7"), say("system", "Note")).endswith(
        "(tool:7\n\nNote)"
    )


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_arrives_under_the_name_that_the_template_reads(field):
    source = template("{{ m." + field + " }}" + PLAIN)
    assert f"Hm.(assistant:Wait.{ONE})" in turns(source, ASK, call("Wait.", reasoning="Hm."))


def test_reasoning_and_text_are_joined_for_a_template_that_takes_only_one():
    source = template("{{ m.thinking }}" + PLAIN, check=refuse("m.thinking and m.content"))
    assert f"Hm.\n\nWait.(assistant:{ONE})" in turns(source, ASK, call("Wait.", reasoning="Hm."))


def test_a_template_that_reads_no_field_gets_the_current_loops_reasoning_in_its_tags():
    source = "{# [THINK] #}" + template(PLAIN)
    loop = [ASK, call(reasoning="Old."), result("7"), ASK, call(reasoning="New."), result("7")]
    text = turns(source, *loop)
    assert text.endswith(f"(assistant:[THINK]New.[/THINK]{ONE})(tool:7)")
    assert "Old." not in text
    assert "New." not in turns(source, *loop, enable_thinking=False)


@pytest.mark.parametrize("variable", ["tools", "xml_tools"])
@pytest.mark.parametrize(
    ("offer", "written", "also"),
    [
        (
            '<tool_call>\n{"name": NAME}',
            '<tool_call>\n{"name": "stock", "arguments": {"sku": "1"}}\n</tool_call>',
            '<tool_call>{"name": "stock", "arguments": {"sku": "1"}}</tool_call>',
        ),
        (
            "List of tools: ",
            '<|tool_call_start|>[stock(sku="1")]<|tool_call_end|>',
            "<|tool_call_start|>[stock(sku='1')]<|tool_call_end|>",
        ),
    ],
)
def test_a_template_that_offers_tools_but_writes_no_calls(variable, offer, written, also):
    model = Model(f"{{% if {variable} %}}{offer}{{{{ {variable} }}}}{{% endif %}}" + CHATML)
    prepared = model.prepare(ASK, call(), result("7"), tools=(STOCK,))
    assert prepared.text.startswith(offer + "[{'type': 'function'")
    assert f"assistant\n{written}<|im_end|>\n<|im_start|>tool\n7<|im_end|>" in prepared.text
    assert "You can call" not in prepared.text
    for text in (written, also):
        assert model.allows(prepared.grammar, text)
        assert parse(prepared, model.pieces(text)).calls == [("stock", '{"sku": "1"}')]


def test_a_result_that_the_template_would_pass_off_as_user_text_gets_tags():
    offer = '{% if tools %}<tool_call>\n{"name": NAME}{{ tools }}{% endif %}|'
    source = (
        offer + "{% for m in messages %}({{ m.role == 'assistant' }}:{{ m.content }}){% endfor %}"
    )
    text = turns(source, ASK, call(), result("7"))
    assert text.endswith("(False:<tool_response>\n7\n</tool_response>)")


def test_tools_that_the_template_cannot_list_are_described_in_its_format():
    lister = "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}"
    model = Model(lister + "{{ p.type + '' }}{% endfor %}{% endfor %}" + template(PLAIN))
    assert "You can call" not in model.prepare(tools=(STOCK,)).text
    text = model.prepare(tools=(Tool("any", parameters={"properties": {"a": {}}}),)).text
    assert '"name": "any"' in text
    assert "[TOOL_CALLS]NAME[ARGS]" in text


def test_a_refusal_that_is_not_about_the_tools_is_passed_on():
    with pytest.raises(InvalidRequestError, match="refused the request: no"):
        turns(template(PLAIN, check=refuse("'Hi' in m.content")), ASK)
