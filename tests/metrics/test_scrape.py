import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from app.core.devices import GpuReading
from app.core.jobs import Load, Tokenize
from tests.fakes.pool import FakeDevices
from tests.pool.harness import generate, running, samples


async def test_series_exist_from_the_start_and_a_scrape_loads_nothing(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        before = {(s.name, *s.labels.values()) for s in samples(h.metrics)}
        assert h.metric("model_state", state="unloaded") == 1
        assert not h.commands("a", Load)
        await h.ask("a")
        after = {(s.name, *s.labels.values()) for s in samples(h.metrics)}
    assert after - before == {("corral_model_info", "scripted", "CPU", "a", "F16")}


async def test_gauges_follow_the_pool(tmp_path):
    models = {"a": {"context": 100}, "b": {"script": {"load": "gate"}}}
    async with running(tmp_path, models) as h:
        await h.ask("a")
        requests = [await h.occupy("a"), await h.enqueue("b"), await h.enqueue("b")]
        assert h.metric("requests_running", model="a") == h.metric("pool_requests_running") == 1
        assert h.metric("requests_waiting", model="b") == h.metric("pool_requests_waiting") == 2
        assert 0.04 <= h.metric("pool_kv_cache_usage_ratio") <= 0.07
        assert round(h.metric("prefill_tokens_per_second", model="a")) == 1000
        assert round(h.metric("decode_tokens_per_second", model="a")) == 100
        assert h.metric("model_memory_bytes", model="a", kind="weights") == 1000
        assert h.metric("worker_resident_memory_bytes", model="a") > 2**20
        for request in requests:
            request.cancel()
        await h.pool.unload("a")
        assert h.metric("model_memory_bytes", model="a", kind="weights") == 0
        assert h.metric("pool_kv_cache_usage_ratio") == h.metric("pool_requests_waiting") == 0


async def test_tokenising_is_not_counted_as_inference(tmp_path):
    async with running(tmp_path, {"a": {}}) as h, h.lease("a") as lease:
        async with lease.run(Tokenize(generate().prompt)) as events:
            assert len([event async for event in events]) == 2
        assert h.metric("requests_total", outcome="success") == 0


async def test_a_scrape_or_the_manual_explains_every_metric(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        always = explained(h.metrics)
        h.metrics.watch(h.pool.statuses, FakeDevices([GpuReading("gpu", 1, 2, 0.5, 60, 200)]))
        exported = explained(h.metrics)
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    named = set(re.findall(r"corral_\w+", manual))
    assert all(exported.values())
    # A machine with no GPU shows no help for the GPU's metrics.
    assert exported.keys() - always.keys() <= named <= exported.keys()


def explained(metrics):
    families = text_string_to_metric_families(metrics.render().decode())
    return {f.name + "_total" * (f.type == "counter"): f.documentation for f in families}
