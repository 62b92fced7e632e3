"""Turns the events of a request's jobs into the metrics of its model and of its API key."""

from app.core.events import Accepted, Delta, Failed, Finished, JobEvent, Scheduled
from app.metrics.model_metrics import ModelMetrics, Outcome, TokenCounts


class RequestMeter:
    """Records a request's outcome, latencies and sizes once, however many jobs it has.

    It succeeds when all of its jobs have. Otherwise the first that does not decides.
    """

    def __init__(self, model: ModelMetrics, admitted: float, now: float, background: bool) -> None:
        # Background work is meant to wait, so its latencies would only set off alerts.
        self.is_timed = not background
        self._model = model
        self._admitted = admitted
        self._wait = now - admitted
        self._unfinished = 1
        self._is_last = True
        self._has_token = self._has_ended = False
        self._prompt = self._generated = 0
        # Jobs overlap, so the longest of each counts, as in a reply's `timings`.
        self._queue = self._prefill = self._decode = 0.0

    def expect(self, jobs: int, *, is_last: bool) -> None:
        """Unless `is_last`, the request's later jobs report its success."""
        self._unfinished, self._is_last = jobs, is_last

    def note_scheduled(self, at: float) -> None:
        """The worker's own figure leaves out the time that a job lay unread behind a long step."""
        if not self._prompt:
            self._queue = max(self._queue, at - self._admitted - self._wait)

    def note_token(self, now: float) -> None:
        if self.is_timed and not self._has_token:
            self._has_token = True
            self._model.first_token.observe(now - self._admitted)

    def note_finished(self, finished: Finished, now: float) -> None:
        if finished.cancelled:
            self.end("cancelled")
            return
        self._prompt += finished.usage.prompt_tokens
        self._generated += finished.usage.generated_tokens
        self._queue = max(self._queue, finished.timings.queue)
        self._prefill = max(self._prefill, finished.timings.prefill)
        self._decode = max(self._decode, finished.timings.decode)
        self._unfinished -= 1
        if not self._unfinished and self._is_last:
            self._succeed(now)

    def end(self, outcome: Outcome) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._model.outcomes[outcome] += 1

    def _succeed(self, now: float) -> None:
        self.end("success")
        model = self._model
        model.prompt_size.observe(self._prompt)
        if self._generated:
            model.reply_size.observe(self._generated)
        if self.is_timed:
            model.total_time.observe(now - self._admitted)
            model.queue_time.observe(self._wait + self._queue)
            model.prefill_time.observe(self._prefill)
            if self._generated:
                model.decode_time.observe(self._decode)


class JobMeter:
    """Follows one job. It records the job's tokens, and tells its request's meter how it ended."""

    __slots__ = (
        "_counts", "_generated", "_is_scheduled", "_last_token", "_model", "_prompt", "_request",
    )  # fmt: skip

    def __init__(
        self, model: ModelMetrics, keys: tuple[TokenCounts, ...], request: RequestMeter
    ) -> None:
        self._model = model
        self._counts = (model.tokens, *keys)
        self._request = request
        self._prompt = 0
        self._generated = 0
        self._last_token: float | None = None
        self._is_scheduled = False

    @property
    def is_prefilling(self) -> bool:
        return self._is_scheduled and self._last_token is None

    def for_jobs(self, count: int, *, is_last: bool = True) -> list["JobMeter"]:
        """Meters for this job and the others of its request, which count as one request."""
        self._request.expect(count, is_last=is_last)
        others = (JobMeter(self._model, self._counts[1:], self._request) for _ in range(count - 1))
        return [self, *others]

    def record(self, event: JobEvent, now: float) -> None:
        if isinstance(event, Delta):
            self._record_delta(event, now)
        elif isinstance(event, Accepted):
            self._prompt = event.prompt_tokens
        elif isinstance(event, Scheduled):
            self._is_scheduled = True
            self._request.note_scheduled(event.at)
            self._model.used_ahead_tokens += event.source.ahead
        elif isinstance(event, Finished):
            self._record_finished(event, now)
        elif isinstance(event, Failed):
            is_ours = event.kind in ("worker", "shutdown")
            self._request.end("error" if is_ours else "invalid")
            if self._generated:
                for counts in self._counts:
                    counts.prompt += self._prompt

    def _record_delta(self, delta: Delta, now: float) -> None:
        model = self._model
        if delta.stop:
            model.finish_reasons[delta.stop] += 1
        if not delta.tokens:
            return
        # Tokens are counted as they come, so that a long reply shows as a steady rate and not as a
        # spike at its end.
        self._generated += delta.tokens
        for counts in self._counts:
            counts.generated += delta.tokens
        if self._last_token is None:
            self._request.note_token(now)
        elif self._request.is_timed and now != self._last_token:
            # Choices that share a frame are one output.
            model.inter_token.observe(gap := now - self._last_token)
            model.per_token.observe(gap / delta.tokens)
        self._last_token = now

    def _record_finished(self, finished: Finished, now: float) -> None:
        model, usage = self._model, finished.usage
        for counts in self._counts:
            counts.prompt += usage.prompt_tokens
            counts.cached += usage.cached_tokens
            counts.generated += max(usage.generated_tokens - self._generated, 0)
        model.forced_tokens += usage.forced_tokens
        model.drafted_tokens += usage.drafted_tokens
        model.accepted_draft_tokens += usage.accepted_draft_tokens
        if miss := finished.source.miss:
            model.missed_tokens[miss.cause] += miss.tokens
        for drafter, (drafted, accepted) in finished.drafts.items():
            model.drafted_by[drafter] += drafted
            model.accepted_from[drafter] += accepted
        self._request.note_finished(finished, now)
