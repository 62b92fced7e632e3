"""`POST /api/pull` and `DELETE /api/delete`. Their rules are in `app.control.pulls`."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Request, Response
from starlette.types import Scope

from app.api.delivery import Json
from app.api.errors import ollama_envelope, record_route_error
from app.api.middleware.paths import CONTROL
from app.api.ollama.names import HUB_HOSTS, find_model, respelt
from app.api.ollama.options import NamedModel
from app.api.ollama.router import ollama_router
from app.api.ollama.writer import NDJSON, STREAM_DOCS, line
from app.api.pulls import Progress, ProgressStream, finish
from app.api.routing import PoolDep, json_response
from app.control.pulls import PullProgress, Pulls
from app.core.errors import CorralError, InvalidRequestError, ModelNotFoundError

router = ollama_router()

_SUCCESS = {"status": "success"}


class OllamaPullBody(NamedModel):
    """The model to download, as `hf.co/owner/repo[:QUANT]`."""

    stream: bool = True


@router.post("/pull", responses=STREAM_DOCS, dependencies=[CONTROL])
async def ollama_pull(body: OllamaPullBody, request: Request, pool: PoolDep) -> Response:
    """Downloads a model from the Hub and serves it. Closing the connection cancels the pull."""
    # Any other OWNER/NAME is in Ollama's library, and a stranger may own that name on the Hub.
    is_on_hub = body.model.lower().removeprefix("https://").startswith(HUB_HOSTS)
    with suppress(ModelNotFoundError):
        # This raises for a model whose files are damaged, which only Ollama can restore.
        files = await pool.local_files((await find_model(pool, body.model)).id)
        # Scripts pull a model only to make sure that it is there. A stored model keeps its name,
        # so a download under that name would never be used.
        if not is_on_hub or (files and files.manifest):
            return Response(line(_SUCCESS), media_type="application/json")
    if not is_on_hub:
        raise InvalidRequestError(
            "Corral pulls from the Hugging Face Hub, and not from Ollama's library. Name a "
            "repository as hf.co/OWNER/REPO:QUANT, or pull with Ollama and serve its store.",
            param="model",
        )
    pulls: Pulls = request.app.state.pulls
    progress = pulls.pull(respelt(pool, body.model).removesuffix(":latest"))
    if body.stream:
        # A ping would be no line of JSON.
        return ProgressStream(progress, _lines(progress, request.scope), media_type=NDJSON, ping=0)
    await finish(request, progress)
    return json_response(_SUCCESS)


@router.delete("/delete", response_class=Response)
async def ollama_delete(body: NamedModel, request: Request, pool: PoolDep) -> Response:
    """Stops serving a pulled model, and deletes its files once its requests have finished."""
    pulls: Pulls = request.app.state.pulls
    await pulls.delete((await find_model(pool, body.model)).id)
    return Response()


def _describe(progress: PullProgress) -> Json:
    if progress.status != "downloading" or not progress.total:
        return {"status": progress.status}
    # Clients draw one bar for each digest.
    digest = hashlib.sha256(progress.model.encode()).hexdigest()
    return {
        "status": f"pulling {digest[:12]}",
        "digest": f"sha256:{digest}",
        "total": progress.total,
        "completed": progress.completed,
    }


async def _lines(progress: Progress, scope: Scope) -> AsyncIterator[bytes]:
    try:
        async for event in progress:
            yield line(_describe(event))
    except CorralError as error:
        record_route_error(scope, error)
        yield line(ollama_envelope(error))
