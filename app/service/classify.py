"""Classification by prefill alone: each prompt's next token, and the likelihood of each label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from app.core.errors import InvalidRequestError
from app.core.events import Delta, JobEvent, PromptLogprobs, Tokenized, TokenLogprob
from app.core.jobs import Generate, Tokenize, for_each_prompt
from app.core.prompt import Prompt, Text, Tokens
from app.core.sampling import Sampling, Stopping
from app.service.leased_model import BatchResult, LeasedModel, first


@dataclass(frozen=True, slots=True, kw_only=True)
class ClassifyRequest:
    """Prompts whose next token is wanted, and labels to score as continuations of each."""

    model: str | None
    prompts: Sequence[str]
    labels: Sequence[str] = ()
    top_logprobs: int = 5
    # Each prompt becomes a user's message, and the labels begin the assistant's reply.
    apply_template: bool = False
    cache_salt: str = ""


@dataclass(frozen=True, slots=True)
class LabelScore:
    """How likely a label is to follow its prompt."""

    label: str
    logprob: float
    # Normalised over the labels, so that a prompt's probabilities sum to 1.
    probability: float


@dataclass(frozen=True, slots=True)
class Classification:
    """The result for one prompt."""

    next_token: TokenLogprob
    labels: list[LabelScore]


async def classify(
    leased: LeasedModel, request: ClassifyRequest, prompts: list[Prompt]
) -> BatchResult[Classification]:
    shared = Generate(
        prompt=prompts[0],
        sampling=Sampling(temperature=0.0),
        stopping=Stopping(max_tokens=1),
        logprobs=request.top_logprobs,
        adapter=leased.target.adapter,
        cache_salt=leased.cache_salt(request.cache_salt),
        cache_owner=leased.owner.label,
    )
    # This pass refuses an overlong prompt before it is copied for each label, and caches the rest.
    predicted = await leased.gather(for_each_prompt(shared, prompts), is_last=not request.labels)
    scores = await _score_labels(leased, shared, prompts, request.labels)
    results = [
        Classification(_next_token(events), labels)
        for events, labels in zip(predicted, scores, strict=True)
    ]
    return leased.result(results)


def _next_token(events: list[JobEvent]) -> TokenLogprob:
    return next(
        event.logprobs[0] for event in events if isinstance(event, Delta) and event.logprobs
    )


async def _score_labels(
    leased: LeasedModel, shared: Generate, prompts: list[Prompt], labels: Sequence[str]
) -> list[list[LabelScore]]:
    if not labels:
        return [[] for _ in prompts]
    # Tokenised together with its prompt, a label gets the tokens that the model would write.
    texts = [Tokenize(_extend(prompt, label)) for prompt in prompts for label in ("", *labels)]
    ids = [first(Tokenized, events).ids for events in await leased.gather(texts)]
    jobs = []
    for start in range(0, len(ids), len(labels) + 1):
        jobs += _scoring_jobs(shared, ids[start : start + len(labels) + 1])
    logprobs = [_total_logprob(events) for events in await leased.gather(jobs)]
    return [
        _normalise(labels, logprobs[start : start + len(labels)])
        for start in range(0, len(logprobs), len(labels))
    ]


def _extend(prompt: Prompt, label: str) -> Prompt:
    if not label:
        return prompt
    return structs.replace(prompt, segments=[*prompt.segments, Text(label, trusted=False)])


def _scoring_jobs(shared: Generate, sequences: list[list[int]]) -> list[Generate]:
    """`sequences` holds the bare prompt, then the prompt with each label."""
    # A label can merge with the prompt's last token. Scoring every label from the first place
    # where any of them differs keeps their scores comparable.
    columns = zip(*sequences, strict=False)
    differing = (index for index, column in enumerate(columns) if len(set(column)) > 1)
    start = next(differing, min(map(len, sequences)))
    if start == 0:
        raise InvalidRequestError(
            "A label merges with the only token of its prompt. Start the label with a space.",
            param="labels",
        )
    return [
        structs.replace(
            shared,
            prompt=Prompt([Tokens(ids)], add_special=False, param="labels"),
            stopping=Stopping(max_tokens=0),
            logprobs=0,
            score_from=start,
        )
        for ids in sequences[1:]
    ]


def _total_logprob(events: list[JobEvent]) -> float:
    scored = (event.logprobs for event in events if isinstance(event, PromptLogprobs))
    return sum(entry.chosen.logprob for entries in scored for entry in entries)


def _normalise(labels: Sequence[str], logprobs: list[float]) -> list[LabelScore]:
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = sum(weights)
    return [
        LabelScore(label, logprob, weight / total)
        for label, logprob, weight in zip(labels, logprobs, weights, strict=True)
    ]
