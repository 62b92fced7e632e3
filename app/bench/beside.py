"""Measures what a job that keeps the model full does to a person who chats, and they to it."""

import asyncio
from statistics import mean
from time import perf_counter

from app.bench.client import Client, Reply
from app.bench.figures import RunResult
from app.bench.messages import user
from app.bench.texts import Texts

PERSON_KEY, JOB_KEY = "person", "job"
_WIDTH = 32
_CHATS = 8
# Between two chats, so that each meets the job at full speed and in the middle of a pass.
_PAUSE_SECONDS = 0.7


async def beside(client: Client, texts: Texts, scale: int, *, tier: str) -> RunResult:
    """Chats are timed alone both before and after, so that a drift in speed costs both alike."""
    questions = [texts.essay_request() for _ in range(2 * _CHATS)]
    job = _Job(client, texts, _WIDTH * scale, tier)
    chats: list[Reply] = []

    async def chat(count: int, pause: float = 0.0) -> list[float]:
        seconds = []
        for _ in range(count):
            await asyncio.sleep(pause)
            chats.append(await client.chat([user(questions.pop())], 24, ignore_eos=True))
            seconds.append(perf_counter() - chats[-1].sent)
        return seconds

    alone = await chat(_CHATS // 2)
    async with job:
        rate_alone = await job.steady_rate()
        started, before = perf_counter(), job.tokens()
        shared = await chat(_CHATS, _PAUSE_SECONDS)
        rate = (job.tokens() - before) / (perf_counter() - started)
    # The first chat would wait for the job's last pass.
    await asyncio.sleep(_PAUSE_SECONDS)
    alone += await chat(_CHATS // 2)
    figures = {"chat_slowdown": mean(shared) / mean(alone), "job_rate": rate / (rate_alone or 1)}
    return RunResult([*chats, *job.failed], figures)


async def background_alone(client: Client, texts: Texts, scale: int) -> RunResult:
    """The job's rate as background work over its normal rate, with nobody else there."""
    seconds, tokens = {"default": 0.0, "flex": 0.0}, {"default": 0, "flex": 0}
    replies: list[Reply] = []
    for tier in ("default", "flex", "flex", "default"):
        job, started = _Job(client, texts, _WIDTH * scale, tier), perf_counter()
        done = await job.finish(2 * _WIDTH * scale)
        seconds[tier] += perf_counter() - started
        tokens[tier] += sum(reply.prompt_tokens + reply.generated_tokens for reply in done)
        replies += done
    rates = {tier: tokens[tier] / seconds[tier] for tier in tokens}
    return RunResult(replies, {"flex_rate": rates["flex"] / (rates["default"] or 1)})


class _Job:
    """Keeps `width` short extractions open, under a key of its own."""

    def __init__(self, client: Client, texts: Texts, width: int, tier: str) -> None:
        self._client = client.with_key(JOB_KEY)
        self._texts, self._width, self._tier = texts, width, tier
        self._replies: list[Reply] = []
        self._ended = asyncio.Semaphore(0)
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def failed(self) -> list[Reply]:
        return [reply for reply in self._replies if reply.error]

    def tokens(self) -> int:
        """Counted as they arrive, since replies end in waves."""
        return sum(len(reply.arrivals) for reply in self._replies)

    async def __aenter__(self) -> None:
        self._tasks = [asyncio.create_task(self._send()) for _ in range(self._width)]

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._client.http.close()

    async def steady_rate(self) -> float:
        """Over the second wave of replies. The first starts with nothing but prompts."""
        await self._wait_for(self._width)
        started, before = perf_counter(), self.tokens()
        await self._wait_for(self._width)
        return (self.tokens() - before) / (perf_counter() - started)

    async def finish(self, count: int) -> list[Reply]:
        await asyncio.gather(*(self._send(count) for _ in range(self._width)))
        self._client.http.close()
        return self._replies

    async def _wait_for(self, replies: int) -> None:
        for _ in range(replies):
            await self._ended.acquire()

    async def _send(self, total: int | None = None) -> None:
        while total is None or len(self._replies) < total:
            prompt = f"{self._texts.biography()} List the name, age, job and city."
            self._replies.append(reply := Reply([user(prompt)]))
            # Unequal lengths keep the replies from ending together.
            length = 16 + len(self._replies) % 17
            await self._client.fill(reply, length, ignore_eos=True, service_tier=self._tier)
            self._ended.release()
