"""Token counts and phase timings for one request."""

from array import array
from dataclasses import dataclass, field

from app.core.events import Timings, Usage

# Fewer tokens in a row than this are in both a prediction and a reply by chance.
_RUN = 3


@dataclass(slots=True)
class UsageTracker:
    """Accumulates what `Finished` reports. All of a request's completions share one."""

    prompt_tokens: int
    # Instants are from `perf_counter`.
    arrived: float
    accepted: float
    scheduled: float | None = None
    first_token: float | None = None
    last_token: float = 0.0
    cached_tokens: int = 0
    generated_tokens: int = 0
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0
    drafts: dict[str, tuple[int, int]] = field(default_factory=dict)
    sampling_seconds: float = 0.0
    detokenize_seconds: float = 0.0
    gaps: "array[float]" = field(default_factory=lambda: array("f"))

    def record_tokens(self, count: int, previous: float | None, now: float) -> None:
        """Note a completion's new tokens; `previous` is when it last had any."""
        self.generated_tokens += count
        self.last_token = now
        if self.first_token is None:
            self.first_token = now
        if previous is not None and count:
            self.gaps.extend([(now - previous) / count] * count)

    def record_draft(self, drafter: str, drafted: int, accepted: int) -> None:
        self.drafted_tokens += drafted
        self.accepted_draft_tokens += accepted
        drafted_before, accepted_before = self.drafts.get(drafter, (0, 0))
        self.drafts[drafter] = (drafted_before + drafted, accepted_before + accepted)

    def skip_time(self, seconds: float) -> None:
        """Leave a pause out of the timings, and out of the request's time limit."""
        self.arrived += seconds
        self.accepted += seconds
        if self.scheduled is not None:
            self.scheduled += seconds
        if self.first_token is not None:
            self.first_token += seconds
            self.last_token += seconds

    def counts(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=min(self.cached_tokens, self.prompt_tokens),
            generated_tokens=self.generated_tokens,
            forced_tokens=min(self.forced_tokens, self.generated_tokens),
            drafted_tokens=self.drafted_tokens,
            accepted_draft_tokens=self.accepted_draft_tokens,
        )

    def timings(self, now: float) -> Timings:
        first_token = now if self.first_token is None else self.first_token
        scheduled = first_token if self.scheduled is None else min(self.scheduled, first_token)
        gaps = sorted(self.gaps) or [0.0]
        return Timings(
            tokenize=self.accepted - self.arrived,
            queue=scheduled - self.accepted,
            prefill=first_token - scheduled,
            decode=max(0.0, self.last_token - first_token),
            sampling=self.sampling_seconds,
            detokenize=self.detokenize_seconds,
            inter_token_mean=sum(gaps) / len(gaps),
            inter_token_p50=gaps[len(gaps) // 2],
            inter_token_p95=gaps[len(gaps) * 95 // 100],
        )


def count_accepted(predicted: list[int], reply: list[int]) -> int:
    """The predicted tokens that appear in the reply, whichever of them happened to be drafted."""
    size = min(_RUN, len(predicted))
    written = {tuple(reply[at : at + size]) for at in range(len(reply))}
    starts = (at for at in range(len(predicted)) if tuple(predicted[at : at + size]) in written)
    found = {place for at in starts for place in range(at, min(at + size, len(predicted)))}
    return min(len(found), len(reply))
