"""One choice of a request: turns logits into its tokens, its text and its end."""

from time import perf_counter

from app.core.events import Delta, Piece, StopReason, TokenLogprob
from app.core.jobs import Generate
from app.engine.kv.prefix_tree import common_length
from app.engine.output.detokenizer import TextAssembler
from app.engine.output.thinking import ThinkingMeter
from app.engine.output.usage import Ledger
from app.engine.runner import Logits
from app.engine.sampling.bias import Bias, ban
from app.engine.sampling.candidates import best_token
from app.engine.sampling.constraint import Constraint
from app.engine.sampling.logprobs import describe, log_softmax
from app.engine.sampling.sampler import Sampler
from app.engine.sequence import Sequence
from app.engine.speculation.prompt_lookup import PromptLookup
from app.engine.vocabulary import Vocabulary

# A long literal is fed over several steps, so that other streams keep flowing.
_MOST_FORCED_AT_ONCE = 64


class Choice:
    def __init__(
        self,
        index: int,
        job: Generate,
        sequence: Sequence,
        *,
        vocabulary: Vocabulary,
        context: int,
        bias: Bias,
        sampler: Sampler,
        text: TextAssembler,
        constraint: Constraint | None,
        thinking: ThinkingMeter | None,
        ledger: Ledger,
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.stop: StopReason | None = None
        self._stopping = job.stopping
        self._top = job.logprobs
        self._vocabulary = vocabulary
        self._context = context
        self._bias = bias
        self._sampler = sampler
        self._text = text
        self._constraint = constraint
        self._thinking = thinking
        self._ledger = ledger
        self._prompt_length = len(sequence.tokens)
        self._generated = 0
        # Tokens that are decided already, last first.
        self._owed: list[int] = []
        # The last tokens that were owed were those of a spent thinking budget.
        self._closed_reasoning = False
        # What the next delta will carry.
        self._pieces: list[Piece] = []
        self._logprobs: list[TokenLogprob] = []
        self._reported = 0
        self._reported_at: float | None = None

    @property
    def is_full(self) -> bool:
        return len(self.sequence.tokens) >= self._context

    def begin(self) -> None:
        """Append what is decided before any logits, so that it is read with the prompt."""
        if self._stopping.max_tokens == 0:
            self.stop = "no_tokens_requested"
        else:
            self._write_forced()

    def advance(self, logits: Logits, row: int, draft: list[int] | None) -> None:
        """Choose a token from `logits[row]`, and more from later rows while they match a draft."""
        tokens = self.sequence.tokens
        start = len(tokens)
        self._choose(logits[row])
        if draft is None:
            return
        while not self.stop and not self.is_full:
            written = len(tokens) - start
            if tokens[start:] != draft[:written]:
                break
            self._choose(logits[row + written])
        self._ledger.drafted_tokens += len(draft)
        self._ledger.accepted_draft_tokens += common_length(draft, tokens, start)

    def finish(self, reason: StopReason) -> None:
        self.stop = reason
        self._pieces += self._text.flush()

    def shift_context(self) -> None:
        """Drop the older half of what follows the kept tokens."""
        tokens, keep = self.sequence.tokens, self._stopping.shift_keep
        assert keep is not None
        # Models come apart without their first token, usually BOS, on which attention rests.
        keep = self._prompt_length if keep < 0 else max(keep, 1)
        del tokens[keep : keep + (len(tokens) - keep) // 2]
        self.sequence.lookup = PromptLookup()
        self.sequence.checkpoints.clear()

    def take_delta(self, job_id: int, now: float) -> Delta:
        count = self._generated - self._reported
        self._ledger.record_tokens(count, self._reported_at, now)
        pieces, self._pieces = self._pieces, []
        logprobs = None
        if self._top is not None:
            logprobs, self._logprobs = self._logprobs, []
        self._reported, self._reported_at = self._generated, now
        return Delta(job_id, self.index, pieces, count, logprobs, self.stop, self._text.stop_string)

    def _choose(self, row: Logits) -> None:
        started = perf_counter()
        raw = None if self._top is None else log_softmax(row)
        token = self._take_owed() if self._owed else self._sample(row)
        if raw is not None:
            self._logprobs.append(describe(raw, token, self._top or 0, self._vocabulary))
        self._ledger.sampling_seconds += perf_counter() - started
        self._write(token)
        if self._constraint or self._thinking:
            self._write_forced()

    def _sample(self, row: Logits) -> int:
        constraint = self._constraint
        self._bias.add(row)
        banned = self._bias.banned(self._generated)
        if constraint:
            best = best_token(row) if self._sampler.is_argmax else None
            # Checking one token is far cheaper than masking the vocabulary.
            if best is not None and best not in banned and constraint.allows([best]):
                return best
            constraint.mask(row)
        if len(banned):
            ban(row, banned, is_masked=constraint is not None)
        return self._sampler.sample(row)

    def _write_forced(self) -> None:
        for _ in range(_MOST_FORCED_AT_ONCE):
            if self.stop or self.is_full:
                return
            self._owed = self._owed or self._next_forced()[::-1]
            # A token's log-probability needs its row, so then each is written by `_choose`.
            if not self._owed or self._top is not None:
                return
            self._write(self._take_owed())

    def _take_owed(self) -> int:
        self._ledger.forced_tokens += 1
        return self._owed.pop()

    def _next_forced(self) -> list[int]:
        thinking, constraint = self._thinking, self._constraint
        if self._closed_reasoning:
            # Usage counts a whole delta as reasoning or not, so the answer waits for the next.
            self._closed_reasoning = False
            return []
        if thinking and thinking.is_spent and not self._text.is_mid_character:
            close = thinking.close_tokens
            if constraint is None or constraint.allows(close):
                self._closed_reasoning = True
                return close
        return constraint.forced_tokens() if constraint else []

    def _write(self, token: int) -> None:
        self.sequence.tokens.append(token)
        self._generated += 1
        if token in self._vocabulary.end_ids:
            return self.finish("end_token")
        if token in self._stopping.token_ids:
            return self.finish("stop_token")
        started = perf_counter()
        piece = self._vocabulary.piece(token)
        self._pieces += self._text.feed(
            piece,
            special=token in self._vocabulary.special_ids,
            may_stop=self._generated >= self._stopping.min_tokens,
        )
        self._ledger.detokenize_seconds += perf_counter() - started
        self._sampler.accept(token)
        if self._constraint:
            self._constraint.accept(token)
            if self.sequence.forecast:
                self.sequence.forecast.unseen.append(token)
        if self._thinking:
            self._thinking.count(piece)
        if reason := self._reason_to_stop():
            self.finish(reason)
        return None

    def _reason_to_stop(self) -> StopReason | None:
        if self._text.stop_string is not None:
            return "stop_string"
        if self._constraint and self._constraint.is_complete:
            return "end_token"
        if self._generated == self._stopping.max_tokens:
            return "token_limit"
        if self._stopping.shift_keep is None and self.is_full:
            return "context"
        return None
