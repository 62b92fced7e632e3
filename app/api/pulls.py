"""The `/admin` routes that pull and delete models. Their rules are in `app.control.pulls`."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel, Field
from sse_starlette.sse import EventSourceResponse
from starlette.types import Receive, Scope, Send

from app.api.bodies import Body, Unsupported, example
from app.api.delivery import DONE, frame, while_connected
from app.api.errors import openai_envelope, record_route_error, status_of
from app.api.middleware.paths import CONTROL
from app.api.routing import json_response, json_router
from app.config.model import ModelSettings
from app.control.pulls import PullProgress, Pulls
from app.core.errors import CorralError

router = json_router(prefix="/admin", tags=["Admin"], dependencies=[CONTROL])

Progress = AsyncGenerator[PullProgress, None]


class PullBody(Body):
    """The model to download."""

    model_config = example(model="HuggingFaceTB/SmolLM2-360M-Instruct")
    unsupported = dict.fromkeys(
        ModelSettings.model_fields, Unsupported("Set it in the model's configuration.")
    )

    model: str = Field(max_length=512, description="owner/repo[:QUANT or FILE][@REVISION]")
    stream: bool = Field(default=False, description="Send the progress as server-sent events.")


class DeleteBody(Body):
    """The pulled model to delete."""

    model: str = Field(max_length=512)
    unfinished: bool = Field(False, description="Delete only what interrupted downloads have left.")


class Deleted(BaseModel):
    """The cached copies that were deleted. It is empty if another model still uses them."""

    deleted: list[str]


@router.post("/models/pull", response_model=PullProgress)
async def pull_model(body: PullBody, request: Request) -> Response:
    """Downloads a model from the Hub and serves it. Closing the connection cancels the pull."""
    pulls: Pulls = request.app.state.pulls
    progress = pulls.pull(body.model)
    if body.stream:
        heartbeat = request.app.state.settings.server.heartbeat
        return ProgressStream(progress, _frames(progress, request.scope), ping=heartbeat)
    return json_response(await finish(request, progress))


@router.post("/models/delete")
async def delete_model(body: DeleteBody, request: Request) -> Deleted:
    """Stops serving a pulled model, and deletes its files once its requests have finished."""
    pulls: Pulls = request.app.state.pulls
    delete = pulls.delete_unfinished if body.unfinished else pulls.delete
    return Deleted(deleted=await delete(body.model))


async def finish(request: Request, progress: Progress) -> PullProgress:
    """Waits for a pull's last event, or cancels the pull as soon as the client leaves."""

    async def last() -> PullProgress:
        return [event async for event in progress][-1]

    async with aclosing(progress):
        return await while_connected(request.receive, last())


class ProgressStream(EventSourceResponse):
    """Sends the frames made from a pull's progress, and cancels the pull when the response ends."""

    def __init__(self, progress: Progress, frames: AsyncIterator[bytes], **options: Any) -> None:
        super().__init__(frames, **options)
        self._progress = progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._progress):
            await super().__call__(scope, receive, send)


async def _frames(progress: Progress, scope: Scope) -> AsyncIterator[bytes]:
    try:
        async for event in progress:
            yield frame(event)
        yield DONE
    except CorralError as error:
        record_route_error(scope, error)
        yield frame(openai_envelope(error, status_of(error)))
