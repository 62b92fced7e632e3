"""The names of the counters and gauges, and where each one's value comes from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import cast, get_args

import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from app import __version__
from app.core.devices import BuildInfo, GpuReading
from app.core.status import ModelStatus, State
from app.metrics.model_metrics import ModelMetrics, TokenCounts

# A sample's label values, then its value. None leaves the series out.
Row = tuple[Sequence[str], float | None]
Counts = Iterable[tuple[str, float]]


def family(name: str, help_text: str, labels: Sequence[str], rows: Iterable[Row]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    made = kind(f"corral_{name}", help_text, labels=labels)
    for values, value in rows:
        if value is not None:
            made.add_metric(values, value)
    return made


def as_text(families: Iterable[Metric]) -> bytes:
    return generate_latest(cast(Collector, SimpleNamespace(collect=lambda: families)))


def _share(cells: int, capacity: int | None) -> float:
    return cells / capacity if capacity else 0.0


def _memory_rows(status: ModelStatus) -> Iterable[Row]:
    sizes = {("CPU", kind): 0 for kind in ("weights", "kv_cache", "compute")}
    return (sizes | {(use.device, use.kind): use.bytes for use in status.memory}).items()


# fmt: off
_MODEL_COUNTERS: tuple[tuple[str, str, Callable[[ModelMetrics], float]], ...] = (
    ("prompt_tokens_total", "Prompt tokens, cached ones included.", lambda m: m.tokens.prompt),
    ("cached_prompt_tokens_total", "Prompt tokens found in a cache.", lambda m: m.tokens.cached),
    ("generated_tokens_total", "Tokens in replies.", lambda m: m.tokens.generated),
    ("forced_tokens_total", "Reply tokens written by a grammar.", lambda m: m.forced_tokens),
    ("drafted_tokens_total", "Tokens proposed by speculation.", lambda m: m.drafted_tokens),
    ("accepted_draft_tokens_total", "Drafted tokens kept.", lambda m: m.accepted_draft_tokens),
    ("prefill_tokens_total", "Prompt tokens computed.", lambda m: m.prefill.total_tokens),
    ("ahead_prefilled_tokens_total", "Tokens prefilled while users read.",
     lambda m: m.ahead_tokens),
    ("ahead_used_tokens_total", "Tokens prefilled ahead that a request then used.",
     lambda m: m.used_ahead_tokens),
    ("prefill_seconds_total", "Step time spent on prompts.", lambda m: m.prefill.total_seconds),
    ("decode_seconds_total", "Step time spent on replies.", lambda m: m.decode.total_seconds),
    ("step_overhead_seconds_total", "Step time outside llama.cpp.", lambda m: m.overhead_seconds),
    ("preemptions_total", "Sequences paused for want of KV cells.", lambda m: m.preemptions),
    ("model_loads_total", "Loads that succeeded.", lambda m: m.loads),
    ("model_load_failures_total", "Loads that failed.", lambda m: m.load_failures),
    ("model_swaps_total", "Loads that evicted another model.", lambda m: m.swaps),
    ("model_swap_seconds_total", "Time from those evictions to ready.", lambda m: m.swap_seconds),
    ("worker_crashes_total", "Workers that crashed, were killed or hung.", lambda m: m.crashes),
)
_MODEL_BREAKDOWNS: tuple[tuple[str, str, str, Callable[[ModelMetrics], Counts]], ...] = (
    ("requests_total", "Admitted requests that ended.", "outcome", lambda m: m.outcomes.items()),
    ("finish_reasons_total", "Choices that ended.", "reason", lambda m: m.finish_reasons.items()),
    ("device_seconds_total", "Step time: people's (default), background (flex) or ahead.", "tier",
     lambda m: m.device_seconds.items()),
    ("model_evictions_total", "Times unloaded.", "reason", lambda m: m.evictions.items()),
    ("prompt_cache_missed_tokens_total", "Prompt tokens prefilled after a cache miss.", "cause",
     lambda m: m.missed_tokens.items()),
    ("drafter_drafted_tokens_total", "Tokens proposed, by drafter.", "drafter",
     lambda m: m.drafted_by.items()),
    ("drafter_accepted_tokens_total", "Drafted tokens kept, by drafter.", "drafter",
     lambda m: m.accepted_from.items()),
)
_MODEL_GAUGES: tuple[tuple[str, str, Callable[[ModelStatus], float]], ...] = (
    ("prefill_tokens_per_second", "Recent prompt speed.", lambda s: s.prefill_tokens_per_second),
    ("decode_tokens_per_second", "Recent reply speed.", lambda s: s.decode_tokens_per_second),
    ("requests_running", "Requests being computed.", lambda s: s.running),
    ("requests_waiting", "Requests waiting for the model or for KV cells, background work apart.",
     lambda s: s.waiting),
    ("requests_deferred", "Background requests waiting for their turn.", lambda s: s.deferred),
    ("kv_cache_usage_ratio", "Share of KV cells held by running requests.",
     lambda s: _share(s.active_cells, s.cache_tokens)),
    ("kv_cache_filled_ratio", "Share of KV cells in use, idle prefixes included.",
     lambda s: _share(s.used_cells, s.cache_tokens)),
    ("model_layers", "Layers in the model; 0 until its first load.", lambda s: s.layers or 0),
    ("model_gpu_layers", "Layers offloaded to GPUs.", lambda s: s.gpu_layers),
    ("model_degraded", "1 if it offloads less or shrank to fit.", lambda s: s.degraded),
)
_LABELLED_GAUGES: tuple[tuple[str, str, list[str], Callable[[ModelStatus], Iterable[Row]]], ...] = (
    ("model_state", "1 for the state that the model is in.", ["state"],
     lambda s: [([state], s.state == state) for state in get_args(State)]),
    ("model_info", "A loaded model, and the backend that really runs it.",
     ["backend", "architecture", "quantization"],
     lambda s: [([s.backend, s.architecture or "", s.quantization or ""], 1)] if s.backend else []),
    ("model_memory_bytes", "Memory that llama.cpp allocated for the model.", ["device", "kind"],
     _memory_rows),
    ("model_runtime_memory_bytes",
     "GPU memory that the model's load took beyond llama.cpp's buffers.", ["device"],
     lambda s: [([use.device], use.bytes) for use in s.runtime_memory]),
)
_GPU_GAUGES: tuple[tuple[str, str, Callable[[GpuReading], float | None]], ...] = (
    ("vram_used_bytes", "GPU memory in use, by any process.", lambda g: g.used),
    ("vram_total_bytes", "GPU memory.", lambda g: g.total),
    ("gpu_utilization_ratio", "Share of time that the GPU was busy.", lambda g: g.utilization),
    ("gpu_temperature_celsius", "GPU temperature.", lambda g: g.temperature),
    ("gpu_power_watts", "GPU power draw.", lambda g: g.power),
)
_KEY_COUNTERS: tuple[tuple[str, str, Callable[[TokenCounts], float]], ...] = (
    ("key_prompt_tokens_total", "Prompt tokens by API key.", lambda t: t.prompt),
    ("key_cached_prompt_tokens_total", "Cached prompt tokens by API key.", lambda t: t.cached),
    ("key_generated_tokens_total", "Generated tokens by API key.", lambda t: t.generated),
)
# fmt: on


def model_counters(models: Sequence[ModelMetrics]) -> Iterator[Metric]:
    for name, help_text, read in _MODEL_COUNTERS:
        yield family(name, help_text, ["model"], (([m.model], read(m)) for m in models))
    for name, help_text, label, counts in _MODEL_BREAKDOWNS:
        rows = (([m.model, value], count) for m in models for value, count in counts(m))
        yield family(name, help_text, ["model", label], rows)


def key_counters(keys: Mapping[str, TokenCounts]) -> Iterator[Metric]:
    for name, help_text, read in _KEY_COUNTERS:
        yield family(name, help_text, ["key"], (([key], read(keys[key])) for key in keys))


def key_model_counters(pairs: Mapping[tuple[str, str], TokenCounts]) -> Iterator[Metric]:
    for name, help_text, read in _KEY_COUNTERS:
        name, help_text = name.replace("key_", "key_model_"), help_text.replace(".", " and model.")
        yield family(name, help_text, ["key", "model"], ((p, read(pairs[p])) for p in pairs))


def rejections(counts: Mapping[tuple[str, str], int]) -> Metric:
    help_text = "Requests refused before they reached a worker."
    return family("requests_rejected_total", help_text, ["model", "reason"], counts.items())


def model_gauges(statuses: Sequence[ModelStatus]) -> Iterator[Metric]:
    for name, help_text, read in _MODEL_GAUGES:
        yield family(name, help_text, ["model"], (([s.id], read(s)) for s in statuses))
    for name, help_text, labels, series in _LABELLED_GAUGES:
        rows = (([s.id, *values], value) for s in statuses for values, value in series(s))
        yield family(name, help_text, ["model", *labels], rows)


def worker_usage(statuses: Sequence[ModelStatus]) -> Iterator[Metric]:
    usage = {status.id: _process_usage(status.pid) for status in statuses}
    cpu = (([model], seconds) for model, (seconds, _) in usage.items())
    memory = (([model], size) for model, (_, size) in usage.items())
    yield family("worker_cpu_seconds_total", "CPU time of the current worker.", ["model"], cpu)
    yield family("worker_resident_memory_bytes", "The worker's resident set.", ["model"], memory)


def _process_usage(pid: int | None) -> tuple[float, int]:
    if pid is not None:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            return times.user + times.system, process.memory_info().rss
    return 0.0, 0


def pool_gauges(statuses: Sequence[ModelStatus]) -> Iterator[Metric]:
    """Total the pool without labels, because a router reads one series and does not sum."""
    fullest = max((_share(s.active_cells, s.cache_tokens) for s in statuses), default=0.0)
    for name, help_text, value in (
        ("requests_running", "Requests being computed.", sum(s.running for s in statuses)),
        ("requests_waiting", "Requests waiting.", sum(s.waiting for s in statuses)),
        ("kv_cache_usage_ratio", "KV use of the fullest model.", fullest),
    ):
        yield family(f"pool_{name}", help_text, [], [([], value)])


def gpu_gauges(readings: Sequence[GpuReading]) -> Iterator[Metric]:
    for name, help_text, read in _GPU_GAUGES:
        made = family(name, help_text, ["gpu"], (([gpu.name], read(gpu)) for gpu in readings))
        if made.samples:
            yield made


def build_info(build: BuildInfo | None) -> Metric:
    """The series appears once the devices are discovered, so that its labels never change."""
    rows = [([__version__, build.llama_cpp, ",".join(build.backends)], 1)] if build else []
    return family("build_info", "Versions in use.", ["version", "llama_cpp", "backends"], rows)
