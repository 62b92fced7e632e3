"""A generation job, checked against the model and ready to be scheduled."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field

from app.core.errors import ContextOverflowError, CorralError, InvalidRequestError, WorkerError
from app.core.events import Accepted, TokenLogprob
from app.core.jobs import Generate
from app.engine.choice import Choice
from app.engine.output.detokenizer import StopStrings, TextAssembler
from app.engine.output.thinking import ThinkingMeter
from app.engine.output.usage import Ledger
from app.engine.runner import Media
from app.engine.sampling.bias import Bias
from app.engine.sampling.constraint import Constraint
from app.engine.sampling.sampler import NativeSamplers, Sampler
from app.engine.sequence import Sequence
from app.engine.speculation.grammar import Forecast
from app.engine.vocabulary import Vocabulary, check_ids

_log = logging.getLogger(__name__)

# A shift must free at least a couple of cells.
_MIN_SHIFTED_TOKENS = 4
# llama.cpp would cut a longer one short.
_BREAKER_BYTES = 40


def as_failure(error: Exception) -> CorralError:
    """What to tell a job's caller. One job's surprise must not take the model from the others."""
    if isinstance(error, CorralError):
        return error
    _log.error("A job failed unexpectedly", exc_info=error)
    return WorkerError(f"The request failed: {type(error).__name__}")


@dataclass(slots=True, eq=False)
class Request:
    id: int
    job: Generate
    accepted: Accepted
    ledger: Ledger
    choices: list[Choice]
    # The choices whose last delta has not been sent.
    unfinished: set[Choice]
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class RequestBuilder:
    """Does the slow and fallible part of taking a job. It is safe to call from any thread."""

    vocabulary: Vocabulary
    native: NativeSamplers
    context: int
    adapters: Collection[str] = ()
    # Only speculation uses them.
    forecasts: bool = True

    def build(
        self, job_id: int, job: Generate, tokens: list[int], media: dict[int, Media], arrived: float
    ) -> Request:
        self._check_prompt(job, tokens, bool(media))
        self._check_options(job, len(tokens), bool(media))
        vocabulary = self.vocabulary
        constraint = job.grammar and Constraint.compile(job.grammar, vocabulary.grammar_tokenizer())
        close = vocabulary.encode_fragment(job.thinking.close) if job.thinking else []
        bias = Bias(job.sampling, job.stopping, vocabulary)
        stops = StopStrings(job.stopping.strings)
        ledger = Ledger(len(tokens), arrived, arrived)
        choices = [
            Choice(
                index,
                job,
                self._sequence(job, tokens, media),
                vocabulary=vocabulary,
                context=self.context,
                bias=bias,
                sampler=Sampler(job.sampling, index, tokens, vocabulary, self.native),
                text=TextAssembler(stops),
                constraint=constraint.copy() if constraint else None,
                thinking=ThinkingMeter(job.thinking, close) if job.thinking else None,
                ledger=ledger,
            )
            for index in range(job.n)
        ]
        if job.grammar and self.forecasts:
            forecasts = Forecast.for_choices(job.n, job.grammar, tokens, vocabulary)
            for choice, forecast in zip(choices, forecasts, strict=False):
                choice.sequence.forecast = forecast
        if job.score_from is not None and max(job.score_from, 1) < len(tokens):
            choices[0].sequence.unscored = max(job.score_from, 1)
        accepted = Accepted(job_id, len(tokens))
        if job.echo:
            accepted = Accepted(job_id, len(tokens), tokens, list(map(vocabulary.piece, tokens)))
        return Request(job_id, job, accepted, ledger, choices, set(choices))

    def _sequence(self, job: Generate, tokens: list[int], media: dict[int, Media]) -> Sequence:
        wanted = self.context if job.stopping.max_tokens is None else job.stopping.max_tokens
        return Sequence(
            list(tokens),
            max_length=min(self.context, len(tokens) + wanted),
            namespace=repr((job.adapter, job.cache_salt)),
            adapter=job.adapter,
            tenant=job.tenant,
            media=media,
            end_ids=frozenset() if job.stopping.ignore_eos else self.vocabulary.end_ids,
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
