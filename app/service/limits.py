"""The `[limits]` on a request's shape, checked before it can load or occupy a model."""

from app.config.settings import Limits
from app.core.errors import InvalidRequestError
from app.core.jobs import Rerank
from app.core.requests import ChatRequest, CompletionRequest, GenerationRequest
from app.service.classify import ClassifyRequest

_LONGEST_STOP_STRING = 4096
# This many take about 300 MB while a reply is being put together.
_HELD_LOGPROBS = 2_000_000


def check_chat(request: ChatRequest, limits: Limits) -> None:
    _check_generation(request, limits)
    _require_some(len(request.messages), "messages")
    check_count("messages", len(request.messages), limits)
    check_count("tools", len(request.tools), limits)


def check_count(field: str, count: int, limits: Limits) -> None:
    """Checks the length of a field against the limit of the same name."""
    _at_most(count, limits, field, field, param=field)


def check_completion(request: CompletionRequest, limits: Limits) -> None:
    _check_generation(request, limits)
    check_batch(len(request.prompts), limits, param="prompt")
    _at_most(len(request.prompts) * request.n, limits, "batch_inputs", "choices in all", param="n")
    if [] in request.prompts:
        item = f"prompt[{request.prompts.index([])}]"
        raise InvalidRequestError(f"The token array '{item}' is empty.", param="prompt")
    if request.echo and request.suffix is not None:
        raise InvalidRequestError("'echo' cannot be combined with 'suffix'.", param="echo")


def check_classify(request: ClassifyRequest, limits: Limits) -> None:
    check_batch(len(request.prompts), limits, param="input")
    pairs = len(request.prompts) * len(request.labels)
    _at_most(pairs, limits, "batch_inputs", "pairs of a prompt and a label", param="labels")


def check_rerank(job: Rerank, limits: Limits) -> None:
    count = len(job.documents)
    _at_most(count, limits, "batch_inputs", "inputs", param="documents")
    chunks = count * job.truncation.chunks
    _at_most(chunks, limits, "batch_inputs", "possible chunks", param="max_chunks_per_doc")


def check_batch(size: int, limits: Limits, *, param: str) -> None:
    _require_some(size, param)
    _at_most(size, limits, "batch_inputs", "inputs", param=param)


def check_held_logprobs(count: int) -> None:
    """`count` includes the alternatives. Streamed tokens are not held, so they do not count."""
    if count > _HELD_LOGPROBS:
        raise InvalidRequestError(
            f"The reply would hold more than {_HELD_LOGPROBS:,} log-probabilities. "
            "Ask for fewer alternatives, prompts or choices.",
            param="logprobs",
            code="limit_exceeded",
        )


def _check_generation(request: GenerationRequest, limits: Limits) -> None:
    stopping = request.stopping
    _at_most(request.n, limits, "choices", "choices", param="n")
    _at_most(len(stopping.strings), limits, "stop_strings", "stop strings", param="stop")
    _at_most(len(stopping.token_ids), limits, "stop_strings", "stop tokens", param="stop_token_ids")
    _at_most(len(request.text_bias), limits, "batch_inputs", "biased texts", param="logit_bias")
    if any(len(string) > _LONGEST_STOP_STRING for string in stopping.strings):
        raise InvalidRequestError(
            f"A stop string may have at most {_LONGEST_STOP_STRING} characters.", param="stop"
        )


def _require_some(count: int, param: str) -> None:
    if not count:
        raise InvalidRequestError(f"'{param}' must not be empty.", param=param)


def _at_most(count: int, limits: Limits, key: str, what: str, *, param: str) -> None:
    limit = getattr(limits, key)
    if count > limit:
        raise InvalidRequestError(
            f"The request has {count} {what}, and this server allows {limit}. "
            f"Send fewer, or raise limits.{key}.",
            param=param,
            code="limit_exceeded",
        )
