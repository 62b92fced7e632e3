"""Turns a reply's tokens into what the front is told of it: deltas, counts and timings."""

from array import array
from dataclasses import dataclass, field
from time import perf_counter

from app.core.events import Delta, Piece, StopReason, Timings, TokenLogprob, Usage
from app.core.jobs import Generate
from app.engine.output.detokenizer import Detokenizer, StopStrings
from app.engine.output.line_limits import LineLimits
from app.engine.output.thinking import ThinkingTracker
from app.engine.runner import Vocabulary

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
    generated_tokens: int = 0
    forced_tokens: int = 0
    # The drafted and the accepted tokens, by the drafter's name.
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

    def counts(self, cached_tokens: int) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=cached_tokens,
            generated_tokens=self.generated_tokens,
            forced_tokens=min(self.forced_tokens, self.generated_tokens),
            drafted_tokens=sum(drafted for drafted, _ in self.drafts.values()),
            accepted_draft_tokens=sum(accepted for _, accepted in self.drafts.values()),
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


class OutputProcessor:
    """Detokenises a reply, checks its stop conditions, and buffers its next delta."""

    def __init__(
        self,
        job: Generate,
        vocabulary: Vocabulary,
        stops: StopStrings,
        usage: UsageTracker,
        thinking: ThinkingTracker | None,
    ) -> None:
        self.stop: StopReason | None = None
        self.generated = 0
        self.detokenizer = Detokenizer(stops, thinking)
        self._thinking = thinking
        self._stopping = job.stopping
        self._vocabulary = vocabulary
        self._usage = usage
        limits_lines = job.stopping.min_indent or job.stopping.line_seconds is not None
        self._lines = LineLimits(job.stopping) if limits_lines else None
        # Text that can end or steer the reply is needed at once. Other text waits for its delta.
        self._is_eager = bool(stops or thinking or self._lines)
        self._undecoded: list[int] = []
        # The front counts a whole delta as reasoning or not, so one ends at each marker. So does
        # the first, which is never delayed.
        self.is_urgent = True
        self._has_budget = job.thinking is not None and job.thinking.budget is not None
        # What the next delta will carry.
        self.logprobs: list[TokenLogprob] | None = None if job.logprobs is None else []
        self._pieces: list[Piece] = []
        self._ids: list[int] | None = [] if job.with_ids else None
        self._reported = 0
        self._reported_at: float | None = None

    def add(self, token: int) -> bool:
        """Append a token. False if it is an end token or a stop token, which has no text."""
        self.generated += 1
        if self._ids is not None:
            self._ids.append(token)
        vocabulary = self._vocabulary
        if token in vocabulary.end_ids or token in self._stopping.token_ids:
            self.finish("end_token" if token in vocabulary.end_ids else "stop_token")
            return False
        if self._thinking:
            self._thinking.count_token()
        if token in vocabulary.special_ids:
            self._detokenize()
            self._add_text(vocabulary.piece(token), special=True)
            self.is_urgent = True
            return True
        self._undecoded.append(token)
        if self._is_eager:
            self._detokenize()
        return True

    def check_stop(self, *, grammar_is_complete: bool, context_is_full: bool) -> None:
        """Finish if a stop condition holds. Of several, the first here is the one reported."""
        if self.detokenizer.stop_string is not None:
            self.finish("stop_string")
        elif self._lines and self._lines.stop:
            self.finish(self._lines.stop)
        elif grammar_is_complete:
            self.finish("end_token")
        elif self.generated == self._stopping.max_tokens:
            self.finish("token_limit")
        elif context_is_full and self._stopping.shift_keep is None:
            self.finish("context")

    def finish(self, reason: StopReason) -> None:
        self.stop = reason
        self._detokenize()
        self._pieces += self.detokenizer.flush()

    def take_delta(self, job_id: int, index: int, now: float) -> Delta:
        self._detokenize()
        is_budgeted = self._has_budget and not (self._thinking and self._thinking.is_answering)
        self.is_urgent = is_budgeted or self.logprobs is not None
        count = self.generated - self._reported
        self._usage.record_tokens(count, self._reported_at, now)
        self._reported, self._reported_at = self.generated, now
        pieces, self._pieces = self._pieces, []
        logprobs, self.logprobs = self.logprobs, None if self.logprobs is None else []
        ids, self._ids = self._ids, None if self._ids is None else []
        stop_string = self.detokenizer.stop_string
        return Delta(job_id, index, pieces, count, logprobs, self.stop, stop_string, ids)

    def skip_time(self, seconds: float) -> None:
        """A pause is no gap between tokens, and counts towards no time limit."""
        if self._reported_at is not None:
            self._reported_at += seconds
        if self._lines:
            self._lines.skip_time(seconds)

    def _detokenize(self) -> None:
        if self._undecoded:
            self._add_text(b"".join(map(self._vocabulary.piece, self._undecoded)), special=False)
            self._undecoded.clear()

    def _add_text(self, data: bytes, *, special: bool) -> None:
        started = perf_counter()
        if self._lines:
            data = self._lines.keep(data, started)
        may_stop = self.generated >= self._stopping.min_tokens
        self._pieces += self.detokenizer.add(data, special=special, may_stop=may_stop)
        self._usage.detokenize_seconds += perf_counter() - started
