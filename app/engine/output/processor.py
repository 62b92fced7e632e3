"""Turns one completion's tokens into the deltas that go to the front."""

from time import perf_counter

from app.core.events import Delta, Piece, StopReason, TokenLogprob
from app.core.jobs import Generate
from app.engine.output.detokenizer import Detokenizer
from app.engine.output.line_limits import LineLimits
from app.engine.output.stop_strings import StopStrings
from app.engine.output.thinking import ThinkingTracker
from app.engine.output.usage import UsageTracker
from app.engine.vocabulary import Vocabulary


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
        self._lines = LineLimits.of(job.stopping)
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
