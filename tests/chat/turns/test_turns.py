"""Seeded turns under every template. `make search-turns` draws fresh ones."""

from dataclasses import replace

import pytest

from tests.chat.turns.author import Turn
from tests.chat.turns.judge import Case, Judge, draw, subjects

CALLS = (("stock", {"item": "a </parameter> b"}), ("ping", {}))
# What a coding agent sends: tools and thinking, answered with calls and then with text.
AGENT = Case(Turn("Easy one.", "Let me look.", CALLS), thinking="on")
ANSWER = replace(AGENT, turn=Turn("Okay, easy.", "Hello."), after_results=True, stops=("Okay",))
# Replies that come back without their reasoning, or that the client began.
CHAT = Case(Turn("Easy one.", "Hello."), thinking="on", tool_choice=None)
CHATS = (
    replace(CHAT, earlier=("system", "chat"), habit="none"),
    replace(CHAT, delivery="hidden"),
    replace(CHAT, turn=Turn(text="Hello."), thinking="off", earlier=("chat",)),
    replace(CHAT, continues="text"),
    replace(CHAT, continues="empty", earlier=("chat",), habit="calls", after_results=True),
)


@pytest.mark.parametrize(("name", "vocabulary"), list(subjects(is_thorough=False)))
def test_a_turn_is_allowed_ends_is_read_back_and_is_worked_ahead_of(name, vocabulary):
    judge = Judge(name, vocabulary)
    # The template must have written what the case asked for, or the judge saw nothing.
    called, answered = judge.check(AGENT), judge.check(ANSWER)
    assert called.calls and answered.text
    assert bool(answered.thought) == judge.reasons
    # A prompt's text is the same whether or not its tags are tokens.
    for case in CHATS if vocabulary != "plain tags" else ():
        judge.check(case)
    judge.check(draw(f"{name} {vocabulary}"))


@pytest.mark.parametrize("vocabulary", ["stand-in", "plain tags"])
def test_a_number_between_elements_is_not_taken_for_a_limited_string(vocabulary):
    calls = (("stock_order", {"note": "bolt", "bins": 9}),)
    judge = Judge("MiniMax-M3", vocabulary)
    assert judge.check(Case(Turn(calls=calls), thinking="off")).calls == calls


def test_gemma_may_write_a_null_as_its_template_does():
    calls = (("stock_order", {"note": "None", "count": None}),)
    judge = Judge("google-gemma-4-31B-it", "gemma-4")
    assert judge.check(Case(Turn(calls=calls), thinking="off")).calls == calls
