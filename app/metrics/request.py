"""Records a request's outcome, latencies and sizes once, however many jobs it has."""

from app.core.events import Finished
from app.metrics.model_metrics import ModelMetrics, Outcome


class RequestMeter:
    """A request succeeds when all of its jobs have. Otherwise the first that does not decides."""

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
