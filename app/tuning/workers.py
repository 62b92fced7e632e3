"""Gives each timing a real worker of its own, so that a crash ends only that timing."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from app.core.errors import WorkerError
from app.core.events import Delta, Finished, JobEvent, Tokenized
from app.core.jobs import Generate, Job, Tokenize
from app.core.loading import LoadOptions, LoadSpec, SpillStore
from app.core.prompt import Prompt, Text, Tokens
from app.core.sampling import Sampling, Stopping
from app.metrics.registry import Metrics
from app.pool.workers.client import WorkerClient
from app.pool.workers.events import Events
from app.pool.workers.process import WORKER_COMMAND
from app.selftest.logits import ALTERNATIVES, TopLogprobs

_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.95)
_UNREAD_BYTES = 2**24


class Reply(NamedTuple):
    """What a worker made of one prompt."""

    # Of its first stream.
    ids: list[int]
    # Until the first token, and for each later step.
    prefill_seconds: float
    step_seconds: float
    # Only a reply of one token has them, so that sampling takes its usual path in the others.
    logprobs: TopLogprobs


class Session:
    """A loaded worker. Its cache starts as `save` last left it."""

    def __init__(self, client: WorkerClient, store: SpillStore | None) -> None:
        self._client = client
        self._store = store

    async def tokenize(self, text: str) -> list[int]:
        events = await self._run(Tokenize(Prompt([Text(text, trusted=False)])))
        return next(each.ids for each in events if isinstance(each, Tokenized))

    async def generate(self, prompt: list[int], tokens: int = 1, streams: int = 1) -> Reply:
        job = Generate(
            prompt=Prompt([Tokens(prompt)], add_special=False),
            n=streams,
            sampling=_SAMPLING,
            stopping=Stopping(max_tokens=tokens, ignore_eos=True),
            logprobs=ALTERNATIVES if tokens == 1 else None,
            with_ids=True,
        )
        *events, end = await self._run(job)
        assert isinstance(end, Finished)
        deltas = [each for each in events if isinstance(each, Delta) and each.choice == 0]
        ids = [token for each in deltas for token in each.ids or ()]
        if len(ids) != tokens:
            raise WorkerError(f"It wrote {len(ids)} tokens, and not {tokens}.")
        top = deltas[0].logprobs[0].top if deltas[0].logprobs else []
        step = end.timings.decode / max(1, tokens - 1)
        return Reply(ids, end.timings.prefill, step, {str(each.id): each.logprob for each in top})

    async def save(self) -> None:
        """End the worker, and keep its conversations."""
        await self._client.stop(spill=True)
        if self._store:
            own = Path(self._store.directory)
            _link(own, own.parent)

    async def _run(self, job: Job) -> list[JobEvent]:
        if self._client.lost:
            raise WorkerError(await self._client.ended())
        events = Events(1, _UNREAD_BYTES, _nothing, _nothing)
        self._client.submit([job], events, monotonic())
        return [event async for _, event in events]


class Workers:
    """Starts workers for one model. `store` must be an empty folder of their own."""

    def __init__(self, name: str, spec: LoadSpec, store: SpillStore | None, hang: float) -> None:
        self._name = name
        self._spec = replace(spec, engine=replace(spec.engine, speculation=False))
        self._store = store
        self._hang_timeout = hang

    @asynccontextmanager
    async def start(self, options: LoadOptions) -> AsyncIterator[Session]:
        spec = replace(self._spec, options=options)
        if self._store:
            # Whatever one worker spilled, the next would find, and would skip that prefill.
            saved = Path(self._store.directory)
            shutil.rmtree(own := saved / "worker", ignore_errors=True)
            _link(saved, own)
            spec = replace(spec, spill=replace(self._store, directory=str(own)))
        metrics = Metrics([self._name])
        client = WorkerClient(WORKER_COMMAND, metrics, self._hang_timeout, _nothing, self._name)
        try:
            await client.load(spec)
            yield Session(client, spec.spill)
        finally:
            await client.stop(spill=False)


def _link(source: Path, target: Path) -> None:
    """Share the spilled prefixes, which are never changed in place."""
    target.mkdir(exist_ok=True)
    for file in source.glob("*.kv"):
        if not (link := target / file.name).exists():
            try:
                os.link(file, link)
            except OSError:  # Some file systems have no links.
                shutil.copy(file, link)


def _nothing() -> None:
    pass
