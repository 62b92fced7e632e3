"""A generation job, checked against the model and ready to be scheduled."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from app.core.errors import ContextOverflowError, CorralError, InvalidRequestError, WorkerError
from app.core.events import Accepted, Finished, PromptSource, Scheduled, TokenLogprob, Usage
from app.core.jobs import Generate, namespace_of
from app.core.prompt import Boundary
from app.engine.completion import Completion
from app.engine.kv.misses import PromptDigest
from app.engine.output.detokenizer import StopStrings
from app.engine.output.processor import OutputProcessor, UsageTracker, count_accepted
from app.engine.output.thinking import ThinkingTracker
from app.engine.runner import Logits, Media, Vocabulary, check_ids, ending_at
from app.engine.sampling.constraint import Constraint
from app.engine.sampling.forced import ForcedTokens
from app.engine.sampling.logprobs import describe, log_softmax
from app.engine.sampling.sampler import LogitBias, Sampler, SamplerChain
from app.engine.sampling.stages import NativeSamplers
from app.engine.sequence import Sequence
from app.engine.speculation.speculator import Speculator

_log = logging.getLogger(__name__)

# A shift must free at least a couple of cells.
_MIN_SHIFTED_TOKENS = 4
# llama.cpp would cut a longer one short.
_BREAKER_BYTES = 40
# In characters. No ordinary text averages as many.
_LONG_TOKEN = 8


def as_failure(error: Exception) -> CorralError:
    """What to tell a job's caller. One job's surprise must not take the model from the others."""
    if isinstance(error, CorralError):
        return error
    _log.error("A job failed unexpectedly", exc_info=error)
    return WorkerError(f"The request failed: {type(error).__name__}")


@dataclass(slots=True, eq=False)
class Request:
    """A job inside the engine, with a completion for each of the `n` that it asked for."""

    id: int
    job: Generate
    accepted: Accepted
    usage: UsageTracker
    completions: list[Completion]
    # The completions whose last delta has not been sent.
    unfinished: set[Completion]
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    # Set if it has been paused: how long it took to prepare again, and how far it had computed.
    rebuild_seconds: float | None = None
    computed_before: int = 0

    @property
    def is_scoring(self) -> bool:
        """The first completion scores the prompt, and the others start only once it has."""
        return self.completions[0].sequence.unscored is not None

    @property
    def digest(self) -> PromptDigest:
        digest = self.completions[0].sequence.digest
        assert digest
        return digest

    def note_scheduled(self, now: float, cached: int) -> Scheduled:
        """Its first pass begins now, with so many tokens already computed."""
        digest, usage = self.digest, self.usage
        usage.scheduled = now
        digest.source = replace(digest.source, cached=min(cached, usage.prompt_tokens))
        return Scheduled(self.id, now, usage.accepted - usage.arrived, digest.source)

    def finished(self, now: float, *, cancelled: bool) -> Finished:
        return Finished(
            self.id,
            self._counts(),
            self.usage.timings(now),
            cancelled=cancelled,
            prompt_record=self.digest.record,
            source=PromptSource() if self.usage.scheduled is None else self.digest.source,
            drafts=self.usage.drafts,
        )

    def _counts(self) -> Usage:
        usage = self.usage.counts(self.digest.source.cached)
        if not (predicted := self.completions[0].sequence.prediction):
            return usage
        accepted = sum(count_accepted(predicted, each.reply) for each in self.completions)
        rejected = len(predicted) * len(self.completions) - accepted
        return replace(
            usage, accepted_prediction_tokens=accepted, rejected_prediction_tokens=rejected
        )

    def score_prompt(self, rows: Logits) -> bool:
        """Score the prompt tokens that these rows predict. True once the prompt is finished."""
        first, top = self.completions[0], self.job.logprobs or 0
        sequence = first.sequence
        assert sequence.unscored is not None
        targets = sequence.tokens[sequence.unscored : sequence.unscored + len(rows)]
        for row, token in zip(rows, targets, strict=False):
            self.prompt_logprobs.append(describe(log_softmax(row), token, top, first.vocabulary))
        sequence.unscored += len(targets)
        # The last token's row predicts nothing in the prompt: it starts the reply.
        if len(targets) < len(rows):
            sequence.unscored = None
            if self.job.stopping.max_tokens == 0:
                first.output.finish("no_tokens_requested")
            else:
                first.advance(rows, len(rows) - 1, None)
        return not self.is_scoring


@dataclass(frozen=True, slots=True)
class RequestBuilder:
    """Does the slow and fallible part of taking a job. It is safe to call from any thread."""

    vocabulary: Vocabulary
    native: NativeSamplers
    context: int
    adapters: Collection[str] = ()
    speculator: Speculator | None = None

    def build(
        self,
        job_id: int,
        job: Generate,
        tokens: list[int],
        media: dict[int, Media],
        arrived: float,
        boundaries: Iterable[Boundary] = (),
    ) -> Request:
        boundaries = list(boundaries)
        if job.ahead_of is not None:
            # The text after it was tokenised too, since it may join the last token before it.
            tokens = tokens[: boundaries[-1].offset]
        self._check_prompt(job, tokens, bool(media))
        self._check_options(job, len(tokens), bool(media))
        usage = UsageTracker(len(tokens), arrived, arrived)
        completions = self._completions(job, tokens, media, usage)
        first = completions[0].sequence
        first.boundaries = boundaries
        # Keys may be set to share a cache, but never what is known of their conversations.
        first.digest = PromptDigest.of(
            tokens, first.boundaries, repr((first.namespace, job.tenant))
        )
        if self.speculator and job.ahead_of is None:
            self.speculator.prepare([each.sequence for each in completions], job.grammar)
        if job.score_from is not None and max(job.score_from, 1) < len(tokens):
            first.unscored = max(job.score_from, 1)
        echo = (tokens, list(map(self.vocabulary.piece, tokens))) if job.echo else (None, None)
        accepted = Accepted(job_id, len(tokens), *echo)
        return Request(job_id, job, accepted, usage, completions, set(completions))

    def _completions(
        self, job: Generate, tokens: list[int], media: dict[int, Media], usage: UsageTracker
    ) -> list[Completion]:
        end_ids, context = job.stopping.end_ids, self.context
        vocabulary = ending_at(self.vocabulary, end_ids)
        compiled = job.grammar and Constraint.compile(
            job.grammar, self.vocabulary.grammar_tokenizer(), end_ids
        )
        close = vocabulary.encode_fragment(job.thinking.closing) if job.thinking else []
        bias = LogitBias(job.sampling, job.stopping, vocabulary)
        stops = StopStrings(job.stopping.strings)
        predicted = self._prediction(job.prediction) if job.prediction else []

        def make(index: int) -> Completion:
            constraint = compiled.copy() if compiled else None
            thinking = ThinkingTracker(job.thinking, close) if job.thinking else None
            chain = SamplerChain(job.sampling, index, tokens, vocabulary, self.native)
            sequence, sampler = self._sequence(job, tokens, media), Sampler(chain, bias, constraint)
            sequence.prediction = predicted
            forced = ForcedTokens(constraint, thinking) if constraint or thinking else None
            output = OutputProcessor(job, vocabulary, stops, usage, thinking)
            return Completion(
                index, job, sequence, sampler, forced, output, usage, vocabulary, context
            )

        return list(map(make, range(job.n)))

    def _prediction(self, text: str) -> list[int]:
        """As much of it as a reply could hold."""
        return self.vocabulary.encode_fragment(text[: self.context * _LONG_TOKEN])[: self.context]

    def _sequence(self, job: Generate, tokens: list[int], media: dict[int, Media]) -> Sequence:
        wanted = self.context if job.stopping.max_tokens is None else job.stopping.max_tokens
        ends = self.vocabulary.end_ids | job.stopping.end_ids
        return Sequence(
            list(tokens),
            max_length=min(self.context, len(tokens) + wanted),
            namespace=namespace_of(job),
            adapter=job.adapter,
            tenant=job.tenant,
            background=job.background,
            ahead_of=job.ahead_of,
            media=media,
            end_ids=frozenset() if job.stopping.ignore_eos else ends,
        )

    def _check_prompt(self, job: Generate, tokens: list[int], has_images: bool) -> None:
        param = job.prompt.param
        if not tokens or tokens[-1] < 0:
            problem = "ends with an image" if tokens else "is empty"
            raise InvalidRequestError(f"'{param}' {problem}; add some text.", param=param)
        if len(tokens) + (job.stopping.max_tokens != 0) > self.context:
            raise ContextOverflowError.of(self.context, len(tokens), param)
        if has_images and (job.echo or job.score_from is not None):
            raise InvalidRequestError("A prompt with images cannot be echoed.", param="echo")

    def _check_options(self, job: Generate, prompt_tokens: int, has_images: bool) -> None:
        check_ids(list(job.sampling.logit_bias), self.vocabulary.size, "logit_bias")
        check_ids(job.stopping.token_ids, self.vocabulary.size, "stop_token_ids")
        if any(len(text.encode()) > _BREAKER_BYTES for text in job.sampling.dry_sequence_breakers):
            raise InvalidRequestError(
                f"Each of 'dry_sequence_breakers' may have at most {_BREAKER_BYTES} bytes.",
                param="dry_sequence_breakers",
            )
        if job.adapter is not None and job.adapter not in self.adapters:
            raise InvalidRequestError(f"This model has no adapter '{job.adapter}'.", param="model")
        keep = job.stopping.shift_keep
        if keep is None:
            return
        if has_images:
            raise InvalidRequestError(
                "A context with images cannot be shifted.", param="context_shift"
            )
        most = self.context - _MIN_SHIFTED_TOKENS
        if (prompt_tokens if keep < 0 else keep) > most:
            raise InvalidRequestError(
                f"'n_keep' leaves nothing to shift; keep at most {most} tokens.", param="n_keep"
            )
