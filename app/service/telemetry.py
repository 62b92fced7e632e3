"""A reply's `timings` and `profile`, which are the same JSON in every dialect."""

import time
from collections.abc import Sequence

from typing_extensions import TypedDict

from app.core.events import CacheMiss, MissCause, Resources, StopReason, Timings, Usage
from app.core.replies import ChoiceEnd
from app.service.leased_model import LeasedModel


class ReplyCacheMiss(TypedDict):
    """Why the prompt was prefilled, from which token on, and in which of the request's messages."""

    cause: MissCause
    position: int
    message: int | None


class ReplyTimings(TypedDict):
    """Speeds, under llama-server's names. `prompt_n` leaves out the `cache_n` cached tokens."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    cache_miss: ReplyCacheMiss | None


class ReplyProfile(TypedDict):
    """Where a request's time went. CPU time and memory are the whole worker's."""

    queue_ms: float
    load_ms: float
    tokenize_ms: float
    prefill_ms: float
    first_token_ms: float
    decode_ms: float
    sampling_ms: float
    detokenize_ms: float
    delivery_ms: float
    total_ms: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    inter_token_mean_ms: float
    inter_token_p50_ms: float
    inter_token_p95_ms: float
    prompt_characters: int
    output_characters: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    forced_tokens: int
    drafted_tokens: int
    accepted_draft_tokens: int
    stop_reasons: list[StopReason]
    devices: list[str]
    backend: str
    architecture: str
    worker_cpu_ms: float | None
    memory_before_bytes: int | None
    memory_after_bytes: int | None
    memory_peak_bytes: int | None


def reply_timings(usage: Usage, seconds: Timings, choices: int) -> ReplyTimings:
    prefilled = usage.prompt_tokens - usage.cached_tokens
    # Each choice's first token comes out of the prefill, before the decode clock starts.
    decoded = max(usage.generated_tokens - choices, 0)
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": prefilled,
        "prompt_ms": _ms(seconds.prefill),
        "prompt_per_token_ms": _ratio(1000 * seconds.prefill, prefilled),
        "prompt_per_second": _ratio(prefilled, seconds.prefill),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": _ms(seconds.decode),
        "predicted_per_token_ms": _ratio(1000 * seconds.decode, decoded),
        "predicted_per_second": _ratio(decoded, seconds.decode),
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_draft_tokens,
        "cache_miss": reply_cache_miss(seconds.cache_miss),
    }


def reply_cache_miss(miss: CacheMiss | None) -> ReplyCacheMiss | None:
    if miss is None:
        return None
    return {"cause": miss.cause, "position": miss.position, "message": miss.message}


def reply_profile(
    leased: LeasedModel,
    ends: Sequence[ChoiceEnd],
    resources: Resources | None,
    *,
    delivery: float,
    prompt_characters: int,
    output_characters: int,
) -> ReplyProfile:
    """The profile of a request that has ended, and whose record is therefore complete."""
    usage, record, info = leased.usage, leased.caller.record, leased.info
    worker = record.timings or Timings()
    rates = reply_timings(usage, worker, len(ends))
    return {
        "queue_ms": _ms(record.timeline.seconds()["queue"]),
        "load_ms": _ms(leased.lease.load_seconds),
        "tokenize_ms": _ms(worker.tokenize),
        "prefill_ms": _ms(worker.prefill),
        "first_token_ms": _ms(record.first_token or 0.0),
        "decode_ms": _ms(worker.decode),
        "sampling_ms": _ms(worker.sampling),
        "detokenize_ms": _ms(worker.detokenize),
        "delivery_ms": _ms(delivery),
        "total_ms": _ms(time.perf_counter() - leased.arrived),
        "prefill_tokens_per_second": rates["prompt_per_second"],
        "decode_tokens_per_second": rates["predicted_per_second"],
        "inter_token_mean_ms": _ms(worker.inter_token_mean),
        "inter_token_p50_ms": _ms(worker.inter_token_p50),
        "inter_token_p95_ms": _ms(worker.inter_token_p95),
        "prompt_characters": prompt_characters,
        "output_characters": output_characters,
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "generated_tokens": usage.generated_tokens,
        "forced_tokens": usage.forced_tokens,
        "drafted_tokens": usage.drafted_tokens,
        "accepted_draft_tokens": usage.accepted_draft_tokens,
        "stop_reasons": [each.stop_reason for each in ends],
        "devices": list(info.devices),
        "backend": info.backend,
        "architecture": info.architecture,
        "worker_cpu_ms": _ms(resources.cpu_seconds) if resources else None,
        "memory_before_bytes": resources.memory_before if resources else None,
        "memory_after_bytes": resources.memory_after if resources else None,
        "memory_peak_bytes": resources.memory_peak if resources else None,
    }


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)


def _ratio(amount: float, per: float) -> float:
    return round(amount / per, 3) if per else 0.0
