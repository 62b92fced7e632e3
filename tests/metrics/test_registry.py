import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from app.core.devices import GpuReading
from app.core.events import Accepted, Delta, Failed, Finished, Scheduled, Step, Timings, Usage
from app.engine.speculation import draft_model, grammar, mtp, ngrams
from app.metrics.model_metrics import Histogram, Throughput
from app.metrics.registry import Metrics
from tests.fakes.pool import FakeDevices
from tests.pool.harness import metric, samples


def series(metrics):
    return {(sample.name, *sorted(sample.labels.items())) for sample in samples(metrics)}


def test_the_histogram_reads_the_same_as_the_librarys():
    model, bounds = 'a "quoted" \\ näme\n', (0.5, 1, 2.5)
    registry = prometheus_client.CollectorRegistry()
    theirs = prometheus_client.Histogram("h", "Help.", ["model"], buckets=bounds, registry=registry)
    ours = Histogram("h", "Help.", bounds, model)
    for value in (0, 0.5, 0.75, 2.5, 99):
        theirs.labels(model).observe(value)
        ours.observe(value)
        (parsed,) = text_string_to_metric_families(ours.header + ours.text())
        expected = next(
            text_string_to_metric_families(prometheus_client.generate_latest(registry).decode())
        )
        assert parsed == expected


@pytest.mark.parametrize("seconds", [0.002, 0.005, 0.008, 0.02, 0.12])
def test_a_gpus_times_fall_in_narrow_buckets(seconds):
    metrics = Metrics(["m"], {})
    meter = metrics.meter("m", None, admitted=0, now=0)
    meter.record(Accepted(0, 100), now=0)
    for now in (seconds, 2 * seconds):
        meter.record(Delta(0, 0, [], 1), now)
    timings = Timings(queue=seconds, prefill=seconds, decode=seconds)
    meter.record(Finished(0, Usage(generated_tokens=2), timings), now=seconds)

    buckets = {}
    for sample in samples(metrics):
        if sample.name.endswith("_seconds_bucket") and "model_load" not in sample.name:
            buckets.setdefault(sample.name, {})[float(sample.labels["le"])] = sample.value
    assert len(buckets) >= 6
    for name, counts in buckets.items():
        upper = min(edge for edge, count in counts.items() if count)
        lower = max((edge for edge in counts if edge < upper), default=0)
        # A quantile is drawn in the middle of its bucket.
        assert 0.6 <= (lower + upper) / 2 / seconds <= 1.5, name


def test_tokens_that_share_an_output_show_their_own_speed():
    metrics = Metrics(["m"], {})
    meter = metrics.meter("m", None, admitted=0, now=0)
    for now, tokens in (1, 1), (1.01, 4):
        meter.record(Delta(0, 0, [], tokens), now)

    assert metric(metrics, "inter_token_latency_seconds_sum") == pytest.approx(0.01)
    assert metric(metrics, "time_per_output_token_seconds_sum") == pytest.approx(0.0025)


def test_throughput_follows_the_latest_steps_and_falls_to_zero():
    speed = Throughput()
    assert speed.rate(now=0) == 0
    speed.add(10, 1.0, now=1)
    assert speed.rate(now=5) == 10
    for now in range(2, 30):
        speed.add(50, 1.0, now)
    assert speed.rate(now=30) == pytest.approx(50, rel=0.01)
    assert speed.rate(now=60) == 0


def test_a_requests_tokens_and_times():
    metrics = Metrics(["m"], {"alice": "alice"})
    meter = metrics.meter("m", "alice", admitted=10, now=12)
    meter.record(Accepted(0, 100), now=12)
    for now in (13, 13.5, 14.5):
        for choice in (0, 1):
            meter.record(Delta(0, choice, [], 1, stop="end_token" if now > 14 else None), now)
    usage = Usage(
        prompt_tokens=100, cached_tokens=60, generated_tokens=8, forced_tokens=3, drafted_tokens=5,
        accepted_draft_tokens=2,
    )  # fmt: skip
    meter.record(Finished(0, usage, Timings(queue=0.25, prefill=0.75, decode=1.5)), now=15)

    expected = {
        "prompt_tokens_total": 100,
        "cached_prompt_tokens_total": 60,
        "generated_tokens_total": 8,
        "forced_tokens_total": 3,
        "drafted_tokens_total": 5,
        "accepted_draft_tokens_total": 2,
        "time_to_first_token_seconds_sum": 3,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_sum": 1.5,
        "inter_token_latency_seconds_count": 2,
        "request_queue_seconds_sum": 2.25,
        "request_prefill_seconds_sum": 0.75,
        "request_decode_seconds_sum": 1.5,
        "request_duration_seconds_sum": 5,
        "request_prompt_tokens_sum": 100,
        "request_generated_tokens_sum": 8,
    }
    assert {name: metric(metrics, name) for name in expected} == expected
    assert metric(metrics, "finish_reasons_total", reason="end_token") == 2
    assert metric(metrics, "key_generated_tokens_total", key="alice") == 8
    assert metric(metrics, "key_generated_tokens_total", key="anonymous") == 0


def test_a_drafters_series_exist_before_its_first_draft():
    drafters = (
        draft_model.ModelDrafter, grammar.GrammarDrafter, ngrams.HistoryDrafter, mtp.MtpDrafter,
        ngrams.PromptLookupDrafter,
    )  # fmt: skip
    metrics = Metrics(["m"])
    before = series(metrics)
    drafts = dict.fromkeys(["padding", *(each.name for each in drafters)], (5, 2))
    metrics.meter("m", "", admitted=0, now=0).record(Finished(0, drafts=drafts), now=1)
    assert series(metrics) == before
    assert metric(metrics, "drafter_accepted_tokens_total", drafter="history") == 2


def test_a_new_drafter_is_counted_without_being_listed():
    metrics = Metrics(["m"])
    metrics.meter("m", "", admitted=0, now=0).record(Finished(0, drafts={"runs": (5, 2)}), now=1)
    assert metric(metrics, "drafter_drafted_tokens_total", drafter="runs") == 5


def test_the_queue_includes_the_wait_for_a_busy_worker_to_read_the_job():
    metrics = Metrics(["m"])
    meter = metrics.meter("m", "", admitted=0, now=1)
    meter.record(Scheduled(0, at=22, tokenize_seconds=0), now=23)
    meter.record(Finished(0, timings=Timings(queue=0.001)), now=24)
    assert metric(metrics, "request_queue_seconds_sum") == 22


def test_the_prefill_rate_stands_during_a_long_pass_and_is_zero_when_idle():
    prefill = Metrics(["m"]).models["m"].prefill
    prefill.add(510, 10.0, now=0)
    assert (prefill.rate(60, is_busy=True), prefill.rate(60)) == (51, 0)


def test_a_failed_request_counts_the_work_that_was_seen_and_no_duration():
    metrics = Metrics(["m"])
    meter = metrics.meter("m", "", admitted=0, now=0)
    for event in (Accepted(0, 9), Delta(0, 0, [], 2), Failed(0, "worker", "Died.")):
        meter.record(event, now=1)
    assert metric(metrics, "prompt_tokens_total") == 9
    assert metric(metrics, "generated_tokens_total") == 2
    assert metric(metrics, "requests_total", outcome="error") == 1
    assert metric(metrics, "request_duration_seconds_count") == 0


def test_a_shared_step_counts_once():
    metrics = Metrics(["m"])
    step = Step(
        prefill_tokens=64, prefill_seconds=0.5, decode_tokens=16, decode_seconds=0.25,
        sequences=17, preemptions=1, overhead_seconds=0.125,
    )  # fmt: skip
    metrics.models["m"].record_step(step, now=0)
    expected = {
        "prefill_tokens_total": 64,
        "prefill_seconds_total": 0.5,
        "decode_seconds_total": 0.25,
        "step_overhead_seconds_total": 0.125,
        "preemptions_total": 1,
        "batch_sequences_sum": 17,
    }
    assert {name: metric(metrics, name) for name in expected} == expected


def test_nothing_that_a_client_sends_makes_a_series():
    metrics = Metrics(["m"])
    before = series(metrics)
    metrics.rejected("made-up", "model_not_found")
    metrics.rejected("m", "made-up")
    metrics.rejected("m", None)
    metrics.meter("m", "made-up", 0, 0).record(Finished(0, Usage(prompt_tokens=1)), now=0)
    assert series(metrics) == before
    assert metric(metrics, "requests_rejected_total", model="", reason="not_found") == 1
    assert metric(metrics, "requests_rejected_total", model="m", reason="invalid") == 2


def test_a_gpu_series_exists_only_where_the_driver_gives_a_value():
    def gpu_values(*readings):
        metrics = Metrics([])
        metrics.watch(list, FakeDevices(readings))
        return {(s.name, s.labels["gpu"]): s.value for s in samples(metrics) if "gpu" in s.labels}

    assert gpu_values() == {}
    assert gpu_values(GpuReading("a", 1, 8, 0.5, 60, 200), GpuReading("b", 0, 4)) == {
        ("corral_vram_used_bytes", "a"): 1,
        ("corral_vram_total_bytes", "a"): 8,
        ("corral_gpu_utilization_ratio", "a"): 0.5,
        ("corral_gpu_temperature_celsius", "a"): 60,
        ("corral_gpu_power_watts", "a"): 200,
        ("corral_vram_used_bytes", "b"): 0,
        ("corral_vram_total_bytes", "b"): 4,
    }
