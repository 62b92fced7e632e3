"""Seeded turns under every template. `make search-turns` draws fresh ones."""

from dataclasses import replace

import pytest

from tests.chat.turns.author import Turn
from tests.chat.turns.judge import Case, Judge, draw, subjects

DRAWN = 8
CALLS = (("stock", {"item": "a </parameter> b"}), ("ping", {}))
# What a coding agent sends: tools and thinking, answered with calls and then with text.
AGENT = Case(Turn("Easy one.", "Let me look.", CALLS), thinking="on")
ANSWER = replace(AGENT, turn=Turn("Okay, easy.", "Hello."), after_results=True, stops=("Okay",))


@pytest.mark.parametrize(("name", "vocabulary"), list(subjects()))
def test_a_turn_is_allowed_ends_and_is_read_back(name, vocabulary):
    judge = Judge(name, vocabulary)
    # The template must have written what the case asked for, or the judge saw nothing.
    called, answered = judge.check(AGENT), judge.check(ANSWER)
    assert called.calls and answered.text
    assert bool(answered.thought) == judge.reasons
    for seed in range(DRAWN):
        judge.check(draw(f"{name} {vocabulary} {seed}"))
