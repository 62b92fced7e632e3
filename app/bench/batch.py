"""The `batch` workload: a job of many extractions, as a batch or else as a client's loop."""

import asyncio
from contextlib import suppress
from time import perf_counter
from typing import Any

import msgspec

from app.bench.client import Client, Reply
from app.bench.figures import RunResult
from app.bench.http import BenchError, Form
from app.bench.messages import Message, system, user
from app.bench.texts import Texts

_CHAT = "/v1/chat/completions"
_EXTRACTIONS = 200
_REPLY_TOKENS = 24
_INSTRUCTION = "List the name, age, job and city of the person that the user describes."
# The likeliest first, since each is stopped once it has taken as long as the best before it.
_WIDTHS = (4, 16, 8, 1)
_POLL_SECONDS = 0.25

Job = list[list[Message]]


async def batch(client: Client, texts: Texts, scale: int) -> RunResult:
    """A server with no Batch API gets a loop of each width, on fresh text, and keeps its best."""
    jobs = [_job(texts, _EXTRACTIONS * scale) for _ in _WIDTHS]
    try:
        await client.http.json("/v1/batches")
    except (BenchError, msgspec.DecodeError):  # Some servers answer any path with their page.
        return await _best_loop(client, jobs)
    try:
        return await _as_batch(client, jobs[0])
    except BenchError as error:
        return RunResult([Reply(error=error.message)])


def _job(texts: Texts, size: int) -> Job:
    rules = [system(f"{texts.document(585)} {_INSTRUCTION}") for _ in range(4)]
    return texts.shuffled([[rules[n % 4], user(texts.biography())] for n in range(size)])


async def _best_loop(client: Client, jobs: list[Job]) -> RunResult:
    best = RunResult([])
    for width, job in zip(_WIDTHS, jobs, strict=True):
        with suppress(TimeoutError):
            async with asyncio.timeout(best.figures.get("seconds")):
                tried = await _loop(client, job, width)
            # A server that refuses requests is quick, and has not done the job.
            if not any(reply.error for reply in tried.replies):
                best = tried
    return best if best.replies else tried


async def _loop(client: Client, job: Job, width: int) -> RunResult:
    pending, replies, started = iter(job), [], perf_counter()

    async def send() -> None:
        for messages in pending:
            replies.append(await client.chat(messages, _REPLY_TOKENS, ignore_eos=True))

    await asyncio.gather(*(send() for _ in range(width)))
    seconds = perf_counter() - started
    return _result(replies, seconds, width=width)


async def _as_batch(client: Client, job: Job) -> RunResult:
    """The time runs from the start of the upload to the end of the download."""
    fields = {"model": client.model, "max_tokens": _REPLY_TOKENS, "temperature": 0}
    bodies = ({**fields, "messages": messages, "ignore_eos": True} for messages in job)
    lines = [{"custom_id": str(n), "url": _CHAT, "body": body} for n, body in enumerate(bodies)]
    http, started = client.http, perf_counter()
    form = Form({"purpose": "batch"}, msgspec.json.Encoder().encode_lines(lines))
    asked = {"input_file_id": (await http.json("/v1/files", form))["id"], "endpoint": _CHAT}
    state = await http.json("/v1/batches", {**asked, "completion_window": "24h"})
    while state["status"] in ("validating", "in_progress", "finalizing"):
        await asyncio.sleep(_POLL_SECONDS)
        state = await http.json(f"/v1/batches/{state['id']}")
    if (answered := state["request_counts"]["completed"]) < len(job):
        raise BenchError(f"The batch is {state['status']}, with {answered} of {len(job)} answered.")
    output = await http.fetch(f"/v1/files/{state['output_file_id']}/content")
    seconds = perf_counter() - started
    records = msgspec.json.Decoder().decode_lines(output)
    return _result([_reply(record["response"]["body"]["usage"]) for record in records], seconds)


def _reply(usage: dict[str, Any]) -> Reply:
    return Reply(prompt_tokens=usage["prompt_tokens"], generated_tokens=usage["completion_tokens"])


def _result(replies: list[Reply], seconds: float, **others: float) -> RunResult:
    rate = sum(reply.generated_tokens for reply in replies) / seconds
    return RunResult(replies, {"seconds": seconds, "tokens_per_second": rate, **others})
