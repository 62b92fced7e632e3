"""Decides which of the stored batches this server runs, and when one must end early."""

import asyncio
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from fastapi import FastAPI

from app.api.batches.dispatch import Dispatcher
from app.api.batches.objects import BatchError, Ending, StoredBatch, now
from app.api.batches.results import Results
from app.api.batches.run import Run
from app.api.batches.sender import Sender, Window, find_models
from app.api.batches.store import BatchStore
from app.core.errors import CorralError, UnauthorizedError
from app.metrics.batches import OpenBatch
from app.state.database import StateError

logger = logging.getLogger(__name__)

# Each holds the plan of up to 50,000 lines.
_RUNNING_PER_KEY = 4
# Another server may cancel a batch, or die and leave one behind.
_POLL_SECONDS = 1.0
_SWEEP_SECONDS = 3600.0


class BatchRunner:
    """Runs the batches that were created here, and those that no other server holds."""

    def __init__(self, app: FastAPI) -> None:
        self.store = BatchStore(app.state.database)
        # The bytes of each tenant's uploads that are still arriving.
        self.uploading: Counter[str] = Counter()
        self._state = app.state
        self._dispatcher = Dispatcher(app)
        self._windows: defaultdict[str | None, Window] = defaultdict(Window)
        # Plans are made one at a time, since each holds the GIL and a key for every line.
        self._planning = asyncio.Lock()
        # Held while runs are added or removed.
        self._changing = asyncio.Lock()
        self._runs: dict[str, Run] = {}
        self._stranded: dict[str, BatchError] = {}
        self._woken = asyncio.Event()
        self._swept_at = -math.inf
        app.state.metrics.batches.read_open = self._open_batches

    async def __aenter__(self) -> Self:
        self._watching = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._watching, *(run.task for run in self._runs.values() if run.task)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for run in self._runs.values():
            await run.results.close()

    async def submit(self, batch: StoredBatch) -> None:
        """It is held before it is stored, so no other server can take it first."""
        async with self._changing:
            with self.store.explaining():
                run = self._hold(batch)
            try:
                await self.store.add_batch(batch)
            except BaseException:
                await run.results.close()
                raise
            self._runs[batch.id] = run
        self.wake()

    def wake(self) -> None:
        """Look at the stored batches now. With none open, nothing else does so for an hour."""
        self._woken.set()

    def paused(self, batch: StoredBatch) -> BatchError | None:
        if not batch.is_open:
            return None
        if run := self._runs.get(batch.id):
            return run.paused
        self.wake()
        return self._stranded.get(batch.id)

    async def _watch(self) -> None:
        await self._state.pool.started()
        problem = ""
        while True:
            self._woken.clear()
            try:
                # With no folder that it can write, it could store no result.
                is_busy = os.access(self.store.folder, os.W_OK) and await self._look()
            except Exception as error:
                if str(error) != problem:
                    is_bug = not isinstance(error, StateError | OSError)
                    logger.error("Batches cannot be run just now. %s", error, exc_info=is_bug)
                is_busy, problem = True, str(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if is_busy else _SWEEP_SECONDS):
                    await self._woken.wait()

    async def _look(self) -> bool:
        """Takes whichever steps the stored batches call for, and says whether any is open."""
        async with self._changing:
            batches = await self.store.open_batches()
            stopped = await self._let_go({batch.id for batch in batches})
            self._stranded = {b.id: self._stranded[b.id] for b in batches if b.id in self._stranded}
            for batch in (each for each in batches if each.id not in stopped):
                if run := self._runs.get(batch.id) or await self._adopt(batch):
                    run.batch = batch
                    if ending := _ending(batch) or await self._key_ending(batch):
                        run.end(*ending)
            self._start_runs()
        if time.monotonic() >= self._swept_at + _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            await self.store.sweep()
        return bool(batches)

    async def _let_go(self, still_open: set[str]) -> set[str]:
        """Releases the batches whose runs have stopped, and returns their ids."""
        held = set(self._runs)
        for batch_id, run in list(self._runs.items()):
            if run.task.done() if run.task else batch_id not in still_open:
                if run.task and (error := run.task.exception()):
                    logger.warning("The batch %s will be resumed. %s", batch_id, error)
                await self._runs.pop(batch_id).results.close()
                # Its input file may have been deleted meanwhile.
                self._swept_at = -math.inf
        return held - self._runs.keys()

    async def _adopt(self, batch: StoredBatch) -> Run | None:
        """Servers with other keys or models can share a state folder, and must fail no lines."""
        self._stranded.pop(batch.id, None)
        lacks_model, lacks_key = await self._lacking(batch), await self._key_ending(batch)
        try:
            run = self._hold(batch)
        except BlockingIOError:
            return None
        if _ending(batch) or not (lacks_model or lacks_key):
            self._runs[batch.id] = run
            return run
        await run.results.close()
        if lacks_model:
            message = f"It waits for a server that has the model {lacks_model!r}."
            self._stranded[batch.id] = BatchError(code="model_not_found", message=message)
        return None

    async def _lacking(self, batch: StoredBatch) -> str | None:
        found = await find_models(self._state.pool, batch.endpoint, batch.models, None)
        return next((model for model in batch.models if model not in found), None)

    def _hold(self, batch: StoredBatch) -> Run:
        results = Results(self.store, batch, self._state.metrics.batches)
        sender = Sender(batch, results, self._state, self._dispatcher, self._windows)
        return Run(batch, results, sender, self.store, self._state)

    async def _key_ending(self, batch: StoredBatch) -> tuple[Ending, CorralError] | None:
        try:
            await self._state.keyring.caller(batch.tenant)
        except UnauthorizedError as refusal:
            return "failed", UnauthorizedError(f"The batch was stopped. {refusal}")
        return None

    def _start_runs(self) -> None:
        """Oldest first. One that must end does not wait for those that are still working."""

        def kind(run: Run) -> tuple[str, bool]:
            return run.batch.tenant, bool(run.ending)

        running = Counter(kind(run) for run in self._runs.values() if run.task)
        for _, run in sorted(self._runs.items()):
            if not run.task and running[kind(run)] < _RUNNING_PER_KEY:
                running[kind(run)] += 1
                run.task = asyncio.create_task(self._run(run))

    async def _run(self, run: Run) -> None:
        await run.run(self._planning)
        self.wake()

    def _open_batches(self) -> Iterator[OpenBatch]:
        for run in self._runs.values():
            if not (run.task and run.task.done()):
                counts = run.batch.request_counts
                left = counts.total - counts.completed - counts.failed
                yield OpenBatch(
                    "paused" if run.paused else "running" if run.task else "queued", left
                )


def _ending(batch: StoredBatch) -> tuple[Ending, CorralError] | None:
    if batch.status == "cancelling":
        message = "The batch was cancelled before this line was answered."
        return "cancelled", CorralError(message, code="batch_cancelled")
    if now() >= batch.expires_at:
        message = "The batch's completion window ended before this line was answered."
        return "expired", CorralError(message, code="batch_expired")
    return None
