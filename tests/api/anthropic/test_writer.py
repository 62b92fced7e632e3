import pytest

from app.api.anthropic.writer import MessageWriter
from app.core.events import Usage
from app.core.replies import ChoiceEnd, ReplyEnd, Started
from tests.api.conformance import anthropic_event_faults
from tests.fakes.agent import named_events


@pytest.mark.parametrize(
    ("end", "reason", "sequence"),
    [
        (ChoiceEnd(0, "stop", "end_token"), "end_turn", None),
        (ChoiceEnd(0, "stop", "stop_string", "END"), "stop_sequence", "END"),
        (ChoiceEnd(0, "length", "token_limit"), "max_tokens", None),
        (ChoiceEnd(0, "length", "context"), "model_context_window_exceeded", None),
        (ChoiceEnd(0, "tool_calls", "end_token"), "tool_use", None),
    ],
)
def test_an_empty_reply_has_no_blocks_and_says_why_it_ended(end, reason, sequence):
    stream = MessageWriter("req_1")
    frames = b"".join(map(stream.render, [Started("m", 1), end, ReplyEnd(Usage(), [end])]))
    _start, delta, _stop = named_events(frames.decode().split("\n"))
    assert (delta["delta"]["stop_reason"], delta["delta"]["stop_sequence"]) == (reason, sequence)
    assert anthropic_event_faults(delta) == []
