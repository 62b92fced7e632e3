"""Two tiny models on real workers, in a pool with a place for one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.server import serve

TALE = [{"role": "user", "content": "Write a long tale."}]


@pytest.fixture(scope="module")
def server(tiny_model):
    model = {"source": tiny_model, "context": 1024, "cache_tokens": 1024}
    with serve({"a": model, "b": model}, pool={"max_models": 1}) as server:
        yield server


def chat(server, model, max_tokens, messages=TALE, **options):
    return server.openai.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=max_tokens,
        extra_body={"ignore_eos": True},
        **options,
    )


def test_requests_that_fit_alone_all_finish_and_are_counted_exactly(server):
    names = ["prompt_tokens", "cached_prompt_tokens", "generated_tokens"]
    before = [server.metric(f"corral_{name}_total") for name in names]
    with ThreadPoolExecutor() as threads:
        usages = [reply.usage for reply in threads.map(lambda _: chat(server, "a", 700), range(4))]
    assert [usage.completion_tokens for usage in usages] == [700] * 4
    after = [server.metric(f"corral_{name}_total") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [
        sum(usage.prompt_tokens for usage in usages),
        sum(usage.prompt_tokens_details.cached_tokens for usage in usages),
        2800,
    ]
    assert server.metric("corral_model_memory_bytes", model="a", kind="kv_cache") > 0


def test_a_model_is_not_evicted_from_under_a_request_that_waits_for_it(server):
    server.http.post("/admin/models/unload", json={"model": "a"}).raise_for_status()
    loads = server.metric("corral_model_loads_total", model="a")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(chat, server, "a", 20)
        server.wait_until(lambda: server.model("a")["state"] != "unloaded")
        assert chat(server, "b", 20).usage.completion_tokens == 20
        assert first.result().usage.completion_tokens == 20
    assert server.metric("corral_model_loads_total", model="a") == loads + 1


def test_a_model_is_not_evicted_from_under_a_stream(server):
    with chat(server, "a", 900, stream=True) as stream, ThreadPoolExecutor() as threads:
        next(stream)
        other = threads.submit(chat, server, "b", 5)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert other.result().usage.completion_tokens == 5
    assert [server.model(name)["state"] for name in "ab"] == ["unloaded", "ready"]


def test_a_conversation_outlives_its_models_eviction(server):
    messages = [{"role": "user", "content": "remember this. " * 50}]
    first = chat(server, "a", 8, messages, temperature=0)
    chat(server, "b", 1)
    again = chat(server, "a", 8, messages, temperature=0)
    assert again.usage.prompt_tokens_details.cached_tokens > 700
    assert again.choices[0].message.content == first.choices[0].message.content


def test_a_killed_worker_fails_its_stream_and_the_next_request_starts_another(server):
    chat(server, "a", 1)
    pid = server.model("a")["pid"]
    with chat(server, "a", 900, stream=True, n=32) as stream:
        next(stream)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="SIGKILL"):
            list(stream)
    assert chat(server, "a", 3).usage.completion_tokens == 3
    assert server.model("a")["pid"] != pid


def test_devices(server):
    listing = server.http.get("/admin/devices").raise_for_status().json()
    cpu = next(device for device in listing["data"] if device["name"] == "CPU")
    assert 0 < cpu["free_bytes"] <= cpu["total_bytes"]
    assert server.metric("corral_build_info", llama_cpp=listing["build"]["llama_cpp"]) == 1
