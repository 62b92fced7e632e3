"""The figures that a benchmark reports, and how they are computed from chunks' arrival times."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from app.bench.client import Reply

Figures = dict[str, float]


@dataclass
class RunResult:
    """The replies of one run, and the figures that were computed from them."""

    replies: Sequence[Reply]
    # These add to, or replace, the figures that every workload has.
    figures: Figures = field(default_factory=dict)


class Figure(NamedTuple):
    """How one measured quantity is labelled, and which direction is better."""

    label: str
    unit: str
    more_is_better: bool = False


FIGURES = {
    "seconds": Figure("total time", "s"),
    "tokens_per_second": Figure("throughput", "tokens/s", True),
    "texts_per_second": Figure("throughput", "texts/s", True),
    "prefill_tokens_per_second": Figure("prefill", "tokens/s", True),
    "decode_tokens_per_second": Figure("decode", "tokens/s", True),
    "first_token_p50": Figure("first token", "s"),
    "gap_p50": Figure("gap p50", "s"),
    "gap_p95": Figure("gap p95", "s"),
    "gap_worst": Figure("worst gap", "s"),
    "short_wait": Figure("short prompt's wait", "s"),
    "long_wait": Figure("long prompt's wait", "s"),
    "finished": Figure("finished", "%", True),
    "cold_wait": Figure("first token, cold", "s"),
    "revived_wait": Figure("first token, revived", "s"),
    "revival": Figure("sooner than cold", "x", True),
    "tool_calls": Figure("tool calls", "", True),
    "prefilled_per_new": Figure("prefilled over new", "x"),
    "prefilled_waiting": Figure("prefilled while the user waits", "tokens"),
    "follow_up_wait": Figure("follow-up's wait", "s"),
    "ollama_cost": Figure("time per token, Ollama's API over OpenAI's", "x"),
    "chat_slowdown": Figure("chat's time, beside the job over alone", "x"),
    "job_rate": Figure("job's rate, beside the chat over alone", "x", True),
    "flex_rate": Figure("job's rate, in the background over normal", "x", True),
    "width": Figure("client loop's best width", ""),
    "loads": Figure("loads", ""),
    "outside_llama_cpp": Figure("outside llama.cpp", "%"),
    "memory": Figure("memory", "MB"),
    "health": Figure("start to /health", "s"),
    "front_memory": Figure("front's memory", "MB"),
    "worker_memory": Figure("worker's memory beyond llama.cpp's", "MB"),
    "idle_cpu": Figure("idle CPU", "%"),
    "scrape": Figure("/metrics under load, p95", "s"),
}


def summarize(replies: Sequence[Reply], seconds: float) -> Figures:
    """Compute the figures that every workload has.

    The prefill and decode rates divide by the time during which any request was in that phase.
    """
    figures = {"seconds": seconds}
    streams = [reply for reply in replies if reply.arrivals]
    if not streams:
        return figures
    generated = sum(reply.generated_tokens for reply in streams)
    prefill = _covered((reply.sent, reply.arrivals[0]) for reply in streams)
    decode = _covered((reply.arrivals[0], reply.arrivals[-1]) for reply in streams)
    figures["first_token_p50"] = percentile([wait(reply) for reply in streams], 50)
    # The count is zero if a server reports no usage.
    if generated:
        figures["tokens_per_second"] = generated / seconds
        figures["prefill_tokens_per_second"] = sum(r.prompt_tokens for r in streams) / prefill
    if generated and decode:
        figures["decode_tokens_per_second"] = (generated - len(streams)) / decode
    return figures | gap_figures(streams)


def gap_figures(streams: Iterable[Reply]) -> Figures:
    gaps = [after - before for reply in streams for before, after in pairwise(reply.arrivals)]
    if not gaps:
        return {}
    return {
        "gap_p50": percentile(gaps, 50),
        "gap_p95": percentile(gaps, 95),
        "gap_worst": max(gaps),
    }


def wait(reply: Reply) -> float:
    """Return the time to first token."""
    return reply.arrivals[0] - reply.sent


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the total length of the spans, counting overlaps once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
