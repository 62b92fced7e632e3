"""Files and batches as the API shows them, which is also how they are stored."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel

DAY = 86_400
# The longest that a file, or the record of a batch that has ended, is kept.
LIFETIME = 30 * DAY

Ending = Literal["completed", "cancelled", "expired", "failed"]


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after an object that has been deleted meanwhile."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class FileObject(BaseModel):
    """A file that was uploaded, or that holds a batch's results."""

    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class BatchError(BaseModel):
    """Why a batch has failed or is paused, or why a line got no response."""

    code: str | None
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(BaseModel):
    """Why a whole batch has failed."""

    object: Literal["list"] = "list"
    data: list[BatchError]


class RequestCounts(BaseModel):
    """The lines of the input file, the output file and the error file."""

    total: int
    completed: int = 0
    failed: int = 0


class BatchUsage(BaseModel):
    """The tokens of the lines in the output file."""

    input_tokens: int = 0
    input_tokens_details: dict[Literal["cached_tokens"], int] = {"cached_tokens": 0}
    output_tokens: int = 0
    output_tokens_details: dict[Literal["reasoning_tokens"], int] = {"reasoning_tokens": 0}
    total_tokens: int = 0


class Batch(BaseModel):
    """A file of requests that runs in the background."""

    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    input_file_id: str
    completion_window: str
    # None unless all the lines are for one model.
    model: str | None
    metadata: dict[str, str] | None
    status: Literal["validating", "in_progress", "cancelling"] | Ending = "validating"
    # Corral's addition. It is never stored, since the cause may be a full disk.
    paused: BatchError | None = None
    errors: BatchErrors | None = None
    request_counts: RequestCounts
    usage: BatchUsage = BatchUsage()
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    cancelled_at: int | None = None
    expired_at: int | None = None
    failed_at: int | None = None


class StoredBatch(Batch):
    """A batch with what only servers see."""

    tenant: str
    # The ids of the models that its lines use. A server that lacks one leaves the batch alone.
    models: list[str]
    output_seconds: int
    # How much of the output file and of the error file has been committed.
    sizes: tuple[int, int] = (0, 0)

    @property
    def is_open(self) -> bool:
        return self.status in ("validating", "in_progress", "cancelling")
