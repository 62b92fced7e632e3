"""The `replay` workloads, which count the tokens that a server prefills for an agent's session.

The session is scripted: the model's replies are discarded, so every server gets the same prompts.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from time import perf_counter
from typing import Any, NamedTuple

import msgspec

from app.bench.client import OTHER_MODEL, Client
from app.bench.figures import RunResult, summarize
from app.bench.http import BenchError
from app.bench.messages import Message, ToolCall, assistant, system, tool, tool_result, user
from app.bench.texts import Texts

_TASKS = 4
# The eviction comes in the middle of the third task. When the fourth begins, the template drops the
# third's reasoning, so the server must go back to a state from before the eviction.
_TURNS_BEFORE_EVICTION = 12
_REPLY_TOKENS = 24
_TOOLS = [
    tool("read", "Read a file.", path="string"),
    tool("list", "List a folder.", path="string"),
    tool("search", "Search files for a pattern.", path="string", pattern="string"),
    tool("edit", "Replace text in a file.", path="string", old="string", new="string"),
    tool("run", "Run a command.", command="string"),
]
# The tokens in the results of a task's calls.
_RESULT_SIZES = (300, 40, 150, 80)


class Request(NamedTuple):
    """One request of the session: its messages, and its other fields."""

    messages: list[Message]
    fields: dict[str, Any]


async def replay(client: Client, texts: Texts, scale: int, *, evict: bool) -> RunResult:
    """With `evict`, the server must hold one model at a time, so that another displaces ours."""
    requests = list(session(texts))
    replies, evictions = [], []
    started = perf_counter()
    for index, (messages, fields) in enumerate(requests):
        if evict and index == 2 * _TURNS_BEFORE_EVICTION:
            evictions.append(await client.chat([user("Count to ten.")], 1, model=OTHER_MODEL))
        replies.append(await client.chat(messages, _REPLY_TOKENS, **fields))
    figures = summarize(replies, perf_counter() - started)
    if any(reply.error for reply in (*replies, *evictions)):
        return RunResult([*replies, *evictions])

    prompts = [await client.tokenize(messages, **fields) for messages, fields in requests]
    if [len(prompt) for prompt in prompts] != [reply.prompt_tokens for reply in replies]:
        raise BenchError(f"{client.http.url} tokenises other prompts than it prefills.")
    new = new_tokens(prompts)
    prefilled = sum(reply.prompt_tokens - reply.cached_tokens for reply in replies)
    counts = {
        "new_tokens": new,
        "prefilled_tokens": prefilled,
        "prefilled_per_new": prefilled / new,
    }
    return RunResult(replies, figures | counts)


def session(texts: Texts) -> Iterator[Request]:
    """Yield the agent's turns, and between each two a side request such as for a title."""
    for index, messages in enumerate(_turns(texts)):
        if index:
            yield Request([system("Write a short title."), user(texts.document(60))], {})
        yield Request(messages, {"tools": _TOOLS})


def new_tokens(prompts: Sequence[Sequence[int]]) -> int:
    """Count the tokens that follow the longest prefix that each prompt shares with an earlier one.

    That is what a perfect cache would prefill.
    """
    new = 0
    # In sorted order, neighbours share the longest prefixes, and the total is the same.
    previous: Sequence[int] = ()
    for prompt in sorted(map(list, prompts)):
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(previous, prompt, strict=False))
        new += len(prompt) - sum(1 for _ in shared)
        previous = prompt
    return new


def _turns(texts: Texts) -> Iterator[list[Message]]:
    """A task is a user's message, calls with their results, and an answer."""
    history = [system(texts.document(3000))]
    for _ in range(_TASKS):
        history = [*history, user(texts.question())]
        yield history
        for size in _RESULT_SIZES:
            arguments = msgspec.json.encode({"path": f"notes/{len(history)}.txt"}).decode()
            call = ToolCall(f"call{len(history):05}", "read", arguments)
            result = tool_result(call, texts.document(size))
            history = [*history, _reasoned(assistant("", [call]), texts), result]
            yield history
        history = [*history, _reasoned(assistant(texts.document(60)), texts)]


def _reasoned(message: Message, texts: Texts) -> Message:
    return message | {"reasoning_content": texts.document(80)}
