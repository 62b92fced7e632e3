"""One of a request's `n` completions, from logits to tokens and from tokens to output."""

from dataclasses import dataclass, replace
from time import perf_counter

from app.core.jobs import Generate
from app.engine.kv.prefix_tree import common_length
from app.engine.output.processor import OutputProcessor, UsageTracker
from app.engine.runner import Logits, Vocabulary
from app.engine.sampling.forced import ForcedTokens
from app.engine.sampling.logprobs import certainty, describe, log_softmax
from app.engine.sampling.sampler import Sampler
from app.engine.sequence import Sequence

# A long literal is appended over several steps, so that other streams keep flowing.
_MOST_FORCED_AT_ONCE = 64


@dataclass(slots=True, eq=False)
class Completion:
    """Takes each token from the sampler or the forced tokens, and hands it to the output."""

    index: int
    job: Generate
    sequence: Sequence
    sampler: Sampler
    # Set under a grammar or a thinking budget.
    forced: ForcedTokens | None
    output: OutputProcessor
    usage: UsageTracker
    vocabulary: Vocabulary
    context: int

    @property
    def is_full(self) -> bool:
        return len(self.sequence.tokens) >= self.context

    @property
    def reply(self) -> list[int]:
        """Its tokens so far, less any that a context shift has dropped."""
        return self.sequence.tokens[max(0, len(self.sequence.tokens) - self.output.generated) :]

    def begin(self) -> None:
        """Append what is decided before any logits, so that it is prefilled with the prompt."""
        if self.job.stopping.max_tokens == 0:
            self.output.finish("no_tokens_requested")
        elif self.forced:
            self._append_forced(self.forced)

    @property
    def only_samples(self) -> bool:
        """Its next token needs nothing from its row but a sample, which a batch can provide."""
        return self.job.logprobs is None and not (self.forced and self.forced.pending)

    def advance(
        self, logits: Logits, row: int, draft: list[int] | None, sampled: int | None = None
    ) -> None:
        """Take a token for `logits[row]`, and more from later rows while they match a draft."""
        tokens = self.sequence.tokens
        start = len(tokens)
        if sampled is None:
            self._choose(logits[row])
        else:
            self._append(sampled)
            if self.forced:
                self._append_forced(self.forced)
        if draft is None:
            return
        while not self.output.stop and not self.is_full:
            written = len(tokens) - start
            if tokens[start:] != draft[:written]:
                break
            self._choose(logits[row + written])
        accepted = common_length(draft, tokens, start)
        if guessed := min(self.sequence.drafted, len(draft)):
            self.usage.record_draft(self.sequence.drafter, guessed, min(accepted, guessed))
        if padding := len(draft) - guessed:
            self.usage.record_draft("padding", padding, max(0, accepted - guessed))

    def shift_context(self) -> None:
        """Go on as a new sequence, without the older half of what follows the kept tokens."""
        tokens, keep = self.sequence.tokens, self.job.stopping.shift_keep
        assert keep is not None
        # Models come apart without their first token, usually BOS, on which attention rests.
        keep = self.usage.prompt_tokens if keep < 0 else max(keep, 1)
        kept = tokens[:keep] + tokens[keep + (len(tokens) - keep) // 2 :]
        self.sequence = replace(self.sequence, tokens=kept)

    def _choose(self, row: Logits) -> None:
        started, forced, logprobs = perf_counter(), self.forced, self.output.logprobs
        raw = None if logprobs is None else log_softmax(row)
        if forced and forced.pending:
            self.usage.forced_tokens += 1
            token = forced.pending.pop()
            if self.job.post_sampling:
                raw = certainty(token, len(row))
        elif self.job.post_sampling:
            token = self.sampler.sample_openly(row, self.output.generated)
            raw = log_softmax(row)
        else:
            token = self.sampler.sample(row, self.output.generated)
        if logprobs is not None and raw is not None:
            logprobs.append(describe(raw, token, self.job.logprobs or 0, self.vocabulary))
        self.usage.sampling_seconds += perf_counter() - started
        self._append(token)
        if forced:
            self._append_forced(forced)

    def _append_forced(self, forced: ForcedTokens) -> None:
        for _ in range(_MOST_FORCED_AT_ONCE):
            if self.output.stop or self.is_full:
                return
            forced.refill(is_mid_character=self.output.detokenizer.is_mid_character)
            # A token's log-probability needs its row, so then `_choose` appends each in turn.
            if not forced.pending or self.job.logprobs is not None:
                return
            self.usage.forced_tokens += 1
            self._append(forced.pending.pop())

    def _append(self, token: int) -> None:
        self.sequence.tokens.append(token)
        if not self.output.add(token):
            return
        self.sampler.accept(token)
        constraint = self.sampler.constraint
        self.output.check_stop(
            grammar_is_complete=constraint is not None and constraint.is_complete,
            context_is_full=self.is_full,
        )
