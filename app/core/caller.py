"""Who sent a request, and what the log says about it. Neither holds a prompt, reply or key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from app.core.caveats import Caveats
from app.core.events import CacheMiss, Scheduled, Timings, Usage
from app.core.timeline import Timeline

_LONGEST_USER = 256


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
    timings: Timings | None = None
    cache_miss: CacheMiss | None = None
    timeline: Timeline = field(default_factory=Timeline)
    # Seconds from asking for the model to the first token.
    first_token: float | None = None
    finish_reason: str | None = None
    # An error's code. Its message may quote the request, so it is not kept.
    error: str | None = None

    def note_user(self, body: Mapping[str, Any]) -> None:
        """Reads OpenAI's `user` or its successor, or Anthropic's `metadata.user_id`."""
        metadata = body.get("metadata")
        nested = metadata.get("user_id") if isinstance(metadata, dict) else None
        user = body.get("user") or body.get("safety_identifier") or nested
        self.user = str(user)[:_LONGEST_USER] if isinstance(user, str | int) else ""

    def note_scheduled(self, event: Scheduled) -> None:
        """The first of a request's jobs to be scheduled ends its time in the queue."""
        if self.timeline.phase == "queue":
            self.cache_miss = event.cache_miss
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
    # It is a line of a batch, and must take nothing that its key's other requests need.
    is_batched: bool = False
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
