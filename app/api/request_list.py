"""The running and recent requests that `GET /admin/requests` lists. It holds no text of theirs."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter
from typing import Literal
from urllib.parse import quote

from fastapi import Request
from pydantic import BaseModel
from starlette.types import Scope

from app.api.errors import CLIENT_CLOSED
from app.api.middleware.paths import CONTROL, POLLED, is_marked, route_path
from app.api.routing import CallerDep, json_router
from app.core.caller import Caller, Phase, RequestRecord
from app.core.events import Usage
from app.service.reply_processor import ReplyCacheMiss, reply_cache_miss

router = json_router(prefix="/admin", tags=["Admin"])

Outcome = Literal["running", "success", "cancelled", "error"]

RECENT_REQUESTS = 256
_LONGEST_PATH = 200
# Requests without a valid key are left out, or anyone could push the others off the list.
_STRANGERS = (401, 403)
# A batch's line that is refused in this way has not failed, and will be sent again.
_TRY_AGAIN = (429, 503)


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestSummary:
    """One request as it stands. The five phases add up to `total_ms`."""

    id: str
    # When it arrived, in seconds since the epoch.
    created: float
    path: str
    # The name of its API key.
    key: str
    model: str | None
    outcome: Outcome
    # What a running request is doing now.
    phase: Phase | None
    status: int | None
    error: str | None
    finish_reason: str | None
    prompt_tokens: int
    cached_tokens: int
    # While it is being prefilled, the share of its uncached tokens that ended passes have computed.
    progress: float | None
    cache_miss: ReplyCacheMiss | None
    generated_tokens: int
    drafted_tokens: int
    accepted_draft_tokens: int
    prepare_ms: float
    load_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float
    total_ms: float


class RequestList:
    """Follows the requests that ask a model for work, and keeps the last ones that ended."""

    def __init__(self) -> None:
        # Scopes and not callers, because admission replaces the caller once it knows the key.
        self._running: dict[int, tuple[Scope, float]] = {}
        # Each with its tenant. Batches' lines are apart, or they would push all others off.
        self._recent: deque[tuple[str, RequestSummary]] = deque(maxlen=RECENT_REQUESTS)
        self._lines = self._recent.copy()

    def keep_only(self, tenants: Collection[str]) -> None:
        """Forgets the requests of keys that have been revoked."""
        self._recent, self._lines = (
            deque((each for each in ended if each[0] in tenants), RECENT_REQUESTS)
            for ended in (self._recent, self._lines)
        )

    def begin(self, scope: Scope) -> None:
        if scope["method"] == "POST" and not any(is_marked(scope, m) for m in (CONTROL, POLLED)):
            self._running[id(scope)] = scope, time.time()

    def end(self, scope: Scope, *, is_delivered: bool) -> None:
        entry, caller = self._running.pop(id(scope), None), scope["state"]["caller"]
        is_known = caller.tenant in scope["app"].state.keyring.names
        is_retried = caller.batch and caller.record.status in _TRY_AGAIN
        if entry and is_known and not is_retried and caller.record.status not in _STRANGERS:
            summary = _summarise(*entry, _outcome(caller.record, is_delivered))
            (self._lines if caller.batch else self._recent).append((caller.tenant, summary))

    def newest_first(self, viewer: Caller, limit: int | None = None) -> list[RequestSummary]:
        """What `viewer` may see. `limit` applies to running and to ended requests, lines last."""
        running = (_summarise(*entry, "running") for entry in self._running_for(viewer))
        recent = chain(reversed(self._recent), reversed(self._lines))
        ended = (each for tenant, each in recent if _may_see(viewer, tenant))
        listed = [*islice(running, limit), *islice(ended, limit)]
        return sorted(listed, key=attrgetter("created"), reverse=True)

    def find_running(self, viewer: Caller, request_id: str) -> RequestSummary | None:
        for scope, created in self._running_for(viewer):
            if scope["state"]["caller"].request_id == request_id:
                return _summarise(scope, created, "running")
        return None

    def _running_for(self, viewer: Caller) -> Iterator[tuple[Scope, float]]:
        """The oldest come first, since those are the ones that a model is working on."""
        entries = self._running.values()
        for scope, created in sorted(entries, key=lambda e: bool(e[0]["state"]["caller"].batch)):
            if _may_see(viewer, scope["state"]["caller"].tenant):
                yield scope, created


def _may_see(viewer: Caller, tenant: str) -> bool:
    return viewer.oversees or viewer.tenant == tenant


def phase_milliseconds(record: RequestRecord) -> dict[str, float]:
    """Each phase's time and `total_ms`, which is their sum even after rounding."""
    phases = {f"{name}_ms": round(1000 * s, 1) for name, s in record.timeline.seconds().items()}
    return {**phases, "total_ms": round(sum(phases.values()), 1)}


def _outcome(record: RequestRecord, is_delivered: bool) -> Outcome:
    if record.status in (None, CLIENT_CLOSED):
        return "cancelled"
    if record.error or (record.status or 0) >= 400:
        return "error"
    # An agent hangs up as soon as it has read the last event, which may be before the stream ends.
    return "success" if is_delivered or record.timings else "cancelled"


def _summarise(scope: Scope, created: float, outcome: Outcome) -> RequestSummary:
    caller: Caller = scope["state"]["caller"]
    record = caller.record
    usage = record.usage or Usage()
    phase = record.timeline.phase if outcome == "running" else None
    uncached = max(usage.prompt_tokens - usage.cached_tokens, 1)
    return RequestSummary(
        id=caller.request_id,
        created=created,
        path=quote(route_path(scope)[:_LONGEST_PATH]),
        key=caller.name,
        model=record.model,
        outcome=outcome,
        phase=phase,
        status=record.status,
        error=record.error,
        finish_reason=record.finish_reason,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        progress=min(record.prefilled_tokens / uncached, 1) if phase == "prefill" else None,
        cache_miss=reply_cache_miss(record.cache_miss),
        generated_tokens=usage.generated_tokens,
        drafted_tokens=usage.drafted_tokens,
        accepted_draft_tokens=usage.accepted_draft_tokens,
        **phase_milliseconds(record),
    )


class Requests(BaseModel):
    """Running and recent requests, newest first."""

    data: list[RequestSummary]


@router.get("/requests", dependencies=[POLLED])
async def list_requests(request: Request, caller: CallerDep) -> Requests:
    """Lists running and recent requests. Only the admin key sees those of other keys."""
    requests: RequestList = request.app.state.requests
    return Requests(data=requests.newest_first(caller))
