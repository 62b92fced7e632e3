"""Who sent a request, and what its headers and its log line say about it.

None of it holds a prompt, a reply or a key.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from time import perf_counter
from typing import Any, Literal, get_args
from urllib.parse import quote

from app.core.events import CacheMiss, Scheduled, Timings, Usage

_log = logging.getLogger(__name__)
# Proxies refuse replies with long headers.
_MOST_NAMED = 16
_LONGEST_NAME = 64
_LONGEST_REASON = 400

# `prepare` is the work on the request itself: its upload, template, tokens and images.
Phase = Literal["prepare", "load", "queue", "prefill", "decode"]

_LONGEST_USER = 256


class Caveat(Enum):
    """A kind of warning: its response header, and the log message that precedes the same names."""

    SKIPPED_TOOLS = "x-skipped-tools", "Skipping tools that only their vendor can run"
    RELAXED_KEYWORDS = "x-relaxed-keywords", "These schema keywords are not enforced"
    UNENFORCED_GRAMMARS = "x-unenforced-grammars", "This tool's Lark grammar is shown, not enforced"
    REPLACED_PARTS = "x-replaced-parts", "The model sees notes in place of parts of these kinds"
    SKIPPED_HISTORY = "x-skipped-history", "Skipping history that only another server can read"
    SKIPPED_OPTIONS = "x-skipped-options", "Skipping options that only the operator can set"
    TRUNCATED = "x-truncated", "These parts of a request were truncated to fit"

    def __init__(self, header: str, problem: str) -> None:
        self.header = header
        self.problem = problem


class Caveats:
    """The parts of one request that are passed over, not refused.

    Any layer may add one, and they go out as response headers.
    """

    def __init__(self) -> None:
        self._names: dict[Caveat, set[str]] = {}

    def add(self, caveat: Caveat, names: Iterable[str], reason: str = "") -> None:
        """The reason goes only to the log."""
        if added := set(names):
            self._names.setdefault(caveat, set()).update(added)
            # Quoted, since it can repeat the client's text.
            why = f" ({reason[:_LONGEST_REASON]!r})" if reason else ""
            _log_once(caveat.problem, _listed(added) + why)

    def __contains__(self, caveat: Caveat) -> bool:
        return caveat in self._names

    def headers(self) -> dict[str, str]:
        return {caveat.header: _listed(names) for caveat, names in self._names.items()}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(quote(name, "/$[]")[:_LONGEST_NAME] for name in sorted(names)[:_MOST_NAMED])


@functools.lru_cache(maxsize=64)
def _log_once(problem: str, names: str) -> None:
    _log.warning("%s: %s", problem, names)


class Timeline:
    """A stopwatch that always runs for exactly one phase, so the phases add up to the whole.

    Instants are from `perf_counter`, which reads the same in every process on a machine.
    """

    __slots__ = ("_seconds", "_since", "phase")

    def __init__(self) -> None:
        self.phase: Phase = "prepare"
        self._since = perf_counter()
        self._seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)

    def enter(self, phase: Phase, at: float | None = None) -> None:
        """Starts a phase now, or at an earlier instant that a worker has reported."""
        at = perf_counter() if at is None else max(at, self._since)
        self._seconds[self.phase] += at - self._since
        self.phase, self._since = phase, at

    def reassign(self, seconds: float, source: Phase, target: Phase) -> None:
        """Moves time that turns out to have been spent on something else."""
        seconds = min(seconds, self._seconds[source])
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def seconds(self) -> dict[Phase, float]:
        """Each phase's time so far."""
        running = perf_counter() - self._since
        return {**self._seconds, self.phase: self._seconds[self.phase] + running}


@dataclass(slots=True)
class RequestRecord:
    """The facts for a request's log line. Each layer fills in those that it learns."""

    # None until the response has started.
    status: int | None = None
    # The id of a configured model, never a name that a client made up.
    model: str | None = None
    # Whom the client says that it asks for. Usage is recorded under it.
    user: str = ""
    usage: Usage | None = None
    # Of the passes that did not reach the prompt's end.
    prefilled_tokens: int = 0
    timings: Timings | None = None
    cache_miss: CacheMiss | None = None
    timeline: Timeline = field(default_factory=Timeline)
    # Seconds from asking for the model to the first token.
    first_token: float | None = None
    finish_reason: str | None = None
    # An error's code. Its message may quote the request, so it is not kept.
    error: str | None = None
    # For a batch's line that has ended. Call it once, with whether its key must pay for the line.
    settle: Callable[[bool], None] = lambda _: None

    def note_user(self, body: Mapping[str, Any]) -> None:
        """Reads OpenAI's `user` or its successor, or Anthropic's `metadata.user_id`."""
        metadata = body.get("metadata")
        nested = metadata.get("user_id") if isinstance(metadata, dict) else None
        user = body.get("user") or body.get("safety_identifier") or nested
        self.user = str(user)[:_LONGEST_USER] if isinstance(user, str | int) else ""

    def note_scheduled(self, event: Scheduled) -> None:
        """The first of a request's jobs to be scheduled ends its time in the queue."""
        if self.timeline.phase == "queue":
            self.cache_miss = event.source.miss
            self.timeline.enter("prefill", event.at)
            self.timeline.reassign(event.tokenize_seconds, "queue", "prepare")


@dataclass(frozen=True, slots=True)
class Caller:
    """The sender of one request. `name` is the name of an API key, never the key itself."""

    name: str = "anonymous"
    request_id: str = ""
    record: RequestRecord = field(default_factory=RequestRecord, compare=False)
    caveats: Caveats = field(default_factory=Caveats, compare=False)
    # The digest of its key, if it has one.
    key_digest: str = field(default="", repr=False)
    # Whether it may change what other keys get.
    is_admin: bool = False
    # Its work gets only what other requests leave, and may wait without limit.
    background: bool = False
    # The id of the batch that it is a line of. It must take nothing that other requests need.
    batch: str | None = None
    # The only models that it may see and use, as its key names them. None allows all.
    models: tuple[str, ...] | None = None
    daily_tokens: int | None = None

    @property
    def oversees(self) -> bool:
        """Whether it may see what other keys have done. That takes a key, even for an admin."""
        return self.is_admin and bool(self.key_digest)

    @property
    def service_tier(self) -> str:
        return "flex" if self.background else "default"

    @property
    def tenant(self) -> str:
        """Whose data it may read. That follows the secret, since a name can pass to another key."""
        return self.key_digest or self.name
