"""Decides when a request that the front wants back is paused."""

import math
from dataclasses import dataclass

from app.engine.request import Request
from app.engine.scheduling.scheduler import ScheduledBatch
from app.engine.sequence import NO_SLOT


@dataclass(slots=True)
class _Comeback:
    # When the first of its passes in this worker began.
    began: float | None = None
    # It is not paused before this. Infinite until it has computed something new.
    safe_until: float = math.inf


class Pausing:
    """A request is paused at once, unless it is running and is still paying for its last pause.

    A resumed request whose cells were not saved is prefilled again, which may take longer than its
    turn, so two such requests would swap their models for ever and write nothing. So it first
    catches up, and then runs for as long again as that took.
    """

    def __init__(self) -> None:
        # In the order of asking, which is the order in which they resume.
        self._asked: dict[Request, None] = {}
        self._comebacks: dict[Request, _Comeback] = {}

    def __bool__(self) -> bool:
        return bool(self._asked or self._comebacks)

    def ask(self, request: Request) -> None:
        self._asked[request] = None

    def note_resumed(self, request: Request) -> None:
        self._comebacks[request] = _Comeback()

    def note_pass(
        self, batch: ScheduledBatch, requests: list[Request], began: float, now: float
    ) -> None:
        for request, sequence in zip(requests, batch.sequences, strict=True):
            comeback = self._comebacks.get(request)
            if comeback and comeback.safe_until == math.inf:
                comeback.began = began if comeback.began is None else comeback.began
                if sequence not in batch.silent or sequence.computed > request.computed_before:
                    cost = now - comeback.began + (request.rebuild_seconds or 0.0)
                    comeback.safe_until = now + cost

    def due(self, now: float) -> list[Request]:
        return [request for request in self._asked if not self._is_safe(request, now)]

    def forget(self, request: Request) -> None:
        self._asked.pop(request, None)
        self._comebacks.pop(request, None)

    def _is_safe(self, request: Request, now: float) -> bool:
        comeback = self._comebacks.get(request)
        if not comeback or now >= comeback.safe_until:
            return False
        return any(each.sequence.slot != NO_SLOT for each in request.unfinished)
