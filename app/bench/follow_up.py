"""The `follow-up` workload: a user reads an agent's answer, and then sends the next message."""

import asyncio
from time import perf_counter

import msgspec

from app.bench.client import Client
from app.bench.figures import RunResult
from app.bench.messages import ToolCall, assistant, system, tool, tool_result, user
from app.bench.texts import Texts

_TOOLS = [tool("read", "Read a file.", path="string")]
_CALLS = 4
_LEAST_PAUSE_SECONDS = 0.5


async def follow_up(client: Client, texts: Texts, scale: int) -> RunResult:
    """The calls are scripted, so every server gets the same task. The answer is the model's own."""
    history, question = [system(texts.document(100)), user(texts.question())], texts.question()
    prompts = [history]
    for index in range(_CALLS):
        arguments = msgspec.json.encode({"path": f"notes/{index}.txt"}).decode()
        call = ToolCall(f"call{index:05}", "read", arguments)
        turn = assistant("", [call]) | {"reasoning_content": texts.document(80)}
        history = [*history, turn, tool_result(call, texts.document(300))]
        prompts.append(history)

    started = perf_counter()
    replies = [await client.chat(messages, 1, tools=_TOOLS) for messages in prompts[:-1]]
    answer = await client.chat(history, 48, tools=_TOOLS)
    # The user pauses for as long as the task took, which suits a machine of any speed.
    await asyncio.sleep(_LEAST_PAUSE_SECONDS + perf_counter() - started)
    # A first token that opens a tool call has no text to time, so the reply ends with it.
    last = await client.chat([*history, assistant(answer.text), user(question)], 1, tools=_TOOLS)
    figures = {
        "prefilled_waiting": last.prompt_tokens - last.cached_tokens,
        "follow_up_wait": perf_counter() - last.sent,
    }
    return RunResult([*replies, answer, last], figures)
