"""The routes that orchestrators and Prometheus poll: `/health`, `/ready` and `/metrics`."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from app.api.middleware.keys import ANONYMOUS
from app.api.middleware.paths import POLLED

router = APIRouter(tags=["probes"], dependencies=[POLLED])


class Probe(BaseModel):
    """The server's state."""

    status: Literal["ok", "starting", "draining", "failed"]
    # Why no model can serve, if that is so.
    cause: str | None = None


@router.head("/health", include_in_schema=False)
@router.get("/health", response_model_exclude_none=True)
async def health() -> Probe:
    """Answers while the server is alive, whatever state its models are in."""
    return Probe(status="ok")


@router.head("/ready", include_in_schema=False)
@router.get("/ready", responses={503: {"model": Probe}}, response_model_exclude_none=True)
async def ready(request: Request, response: Response) -> Probe:
    """Answers 200 once preloads are done, unless no model can serve or the server is stopping."""
    probe = _readiness(request)
    if probe.status != "ok":
        response.status_code = 503
        response.headers["Retry-After"] = "1"
    return probe


def _readiness(request: Request) -> Probe:
    state = request.app.state
    if state.limiter.draining:
        return Probe(status="draining")
    if not state.pool.ready:
        return Probe(status="starting")
    if not state.pool.failures():
        return Probe(status="ok")
    # A server that is not ready is sent no requests, so nothing else would try its models again.
    state.pool.retry_failed()
    # The route is public, and the causes hold paths.
    if state.keyring.requires_key and request.state.caller.name == ANONYMOUS:
        return Probe(status="failed", cause="No model can be loaded. Send an API key to see why.")
    return Probe(status="failed", cause=" ".join(state.pool.failures(request.state.caller.models)))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Gives the metrics of the whole pool, in Prometheus's text format."""
    state, caller = request.app.state, request.state.caller
    if state.keyring.shows_all_metrics(caller, request.headers):
        text = await state.metrics.scrape()
    else:
        models = caller.models and state.pool.ids(caller.models)
        text = await state.metrics.scrape(caller.tenant, models)
    return Response(text, media_type=state.metrics.content_type)
