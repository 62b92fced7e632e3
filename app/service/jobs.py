"""Makes a worker's jobs from a request, filled in with the defaults that come with its model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from msgspec import msgpack, structs

from app.chat.templates.reasoning_support import SWITCHES
from app.chat.templates.rendering import wants_thinking
from app.config.sampling import SamplingDefaults
from app.config.settings import Limits
from app.core.defaults import ModelDefaults
from app.core.errors import InvalidRequestError, TooLargeError
from app.core.events import Tokenized
from app.core.jobs import Embed, Generate, Rerank, Tokenize, for_each_prompt
from app.core.prompt import Prompt, Text, Tokens
from app.core.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Message,
    count_instructions,
)
from app.core.sampling import Grammar, Sampling, Stopping, Thinking
from app.service.leased_model import LeasedModel, first

# OpenAI's default, for a completion with no limit from the caller or the operator.
_COMPLETION_TOKENS = 16

J = TypeVar("J", Embed, Rerank)
R = TypeVar("R", bound=GenerationRequest)

# Names that APIs and models use for the same purpose.
_QUERY = ("query", "search_query", "retrieval.query")
_DOCUMENT = ("document", "passage", "search_document", "retrieval.passage", "corpus")
_PURPOSES = (_QUERY, _DOCUMENT, ("classification",), ("clustering",))
_QUOTED_CHARACTERS = 100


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
            "The suffix, prediction, constraint, stop strings and biases are too large to repeat "
            "for every prompt. Send fewer prompts at once.",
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


@dataclass(frozen=True, slots=True)
class PromptChoice:
    """The prefix that an embedding request asks for, and the field that it used."""

    name: str
    param: Literal["input_type", "prompt_name"]


def with_opening(request: ChatRequest, defaults: ModelDefaults) -> ChatRequest:
    """Add the model's system prompt, unless the chat has its own, and then its example turns."""
    if not (defaults.system or defaults.messages):
        return request
    start = count_instructions(request.messages)
    system = (Message("system", (defaults.system,)),) if defaults.system else ()
    examples = (Message(role, (text,)) for role, text in defaults.messages)
    messages = (*(request.messages[:start] or system), *examples, *request.messages[start:])
    return replace(request, messages=messages)


def with_chat_defaults(request: ChatRequest, configured: SamplingDefaults) -> ChatRequest:
    """Add the configured template variables and thinking budget, where the request has none."""
    variables, budget = configured.chat_template_kwargs, configured.thinking_budget
    if not variables and budget is None:
        return request
    # A request that turns reasoning on or off, by whichever field, outranks the defaults that do.
    if (wanted := wants_thinking(request)) is not None:
        variables = {name: value for name, value in variables.items() if name not in SWITCHES}
        budget = (budget or None) if wanted and not request.reasoning_effort else None
    return replace(
        request,
        template_kwargs={**variables, **request.template_kwargs},
        thinking_budget=budget if request.thinking_budget is None else request.thinking_budget,
    )


def with_end_ids(request: R, end_ids: frozenset[int]) -> R:
    return replace(request, stopping=structs.replace(request.stopping, end_ids=end_ids))


async def with_text_bias(request: R, leased: LeasedModel) -> R:
    """Turns `text_bias` into the model's own tokens. A bias that was given by id wins."""
    if not request.text_bias:
        return request
    texts = (Prompt([Text(text)], False, param="logit_bias") for text in request.text_bias)
    answers = await leased.gather([Tokenize(text) for text in texts], is_last=False)
    biases = {
        token: bias
        for events, bias in zip(answers, request.text_bias.values(), strict=True)
        for token in first(Tokenized, events).ids
    }
    biases |= request.sampling.get("logit_bias", {})
    return replace(request, sampling={**request.sampling, "logit_bias": biases})


def with_truncation(job: J, leased: LeasedModel) -> J:
    if job.truncation.to_fit is not None or not leased.target.settings.defaults.truncate:
        return job
    return structs.replace(job, truncation=structs.replace(job.truncation, to_fit=True))


def with_prefix(job: Embed, prompts: Mapping[str, str], choice: PromptChoice) -> Embed:
    prefix = _prefix(prompts, choice)
    if not prefix:
        return job
    texts = [text for text in job.inputs if isinstance(text, str)]
    if len(texts) < len(job.inputs):
        raise InvalidRequestError(
            f"'{choice.param}' adds a prefix, but token ids are embedded as they are. Send text.",
            param=choice.param,
        )
    truncation = structs.replace(job.truncation, prefix=prefix)
    return structs.replace(job, inputs=[prefix + text for text in texts], truncation=truncation)


def _prefix(prompts: Mapping[str, str], choice: PromptChoice) -> str:
    if choice.name in prompts:
        return prompts[choice.name]
    by_folded = {name.casefold(): prefix for name, prefix in prompts.items()}
    for names in _PURPOSES:
        if choice.name.casefold() in names:
            # Many models have a prefix for queries, and take documents as they are.
            return next((by_folded[name] for name in names if name in by_folded), "")
    # An input's type makes no difference to a model that has no prefixes.
    if choice.param == "input_type" and not prompts:
        return ""
    raise InvalidRequestError(
        f"This model has no prompt called {choice.name[:_QUOTED_CHARACTERS]!r}. "
        f"Its prompts are: {', '.join(prompts) or 'none'}. Add one to `prompts` in its settings.",
        param=choice.param,
    )
