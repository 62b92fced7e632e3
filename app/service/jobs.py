"""Builds a worker's `Generate` jobs from a request's settings and its model's defaults."""

from msgspec import msgpack, structs

from app.config.settings import Limits
from app.core.errors import InvalidRequestError, TooLargeError
from app.core.jobs import Generate, for_each_prompt
from app.core.prompt import Prompt, Text, Tokens
from app.core.requests import CompletionRequest, GenerationRequest
from app.core.sampling import Grammar, Sampling, Stopping, Thinking
from app.service.leased_model import LeasedModel

# OpenAI's default, for a completion with no limit from the caller or the operator.
_COMPLETION_TOKENS = 16


def make_job(
    leased: LeasedModel,
    request: GenerationRequest,
    prompt: Prompt,
    grammar: Grammar | None,
    thinking: Thinking | None = None,
) -> Generate:
    """The job for one prompt. What the request leaves unset comes from the model's defaults."""
    configured, own = leased.target.settings.defaults, leased.info.defaults
    strings = request.stopping.strings or configured.stop_over(own.stop)
    stopping = structs.replace(request.stopping, strings=strings)
    is_short = isinstance(request, CompletionRequest) and not request.is_open_ended
    fallback = _COMPLETION_TOKENS if is_short else None
    defaults = {**request.fallback_sampling, **own.sampling, **configured.chosen_sampling()}
    return Generate(
        prompt=prompt,
        n=request.n,
        sampling=Sampling(**{**defaults, **request.sampling}),
        stopping=_stopping(stopping, configured.max_tokens or own.max_tokens or fallback),
        grammar=grammar,
        # Following the reasoning makes the worker decode every token at once.
        thinking=thinking
        if stopping.strings or (thinking and thinking.budget is not None)
        else None,
        prediction=request.prediction,
        logprobs=request.logprobs,
        adapter=leased.target.adapter,
        cache_salt=leased.cache_salt(request.cache_salt),
        cache_owner=leased.owner.label,
        profile=request.profile,
    )


def completion_jobs(
    leased: LeasedModel, request: CompletionRequest, grammar: Grammar | None, limits: Limits
) -> list[Generate]:
    """One job for each of a completion's prompts."""
    shared = structs.replace(
        make_job(leased, request, Prompt([], suffix=request.suffix), grammar),
        echo=request.echo or request.with_tokens,
        post_sampling=request.post_sampling,
        with_ids=request.with_tokens,
        score_from=0 if request.echo and request.logprobs is not None else None,
    )
    if len(msgpack.encode(shared)) * (len(request.prompts) - 1) > limits.body_size:
        raise TooLargeError(
            "The suffix, constraint, stop strings and biases are too large to repeat for "
            "every prompt. Send fewer prompts at once.",
            param="prompt",
        )
    return for_each_prompt(shared, [_raw_prompt(each, request.suffix) for each in request.prompts])


def _stopping(asked: Stopping, default: int | None) -> Stopping:
    if asked.max_tokens is None:
        return structs.replace(asked, max_tokens=default and max(default, asked.min_tokens))
    if asked.min_tokens > asked.max_tokens:
        raise InvalidRequestError("'min_tokens' is more than 'max_tokens'.", param="min_tokens")
    return asked


def _raw_prompt(prompt: str | list[int] | Prompt, suffix: str | None) -> Prompt:
    if isinstance(prompt, Prompt):
        return prompt
    if isinstance(prompt, str):
        return Prompt([Text(prompt)], suffix=suffix)
    # Evaluation harnesses index the scores by their own ids, so nothing is added to those.
    return Prompt([Tokens(prompt)], add_special=False, suffix=suffix)
