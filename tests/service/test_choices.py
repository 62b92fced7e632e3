from app.core.events import Delta
from app.core.replies import ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart
from app.core.requests import ChatRequest
from app.service.choices import ChatProcessor, ChunkBuffer
from tests.chat.support import THINKER, Model


def test_pacing_joins_neighbours_and_keeps_calls_apart():
    first, second = ToolCallStart(0, 0, "a", "stock"), ToolCallStart(0, 1, "b", "stock")
    events = [
        ReasoningDelta(0, "h"), ReasoningDelta(0, "m"),
        TextDelta(0, "o"), TextDelta(0, "k", None, 4),
        first, ToolCallArguments(0, 0, "{"), ToolCallArguments(0, 0, "}"),
        second, ToolCallArguments(0, 1, "{}"),
    ]  # fmt: skip
    buffer = ChunkBuffer(min_tokens=100)
    assert not any(buffer.add([event], Delta(1, 0, [], 1)) for event in events)
    assert buffer.add([], Delta(1, 0, [], 1, stop="end_token")) == [
        ReasoningDelta(0, "hm"), TextDelta(0, "ok", None, 4),
        first, ToolCallArguments(0, 0, "{}"), second, ToolCallArguments(0, 1, "{}"),
    ]  # fmt: skip


def test_reasoning_that_begins_and_ends_in_one_delta_is_counted():
    model = Model(THINKER, markers=())
    processor = ChatProcessor(0, model.prepare(), ChatRequest(messages=()), ())
    for text, tokens in [("<", 1), ("think>Hm.</think>", 6), ("Yes.", 2)]:
        processor.process(Delta(1, 0, model.pieces(text), tokens), 0)
    assert processor.reasoning_tokens == 6
