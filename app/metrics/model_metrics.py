"""The counters, rates and histograms of one model."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from app.core.events import MissCause, Step, StopReason

_HALF_LIFE_SECONDS = 2.0
# The rate is kept for one usual scrape interval, so that Prometheus sees even a short burst.
_STALE_SECONDS = 15.0

Outcome = Literal["success", "cancelled", "invalid", "error"]
EvictionReason = Literal["room", "idle", "admin", "changed", "removed"]

# Their series start at 0, so that `increase` sees a first draft. Any other's starts when it drafts.
_DRAFTERS = ("mtp", "prediction", "prompt_lookup", "history", "grammar", "draft_model", "padding")

# vLLM's buckets, so that its dashboards and alert thresholds carry over. Those of `_INTER_TOKEN`
# below 10 ms and at 15 ms, and of `_DURATION` below 0.3 s, are added for a GPU's times.
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)  # fmt: skip
_INTER_TOKEN = (
    0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015,
    0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip
_DURATION = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2,
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_BATCH = tuple(2**power for power in range(9))
_LOAD = (0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)


class Throughput:
    """Tokens per second of step time, weighted towards the latest steps; zero when idle."""

    def __init__(self) -> None:
        self.total_tokens = 0
        self.total_seconds = 0.0
        self._tokens = 0.0
        self._seconds = 0.0
        self._updated = -math.inf

    def add(self, tokens: int, seconds: float, now: float) -> None:
        if not (tokens or seconds):
            return
        self.total_tokens += tokens
        self.total_seconds += seconds
        kept = 0.5 ** ((now - self._updated) / _HALF_LIFE_SECONDS)
        self._tokens = self._tokens * kept + tokens
        self._seconds = self._seconds * kept + seconds
        self._updated = now

    def rate(self, now: float, *, is_busy: bool = False) -> float:
        """A pass is reported only at its end, so the last rate stands for as long as one runs."""
        if not self._seconds or (now - self._updated > _STALE_SECONDS and not is_busy):
            return 0.0
        return self._tokens / self._seconds


class Histogram:
    """One model's series of a histogram. `header` must be printed once for all models.

    It caches its text between observations. Buckets are most of a scrape's lines, and routers
    scrape every 50 ms. For ten models, prometheus_client's histograms take 21 ms of the event
    loop's time in every scrape, and these 1 ms.
    """

    def __init__(self, name: str, help_text: str, bounds: Sequence[float], model: str) -> None:
        self.header = f"# HELP {name} {help_text}\n# TYPE {name} histogram\n"
        escaped = model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        label = f'model="{escaped}"'
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self._series = [
            *(f'{name}_bucket{{le="{edge}",{label}}}' for edge in edges),
            f"{name}_count{{{label}}}",
            f"{name}_sum{{{label}}}",
        ]
        self._bounds = bounds
        self._counts = [0] * len(edges)
        self._sum = 0.0
        self._text: str | None = None

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._text = None

    def text(self) -> str:
        if self._text is None:
            cumulative = list(accumulate(self._counts))
            lines = zip(self._series, [*cumulative, cumulative[-1], self._sum], strict=True)
            self._text = "".join([f"{series} {value}\n" for series, value in lines])
        return self._text


@dataclass(slots=True)
class TokenCounts:
    """The tokens that one model or one API key has used."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0


class ModelMetrics:
    """One model's totals. They are plain numbers for speed, since they change at every step."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.tokens = TokenCounts()
        self.forced_tokens = 0
        self.drafted_tokens = 0
        self.accepted_draft_tokens = 0
        self.drafted_by = Counter(dict.fromkeys(_DRAFTERS, 0))
        self.accepted_from = Counter(dict.fromkeys(_DRAFTERS, 0))
        self.prefill = Throughput()
        self.decode = Throughput()
        self.device_seconds = {"default": 0.0, "flex": 0.0, "ahead": 0.0}
        self.ahead_tokens = 0
        self.used_ahead_tokens = 0
        self.overhead_seconds = 0.0
        self.preemptions = 0
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.finish_reasons: dict[StopReason, int] = dict.fromkeys(get_args(StopReason), 0)
        self.evictions: dict[EvictionReason, int] = dict.fromkeys(get_args(EvictionReason), 0)
        self.missed_tokens: dict[MissCause, int] = dict.fromkeys(get_args(MissCause), 0)
        self.loads = 0
        self.load_failures = 0
        self.swaps = 0
        self.swap_seconds = 0.0
        self.crashes = 0

        self.histograms: list[Histogram] = []
        add = self._histogram
        self.first_token = add(
            "time_to_first_token_seconds", "From admission to the first token.", _FIRST_TOKEN
        )
        self.inter_token = add(
            "inter_token_latency_seconds", "Between a request's outputs.", _INTER_TOKEN
        )
        self.per_token = add(
            "time_per_output_token_seconds", "An output's time for each token.", _INTER_TOKEN
        )
        self.queue_time = add(
            "request_queue_seconds", "From admission until first scheduled.", _DURATION
        )
        self.prefill_time = add(
            "request_prefill_seconds", "From first scheduled to the first token.", _DURATION
        )
        self.decode_time = add(
            "request_decode_seconds", "From the first token to the last.", _DURATION
        )
        self.total_time = add("request_duration_seconds", "From admission to the end.", _DURATION)
        self.prompt_size = add("request_prompt_tokens", "Prompt tokens per request.", _TOKENS)
        self.reply_size = add("request_generated_tokens", "Generated tokens per request.", _TOKENS)
        self.batch_size = add("batch_sequences", "Sequences in one step.", _BATCH)
        self.load_time = add(
            "model_load_seconds", "A load, without the download or the wait for room.", _LOAD
        )

    def _histogram(self, name: str, help_text: str, bounds: Sequence[float]) -> Histogram:
        histogram = Histogram(f"corral_{name}", help_text, bounds, self.model)
        self.histograms.append(histogram)
        return histogram

    def record_step(self, step: Step, now: float) -> None:
        if step.is_ahead:
            self.ahead_tokens += step.prefill_tokens
            self.device_seconds["ahead"] += step.prefill_seconds
            return
        self.prefill.add(step.prefill_tokens, step.prefill_seconds, now)
        self.decode.add(step.decode_tokens, step.decode_seconds, now)
        tier = "flex" if step.background else "default"
        self.device_seconds[tier] += step.prefill_seconds + step.decode_seconds
        self.overhead_seconds += step.overhead_seconds
        self.preemptions += step.preemptions
        for _ in range(step.passes if step.sequences else 0):
            self.batch_size.observe(step.sequences)
