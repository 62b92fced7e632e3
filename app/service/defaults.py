"""Applies what comes with a model: its system prompt, tokens, prefixes and truncation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from msgspec import structs

from app.chat.templates.reasoning_support import SWITCHES
from app.chat.templates.rendering import wants_thinking
from app.config.sampling import SamplingDefaults
from app.core.defaults import ModelDefaults
from app.core.errors import InvalidRequestError
from app.core.events import Tokenized
from app.core.jobs import Embed, Rerank, Tokenize
from app.core.prompt import Prompt, Text
from app.core.requests import ChatRequest, GenerationRequest, Message, count_instructions
from app.service.leased_model import LeasedModel, first

J = TypeVar("J", Embed, Rerank)
R = TypeVar("R", bound=GenerationRequest)

# Names that APIs and models use for the same purpose.
_QUERY = ("query", "search_query", "retrieval.query")
_DOCUMENT = ("document", "passage", "search_document", "retrieval.passage", "corpus")
_PURPOSES = (_QUERY, _DOCUMENT, ("classification",), ("clustering",))
_QUOTED_CHARACTERS = 100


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
