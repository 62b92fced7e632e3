"""Takes one batch from wherever it was left to its end."""

import asyncio
import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice

from starlette.datastructures import State

from app.api.batches.input_file import InputFile, Line
from app.api.batches.objects import BatchError, BatchErrors, Ending, StoredBatch, now
from app.api.batches.results import Results
from app.api.batches.sender import Sender
from app.api.batches.store import BatchStore, no_room
from app.core.errors import CorralError
from app.core.fairness import current_tenant
from app.state.database import StateError

logger = logging.getLogger(__name__)

# A crash repeats the lines that ended within this time, besides those that were running.
_COMMIT_SECONDS = 0.25
_RETRY_SECONDS = 1.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MOST_PENDING_BYTES = 4 * 2**20


class Run:
    """A batch that this server holds. If its task stops early, the batch can be resumed."""

    def __init__(
        self, batch: StoredBatch, results: Results, sender: Sender, store: BatchStore, state: State
    ) -> None:
        self.batch = batch
        self.results = results
        # None while it waits behind its key's other batches.
        self.task: asyncio.Task[None] | None = None
        # How it ends early, and what its unanswered lines are told.
        self.ending: tuple[Ending, CorralError] | None = None
        self._sender = sender
        self._store = store
        self._state = state
        self._storage_problem: CorralError | None = None

    @property
    def paused(self) -> BatchError | None:
        if problem := self._storage_problem:
            return BatchError(code=problem.code, message=problem.message)
        return self._sender.refusal

    def end(self, status: Ending, reason: CorralError) -> None:
        self.ending = self.ending or (status, reason)

    async def run(self, planning: asyncio.Lock) -> None:
        # A tenant of its own, or the key's other requests would queue for threads behind its lines.
        current_tenant.set(f"batches of {self.batch.tenant}")
        try:
            if not await self.results.recover():
                return
            if not self.ending:
                with self._failing(), self._open_input() as file:
                    await self._work_through(file, planning)
            if self.ending:
                with self._failing(), self._open_input() as file:
                    await self._give_up(file, self.ending[1])
        except asyncio.CancelledError:
            with suppress(StateError):
                await self.results.commit()
            raise
        ended = await self._insist(self._finish)
        self._state.metrics.batches.ended[ended.status] += 1
        counts = ended.request_counts
        logger.info(
            "The batch %s is %s, with %d of %d lines answered",
            *(ended.id, ended.status, counts.completed, counts.total),
        )

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Fails the batch at any error that resuming it would not cure."""
        try:
            yield
        except Exception as error:
            if isinstance(error, StateError) or getattr(error, "errno", None) in _SHORTAGES:
                raise
            logger.exception("The batch %s cannot go on", self.batch.id)
            message = "The batch cannot go on, and keeps its results so far. The log has the cause."
            self.ending = "failed", CorralError(message, code="internal")

    def _open_input(self) -> closing[InputFile]:
        path = self._store.folder / self.batch.input_file_id
        return closing(InputFile(path, self.batch.endpoint, self._state.settings.limits))

    async def _work_through(self, file: InputFile, planning: asyncio.Lock) -> None:
        async with planning:
            lines = await asyncio.to_thread(file.plan)
        if not self.ending:
            await self._insist(_start)
            await self._check_room()
            await self._send(file, [line for line in lines if line.number not in self.results.done])

    async def _send(self, file: InputFile, lines: list[Line]) -> None:
        """Commits results as they come, until every line has one or the batch must end."""
        sending = asyncio.create_task(self._sender.send(file, lines, self._has_room))
        try:
            while not (sending.done() or self.ending):
                if self.results.pending_bytes or self._storage_problem:
                    await self._check_room()
                await asyncio.wait([sending], timeout=_COMMIT_SECONDS)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    def _has_room(self) -> bool:
        return not self._storage_problem and self.results.pending_bytes < _MOST_PENDING_BYTES

    async def _check_room(self) -> None:
        """Commits, and pauses the batch for as long as its disk or its key's share is full."""
        try:
            await self.results.commit()
            limit = self._state.settings.limits.files_size_per_key
            is_full = await self._store.bytes_of(self.batch.tenant) > limit
            self._note(no_room(limit) if is_full else None)
        except StateError as error:
            self._note(error)

    def _note(self, problem: CorralError | None) -> None:
        if problem and not self._storage_problem:
            logger.warning("The batch %s is paused. %s", self.batch.id, problem)
        self._storage_problem = problem

    async def _insist(self, change: Callable[[StoredBatch], None] | None = None) -> StoredBatch:
        while True:
            try:
                batch = await self.results.commit(change)
            except StateError as error:
                self._note(error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._note(None)
                return batch

    async def _give_up(self, file: InputFile, reason: CorralError) -> None:
        """Puts the unanswered lines in the error file. It needs no plan, which may have failed."""
        done = self.results.done
        if len(done) == self.batch.request_counts.total:
            self.ending = None
            return
        left = (
            (number, each.custom_id) for number, _, each in file.requests() if number not in done
        )
        while some := await asyncio.to_thread(lambda: list(islice(left, 1000))):
            for number, custom_id in some:
                self.results.add_error(number, custom_id, reason)
            if not self._has_room():
                await self._insist()

    def _finish(self, batch: StoredBatch) -> None:
        status, reason = self.ending or ("completed", None)
        batch.status = "cancelled" if batch.status == "cancelling" else status
        if reason and batch.status == "failed":
            batch.errors = BatchErrors(data=[BatchError(code=reason.code, message=reason.message)])
        batch.finalizing_at = now()
        setattr(batch, f"{batch.status}_at", batch.finalizing_at)


def _start(batch: StoredBatch) -> None:
    if batch.status == "validating":
        batch.status, batch.in_progress_at = "in_progress", now()
