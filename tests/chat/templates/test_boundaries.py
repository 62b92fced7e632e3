from dataclasses import replace

import pytest

from app.chat.templates.sandbox import Template
from app.core.requests import Tool, ToolCall
from tests.chat.support import CHATML, STOCK, STRICT, Model, first_difference, say

ROLES = ["system", "user", "user", "assistant", "system", "user"]
LATE = Tool("late", "Came later.", added_at=3)


def numbered(*messages):
    return [message.at(index) for index, message in enumerate(messages)]


def conversation(edited=None):
    return numbered(
        *(say(role, f" <b>{n} \u2bd1 {n == edited}</b>") for n, role in enumerate(ROLES))
    )


def test_a_message_begins_after_the_token_that_ends_the_one_before():
    prepared = Model().prepare(*numbered(say("system", "A<|im_end|>"), say("user", "B")))
    rests = [(each.message, prepared.text[each.offset :]) for each in prepared.prompt.boundaries]
    assert rests[1:] == [
        (1, "\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n"),
        (None, "\n<|im_start|>assistant\n"),
    ]


@pytest.mark.parametrize("template", [CHATML, STRICT])
def test_a_change_is_traced_through_joined_messages_and_to_the_tools(template):
    model = Model(template)
    original = model.prepare(*conversation(), tools=(STOCK,)).text
    changed = [model.prepare(*conversation(n), tools=(STOCK,)) for n in range(len(ROLES))]
    changed.append(model.prepare(*conversation(), tools=(replace(STOCK, description="New."),)))
    assert [first_difference(each, original) for each in changed] == [*range(len(ROLES)), None]


def test_a_template_that_notices_the_labels_still_gives_its_own_prompt():
    model = Model(
        CHATML.replace("{{ m.content }}", "{{ 'yo' if m.content == 'hi' else m.content }}")
    )
    prepared = model.prepare(*numbered(say("user", "a"), say("user", "hi"), say("user", "b")))
    assert "user\nyo<|im_end|>" in prepared.text
    assert {0, 2} <= {each.message for each in prepared.prompt.boundaries}


def test_a_conversation_of_any_length_is_rendered_twice(monkeypatch):
    renders, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given: renders.append(1) or render(*given))
    model = Model()
    renders.clear()
    prepared = model.prepare(*numbered(*[say("assistant", "a"), say("user", "b")] * 100))
    assert (len(renders), len(prepared.prompt.boundaries)) == (2, 201)


@pytest.mark.parametrize("template", [CHATML, STRICT])
def test_a_late_tool_is_described_after_the_results_of_its_turn(template):
    calls = tuple(ToolCall(name, "stock", "{}") for name in "ab")
    results = (say("tool", f"result {call.id}", tool_call_id=call.id) for call in calls)
    messages = numbered(
        say("system", "S"), say("user", "Q"), say("assistant", tool_calls=calls), *results
    )
    model = Model(template)
    before = model.prepare(*messages[:2], tools=(STOCK,), add_generation_prompt=False).text
    after = model.prepare(*messages, tools=(STOCK, LATE))
    assert after.text.startswith(before)
    assert after.text.index("result b") < after.text.index("Came later.")
    assert after.spec.tools == (STOCK, LATE)


@pytest.mark.parametrize(
    "tools", [(LATE,), (STOCK, replace(LATE, added_at=0))], ids=["alone", "before any turn"]
)
def test_a_late_tool_is_listed_at_the_start_when_it_has_to_be(tools):
    text = Model().prepare(*conversation(), tools=tools).text
    assert text.index("Came later.") < text.index("<b>1")


def test_a_deferred_tool_is_hidden_until_it_is_added():
    hidden = replace(LATE, added_at=None, is_deferred=True)
    assert "Came later." not in Model().prepare(*conversation(), tools=(STOCK, hidden)).text
