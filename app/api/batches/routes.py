"""`/v1/files` and `/v1/batches`."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar, cast, get_args

from fastapi import Depends, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field, StringConstraints, ValidationError, field_validator

from app.api.batches.input_file import InputFile
from app.api.batches.objects import (
    DAY,
    LIFETIME,
    Batch,
    FileObject,
    RequestCounts,
    StoredBatch,
    new_id,
    now,
)
from app.api.batches.runner import BatchRunner
from app.api.batches.sender import find_models
from app.api.batches.store import UPLOAD_SUFFIX, no_room
from app.api.batches.upload import Upload
from app.api.bodies import Body, example
from app.api.error_handlers import explain
from app.api.middleware.paths import CONTROL, UPLOAD
from app.api.routing import CallerDep, PoolDep, json_router
from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.fairness import in_thread

router = json_router(tags=["OpenAI"], dependencies=[CONTROL])

T = TypeVar("T", FileObject, Batch)
Purpose = Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"]

_LONGEST_FILENAME = 255
_LONGEST_WINDOW = 7 * DAY
_TEXT = {"type": "string"}
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {**_TEXT, "format": "binary"},
        "purpose": {**_TEXT, "enum": list(get_args(Purpose)), "default": "batch"},
        "expires_after[anchor]": {**_TEXT, "enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer"},
    },
}


async def _runner(request: Request) -> BatchRunner:
    return cast(BatchRunner, request.app.state.batches)


RunnerDep = Annotated[BatchRunner, Depends(_runner)]


class Expiry(Body):
    """How long a file is kept."""

    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=LIFETIME, ge=3600, le=LIFETIME)


class FileFields(Body):
    """What a form says about its file. Only a file for a batch can be used here."""

    purpose: Purpose
    expires_after: Expiry


class BatchBody(Body):
    """An uploaded file of requests to run."""

    model_config = example(input_file_id="file-abc", endpoint="/v1/chat/completions")

    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: str = Field(
        "24h", pattern=r"^[1-9][0-9]{0,2}[hd]$", description="Hours or days, up to `7d`."
    )
    metadata: (
        dict[
            Annotated[str, StringConstraints(max_length=64)],
            Annotated[str, StringConstraints(max_length=512)],
        ]
        | None
    ) = Field(None, max_length=16)
    output_expires_after: Expiry = Expiry()

    @field_validator("endpoint", mode="before")
    @classmethod
    def _add_version(cls, path: Any) -> Any:
        return f"/v1{path.removeprefix('/v1')}" if isinstance(path, str) else path

    def window_seconds(self) -> int:
        window = self.completion_window
        seconds = int(window[:-1]) * (DAY if window.endswith("d") else 3600)
        if seconds > _LONGEST_WINDOW:
            raise InvalidRequestError(
                "'completion_window' may be at most 7d.", param="completion_window"
            )
        return seconds


class Page(BaseModel, Generic[T]):
    """Part of a list. Send `last_id` as `after` for the next part."""

    object: Literal["list"] = "list"
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedFile(BaseModel):
    """The file has been deleted."""

    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


def _page(items: Sequence[T], limit: int) -> Page[T]:
    """`items` has one more than the limit, if there are more."""
    data = list(items[:limit])
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return Page(data=data, first_id=first, last_id=last, has_more=len(items) > limit)


@router.post(
    "/v1/files",
    dependencies=[UPLOAD],
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def create_file(request: Request, runner: RunnerDep, caller: CallerDep) -> FileObject:
    """Stores a file for this API key."""
    limits: Limits = request.app.state.settings.limits
    store, tenant = runner.store, caller.tenant
    stored, charged = await store.bytes_of(tenant), 0

    def charge(size: int) -> None:
        nonlocal charged
        charged += size
        runner.uploading[tenant] += size
        if stored + runner.uploading[tenant] > limits.files_size_per_key:
            raise no_room(limits.files_size_per_key)

    with store.explaining(), ExitStack() as cleanup:
        cleanup.callback(lambda: runner.uploading.subtract({tenant: charged}))
        store.folder.mkdir(mode=0o700, exist_ok=True)
        path = store.folder / f"{new_id('upload-')}{UPLOAD_SUFFIX}"
        cleanup.callback(path.unlink, missing_ok=True)
        path.touch(mode=0o600)
        upload = Upload(cleanup.enter_context(path.open("wb")))
        await upload.read(request, limits, charge)
        fields = _file_fields(upload)
        file = FileObject(
            id=new_id("file-"),
            bytes=upload.size,
            created_at=(created := now()),
            expires_at=created + fields.expires_after.seconds,
            filename=(upload.filename or "upload")[:_LONGEST_FILENAME],
            purpose=fields.purpose,
        )
        await store.add_file(tenant, file, path, limits.files_size_per_key)
    runner.wake()
    return file


def _file_fields(upload: Upload) -> FileFields:
    form = {name: value.decode(errors="replace") for name, value in upload.fields.items()}
    expiry = {part: form.get(f"expires_after[{part}]") for part in Expiry.model_fields}
    if "expires_after" in form:
        raise InvalidRequestError(
            "Send 'expires_after' as the field 'expires_after[seconds]'.", param="expires_after"
        )
    given = {"purpose": form.get("purpose"), "expires_after": expiry}
    try:
        return FileFields.model_validate(given)
    except ValidationError as invalid:
        raise explain(invalid.errors(), given) from None


@router.get("/v1/files")
async def list_files(
    runner: RunnerDep,
    caller: CallerDep,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Page[FileObject]:
    """Lists this API key's files."""
    files = await runner.store.files(
        caller.tenant, purpose or None, after or None, limit + 1, ascending=order == "asc"
    )
    return _page(files, limit)


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, runner: RunnerDep, caller: CallerDep) -> FileObject:
    """Describes a file."""
    return (await runner.store.file(caller.tenant, file_id))[0]


@router.get("/v1/files/{file_id}/content", response_class=FileResponse)
async def download_file(file_id: str, runner: RunnerDep, caller: CallerDep) -> FileResponse:
    """Gives a file's bytes."""
    file, path = await runner.store.file(caller.tenant, file_id)
    with runner.store.explaining():
        status = await asyncio.to_thread(os.stat, path)
    # A browser must never show it as a page of this server.
    return FileResponse(
        path,
        headers={"x-content-type-options": "nosniff"},
        media_type="application/octet-stream",
        filename=file.filename,
        stat_result=status,
    )


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, runner: RunnerDep, caller: CallerDep) -> DeletedFile:
    """Deletes a file. A batch that is reading it still runs to its end."""
    await runner.store.delete_file(caller.tenant, file_id)
    return DeletedFile(id=file_id)


@router.post("/v1/batches")
async def create_batch(
    body: BatchBody, request: Request, runner: RunnerDep, pool: PoolDep, caller: CallerDep
) -> Batch:
    """Runs a file's requests in the background, in whichever order is cheapest."""
    limits: Limits = request.app.state.settings.limits
    window = body.window_seconds()
    file, path = await runner.store.file(caller.tenant, body.input_file_id)
    if file.purpose != "batch":
        raise InvalidRequestError(
            f"The file's purpose is {file.purpose!r}. Upload it with the purpose 'batch'.",
            param="input_file_id",
        )
    if await runner.store.bytes_of(caller.tenant) >= limits.files_size_per_key:
        raise no_room(limits.files_size_per_key)
    with runner.store.explaining():
        total, names = await in_thread(lambda: _survey(path, body.endpoint, limits))
    found = await find_models(pool, body.endpoint, names, caller.models)
    models = sorted({model for model, _ in found.values()})
    batch = StoredBatch(
        id=new_id("batch_"),
        endpoint=body.endpoint,
        input_file_id=file.id,
        completion_window=body.completion_window,
        model=models[0] if len(models) == 1 else None,
        metadata=body.metadata,
        request_counts=RequestCounts(total=total),
        created_at=(created := now()),
        expires_at=created + window,
        tenant=caller.tenant,
        models=models,
        output_seconds=body.output_expires_after.seconds,
    )
    await runner.submit(batch)
    return _shown(batch, runner)


def _survey(path: Path, endpoint: str, limits: Limits) -> tuple[int, set[str | None]]:
    with closing(InputFile(path, endpoint, limits)) as file:
        return file.survey()


@router.get("/v1/batches")
async def list_batches(
    runner: RunnerDep,
    caller: CallerDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[Batch]:
    """Lists this API key's batches, newest first."""
    batches = await runner.store.batches(caller.tenant, after or None, limit + 1)
    return _page([_shown(batch, runner) for batch in batches], limit)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, runner: RunnerDep, caller: CallerDep) -> Batch:
    """Says how far a batch has come."""
    return _shown(await runner.store.batch(caller.tenant, batch_id), runner)


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, runner: RunnerDep, caller: CallerDep) -> Batch:
    """Stops a batch. It keeps its results, and its other lines go to the error file.

    The admin key may stop any key's batch.
    """

    def cancel(batch: StoredBatch) -> None:
        batch.status, batch.cancelling_at = "cancelling", batch.cancelling_at or now()

    batch = await runner.store.update(None if caller.oversees else caller.tenant, batch_id, cancel)
    if not batch.cancelling_at:
        raise InvalidRequestError(
            f"The batch cannot be cancelled, because its status is already {batch.status!r}.",
            code="batch_ended",
        )
    runner.wake()
    return _shown(batch, runner)


def _shown(batch: StoredBatch, runner: BatchRunner) -> Batch:
    return Batch(**{**dict(batch), "paused": runner.paused(batch)})
