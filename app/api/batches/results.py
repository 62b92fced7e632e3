"""A running batch's output file and error file, which are also its record of what is done."""

import asyncio
import fcntl
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from app.api.batches.dispatch import Reply
from app.api.batches.objects import Batch, StoredBatch
from app.api.batches.store import BatchStore, sync_folder
from app.api.delivery import json_line
from app.core.caller import Caller
from app.core.errors import CorralError
from app.core.events import Usage
from app.metrics.batches import BatchMetrics

T = TypeVar("T")

# One thread, so that no write can come after the close that lets another server take over.
_thread = ThreadPoolExecutor(1, "batch-results")


class _Result(NamedTuple):
    text: bytes
    is_error: bool
    usage: Usage = Usage()
    reasoning_tokens: int = 0
    settle: Callable[[bool], None] = lambda _: None


class _Numbered(Struct):
    line: int


class _ReplyUsage(Struct):
    completion_tokens_details: dict[str, int] = {}
    output_tokens_details: dict[str, int] = {}


class _Reply(Struct):
    usage: _ReplyUsage


class Results:
    """Only one server at a time can hold a batch's results, and so run it.

    A commit appends to the files, and then stores their new sizes. Whatever lies beyond the stored
    sizes does not count, so a crash at any moment leaves each line in one file or in neither.
    A line is charged only after its commit, so one that must be repeated has not been paid for.
    """

    def __init__(self, store: BatchStore, batch: StoredBatch, metrics: BatchMetrics) -> None:
        """Raises `BlockingIOError` if another server holds them. Its hold ends when it does."""
        self._store = store
        self._batch = batch
        self._metrics = metrics
        self._paths = store.result_paths(batch.id)
        self._pending: list[_Result] = []
        self.pending_bytes = 0
        # The numbers of the lines that have a result, committed or not.
        self.done: set[int] = set()
        with ExitStack() as stack:
            self._lock = stack.enter_context(_open(self._paths[0]))
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.pop_all()

    async def close(self) -> None:
        for result in self._pending:
            result.settle(False)
        await asyncio.shield(self._in_thread(self._lock.close))

    async def recover(self) -> bool:
        """Goes on from the last commit. False if the batch ended before we got hold of it."""
        self._batch = batch = await self._store.batch(self._batch.tenant, self._batch.id)
        if batch.is_open:
            output, errors = await self._in_thread(
                lambda: [*map(_recover, self._paths, batch.sizes)]
            )
            self.done = {*output.lines, *errors.lines}
            batch.sizes = output.size, errors.size
            batch.request_counts.completed = len(output.lines)
            batch.request_counts.failed = len(errors.lines)
        return batch.is_open

    def add_reply(self, line: int, custom_id: object, reply: Reply, caller: Caller) -> None:
        response: dict[str, Any] = {
            "status_code": reply.status,
            "request_id": caller.request_id,
            "body": Raw(reply.body),
        }
        if caveats := caller.caveats.headers():
            response["headers"] = caveats
        text = self._text(line, custom_id, response, None)
        record = caller.record
        if reply.status != 200:
            self._add(line, _Result(text, is_error=True, settle=record.settle))
            return
        usage = record.usage or Usage()
        self._add(line, _Result(text, False, usage, _reasoning_tokens(reply.body), record.settle))

    def add_error(self, line: int, custom_id: object, error: CorralError) -> None:
        """For a line that reached no route."""
        message = f"Line {line}: {error.message}"
        detail = {"code": error.code, "message": message, "param": error.param, "line": line}
        self._add(line, _Result(self._text(line, custom_id, None, detail), is_error=True))

    async def commit(self, change: Callable[[StoredBatch], None] | None = None) -> StoredBatch:
        """Stores the results so far, and a change to the batch. It may fail and be repeated."""
        results, before = list(self._pending), self._batch
        if not (results or change):
            return before
        texts = [b"".join(r.text for r in results if r.is_error == kind) for kind in (False, True)]
        output, errors = await self._in_thread(
            lambda: [*map(_write_at, self._paths, before.sizes, texts)]
        )

        def record(batch: StoredBatch) -> None:
            batch.sizes = output, errors
            _add_up(batch, before, results)
            if change:
                change(batch)

        self._batch = await self._store.update(before.tenant, before.id, record)
        del self._pending[: len(results)]
        self.pending_bytes -= sum(map(len, texts))
        for result in results:
            result.settle(True)
        self._metrics.lines.update("failed" if r.is_error else "completed" for r in results)
        return self._batch

    def _text(self, line: int, custom_id: object, response: object, error: object) -> bytes:
        heading = {"id": f"batch_req_{self._batch.id.removeprefix('batch_')}_{line}", "line": line}
        record = {**heading, "custom_id": custom_id, "response": response, "error": error}
        return json_line(record) + b"\n"

    def _add(self, line: int, result: _Result) -> None:
        self.done.add(line)
        self._pending.append(result)
        self.pending_bytes += len(result.text)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        with self._store.explaining():
            return await asyncio.wrap_future(_thread.submit(work))


def _reasoning_tokens(body: bytes) -> int:
    try:
        usage = msgspec.json.decode(body, type=_Reply).usage
    except msgspec.ValidationError:
        # Embeddings in llama-server's shape have no usage.
        return 0
    details = usage.completion_tokens_details or usage.output_tokens_details
    return details.get("reasoning_tokens", 0)


def _add_up(batch: Batch, before: Batch, results: Sequence[_Result]) -> None:
    """It starts from `before`, since `batch` may already hold a commit that was cut short."""
    batch.request_counts = counts = before.request_counts.model_copy()
    batch.usage = usage = before.usage.model_copy(deep=True)
    for result in results:
        counts.failed += result.is_error
        counts.completed += not result.is_error
        usage.input_tokens += result.usage.prompt_tokens
        usage.input_tokens_details["cached_tokens"] += result.usage.cached_tokens
        usage.output_tokens += result.usage.generated_tokens
        usage.output_tokens_details["reasoning_tokens"] += result.reasoning_tokens
    usage.total_tokens = usage.input_tokens + usage.output_tokens


def _open(path: Path) -> FileIO:
    return FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")


class _Recovered(NamedTuple):
    lines: list[int]
    size: int


def _recover(path: Path, committed: int) -> _Recovered:
    """Cuts off what was not committed. If a file has lost lines, they are simply run again."""
    _open(path).close()
    sync_folder(path.parent)
    lines, size = [], 0
    with path.open("r+b") as file:
        for text in file:
            if size + len(text) > committed or not text.endswith(b"\n"):
                break
            try:
                lines.append(msgspec.json.decode(text, type=_Numbered).line)
            except msgspec.DecodeError:
                break
            size += len(text)
        file.truncate(size)
    return _Recovered(lines, size)


def _write_at(path: Path, size: int, text: bytes) -> int:
    """Returns the new size. A write that is repeated has the same bytes, and perhaps more."""
    if text:
        with path.open("r+b") as file:
            file.seek(size)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    return size + len(text)
