"""The routes that orchestrators and Prometheus poll: `/health`, `/ready` and `/metrics`."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

router = APIRouter(tags=["probes"])


class Probe(BaseModel):
    """The server's state."""

    status: Literal["ok", "starting", "draining"]


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health() -> Probe:
    """Answers while the server is alive, whatever state its models are in."""
    return Probe(status="ok")


@router.head("/ready", include_in_schema=False)
@router.get("/ready", responses={503: {"model": Probe}})
async def ready(request: Request, response: Response) -> Probe:
    """Answers 200 once preloads are done, and 503 before that or while shutting down."""
    state = request.app.state
    if state.pool.ready and not state.limiter.draining:
        return Probe(status="ok")
    response.status_code = 503
    response.headers["Retry-After"] = "1"
    return Probe(status="draining" if state.limiter.draining else "starting")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Gives the metrics of the whole pool, in Prometheus's text format."""
    registry = request.app.state.metrics
    return Response(await registry.scrape(), media_type=registry.content_type)
