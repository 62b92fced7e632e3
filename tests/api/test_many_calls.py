"""The work for a conversation grows in step with its tool calls, in every dialect."""

import gc
import sys
from unittest.mock import Mock

import pytest

from app.api.anthropic.request import MessagesBody
from app.api.ollama.request import OllamaChatBody
from app.api.ollama.writer import ChatWriter
from app.api.openai.chat import ChatCompletionBody
from app.api.openai.responses.request import ResponsesBody
from app.api.openai.responses.routes import _prepare
from app.api.openai.responses.store import ResponseStore
from app.chat.templates.arrangement import Turn, arranged
from app.core.caller import Caller, RequestRecord
from app.core.replies import ToolCallArguments, ToolCallStart
from app.core.requests import ToolCall
from tests.api.wire import user


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    # A collection would run the finalisers of other tests' garbage, and their lines would count.
    gc.disable()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        gc.enable()
    return count


def assert_linear(work):
    work(2)
    small, large = (lines_run(lambda n=n: work(n)) for n in (200, 800))
    assert large < 4.2 * small


def chat_turns(ids):
    calls = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "x"} for id in reversed(ids)]
    return [*user("Go"), {"role": "assistant", "tool_calls": calls}, *results]


def chat(ids):
    return ChatCompletionBody(messages=chat_turns(ids)).to_request()


def ollama(ids):
    return OllamaChatBody(model="m", messages=chat_turns(ids)).to_request("m")


def ollama_without_ids(ids):
    return ollama([""] * len(ids))


def anthropic(ids):
    calls = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "x"} for id in reversed(ids)]
    turns = [*user("Go"), {"role": "assistant", "content": calls}, *user(results)]
    return MessagesBody(messages=turns).to_request()


def responses(ids):
    calls = [{"type": "function_call", "call_id": id, "name": "f", "arguments": ""} for id in ids]
    results = [{"type": "function_call_output", "call_id": id, "output": "x"} for id in ids]
    body = ResponsesBody(input=[*user("Go"), *calls, *results])
    request = Mock(**{"app.state.responses": ResponseStore(0), "state.caller": Caller()})
    return _prepare(body, request)


def call_ids(count):
    return [f"call{n}" for n in range(count)]


@pytest.mark.parametrize("read", [chat, ollama, ollama_without_ids, anthropic, responses])
def test_reading_calls(read):
    assert_linear(lambda count: read(call_ids(count)))


def test_placing_results_for_a_template_that_wants_each_after_its_call():
    template = Mock(tools=Mock(takes_result_without_call=False, writes_parallel_calls=False))

    def arrange(count):
        calls = tuple(ToolCall(id, "f", "{}") for id in call_ids(count))
        arranged([Turn("assistant", "", calls=calls), *[Turn("tool", "x")] * count], template)

    assert_linear(arrange)


def test_streaming_calls_to_ollama():
    def stream(count):
        writer = ChatWriter("m", RequestRecord())
        for index, id in enumerate(call_ids(count)):
            writer.render(ToolCallStart(0, index, id, "f"))
            writer.render(ToolCallArguments(0, index, "{}"))

    assert_linear(stream)
