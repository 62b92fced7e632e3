"""Which replies are followed by work ahead."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from app.core.caller import Caller
from app.core.jobs import Generate
from app.core.replies import ReasoningDelta, TextDelta, ToolCallStart
from app.service.ahead import NextTurn
from tests.chat.support import Model, say

REPLY = [ReasoningDelta(0, "Hm."), TextDelta(0, "Ye"), TextDelta(1, "No."), TextDelta(0, "s.")]


def follow(events, *messages, **fields):
    pool, model = Mock(), Model()
    chat = model.prepare(*messages, **fields)
    leased = SimpleNamespace(name="m:x", target="target", caller=Caller("alice"))
    job = Generate(prompt=chat.prompt, adapter="x", cache_salt="salt", cache_owner="owner")
    turn = NextTurn(pool, leased, chat, job)
    for event in events:
        turn.see(event)
    turn.work_ahead(model.chat, 7)
    return pool


async def test_the_first_choice_is_prefilled_in_the_request_s_own_cache():
    _, _, predict = follow(REPLY).work_ahead.call_args.args
    job = await predict()
    assert (job.adapter, job.cache_salt, job.cache_owner) == ("x", "salt", "owner")
    assert (job.tenant, job.ahead_of, job.background) == ("alice", 7, True)
    assert "assistant\nYes.<|im_end|>" in "".join(each.text for each in job.prompt.segments)


@pytest.mark.parametrize(
    ("events", "fields"),
    [([*REPLY, ToolCallStart(0, 0, "id", "stock")], {}), (REPLY, {"add_generation_prompt": False})],
)
def test_nothing_is_done_unless_a_user_s_message_comes_next(events, fields):
    assert not follow(events, **fields).work_ahead.called


def test_a_later_turn_s_subject_starts_with_the_earlier_one_s():
    first = say("user", "Hi"), say("assistant", "Hello"), say("user", "How are you?")
    _, subject, _ = follow(REPLY, *first).work_ahead.call_args.args
    for messages, is_later in (
        ((*first, say("assistant", "Fine"), say("user", "Good")), True),
        ((*first[:2], say("user", "Who are you?")), False),
    ):
        (noted,) = follow([], *messages).note_chat.call_args.args
        assert (noted[: len(subject)] == subject) == is_later
