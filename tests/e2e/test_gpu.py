"""The main job on a GPU, with trained models."""

import asyncio
import re

import numpy as np
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from app.config.settings import HubSettings, PoolSettings
from app.hub.store import Hub
from app.pool.hardware.devices import Devices
from tests import real_models
from tests.e2e.server import serve
from tests.models.prompts import WEATHER

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    devices = Devices(PoolSettings())
    asyncio.run(devices.discover())
    if not (gpus := [device.name for device in devices.list() if device.is_gpu]):
        pytest.skip("Needs a GPU")
    return gpus[0]


@pytest.fixture(scope="module")
def server(gpu):
    chat, embed = real_models.chat_model().model, real_models.embedding_model().model
    # A software device would take minutes over the warm-up of a default batch.
    short = {"devices": [gpu], "batch_size": 64}
    models = {
        "chat": {"source": chat, **short},
        "embed": {"source": embed, **short},
        "embed-on-cpu": {"source": embed, "devices": []},
    }
    with serve(models) as server:
        yield server


def assert_wholly_on(gpu, server, name):
    state = server.model(name)
    assert (state["devices"], state["gpu_layers"]) == ([gpu], state["layers"])
    assert not state["warnings"]


def test_a_streamed_chat(gpu, server):
    *chunks, last = server.openai.chat.completions.create(
        model="chat",
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        max_tokens=10,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert last.usage.prompt_tokens > 20 and 0 < last.usage.completion_tokens <= 10
    assert_wholly_on(gpu, server, "chat")
    for series in ("prefill_tokens_total", "generated_tokens_total", "decode_tokens_per_second"):
        assert server.metric(f"corral_{series}", model="chat") > 0
    weights = server.metric("corral_model_memory_bytes", model="chat", device=gpu, kind="weights")
    used, total = (
        server.metric(f"corral_vram_{part}_bytes", gpu=gpu) for part in ("used", "total")
    )
    assert 0 < weights < used <= total


def test_a_streamed_tool_call_and_its_answer(gpu):
    if not Hub(HubSettings()).is_local(real_models.GRANITE):
        pytest.skip("Needs Granite, which `make test-models` converts")
    messages = [{"role": "user", "content": "Get the weather for Oslo."}]
    table = {"source": real_models.tool_model().model, "devices": [gpu], "batch_size": 64}
    with serve({"tools": table}) as server:

        def reply():
            fields = {"tools": WEATHER, "temperature": 0, "stream_options": {"include_usage": True}}
            state = ChatCompletionStreamState()
            for chunk in server.openai.chat.completions.create(
                model="tools", messages=messages, max_tokens=48, stream=True, **fields
            ):
                state.handle_chunk(chunk)
            return state.get_final_completion()

        first = reply()
        [call] = first.choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Oslo"}')
        messages.append({"role": "assistant", "tool_calls": [call.model_dump()]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "17 degrees"})
        second = reply()
        assert second.choices[0].finish_reason == "stop"
        assert "17" in second.choices[0].message.content
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens > 100
        assert_wholly_on(gpu, server, "tools")
        written = first.usage.completion_tokens + second.usage.completion_tokens
        assert server.metric("corral_generated_tokens_total", model="tools") == written


def test_a_completion(server):
    body = {"model": "chat", "prompt": "One, two, three, four,", "max_tokens": 2, "temperature": 0}
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    assert reply["choices"][0]["text"] == " five,"
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (8, 2)


def test_embeddings_agree_with_the_cpus(gpu, server):
    texts = ["A cat sat on the mat.", "Interest rates rose."]
    replies = [
        server.openai.embeddings.create(model=name, input=texts, encoding_format="float")
        for name in ("embed", "embed-on-cpu")
    ]
    ours, theirs = (np.array([each.embedding for each in reply.data]) for reply in replies)
    assert np.diag(ours @ theirs.T) == pytest.approx(1, abs=1e-3)
    assert replies[0].usage.prompt_tokens == 15
    assert_wholly_on(gpu, server, "embed")


def test_a_load_warns_of_nothing(server):
    server.http.post("/admin/models/load", json={"model": "chat"}).raise_for_status()
    assert "Loaded chat" in server.log
    assert not re.findall(r"^.*(?:WARNING|K/V rows).*$", server.log, re.MULTILINE)
