from pathlib import Path

import pytest

from tests.fakes.ollama_store import add_model, blob_of
from tests.fakes.pool import jobs_of, write_script


@pytest.fixture
def weights(tmp_path):
    return Path(write_script(tmp_path / "weights"))


async def prompt_of(live, model, *messages):
    messages = [{"role": role, "content": text} for role, text in messages]
    reply = await live.post("/apply-template", model=model, messages=messages)
    return reply.json()["prompt"].replace("<|im_start|>", "").replace("<|im_end|>\n", "|")


async def test_models_come_change_and_go(live, tmp_path, weights, caplog):
    store = tmp_path / "store"
    add_model(store, "a:latest", weights, system="Old.")
    add_model(store, "broken:1", "gone")
    blob_of(store, "gone").unlink()
    await live.start(store)
    assert "broken:1 cannot be served" in caplog.text
    assert str(blob_of(store, "gone")) in (await live.complete("broken:1")).text
    assert "Old." in await prompt_of(live, "a", ("user", "Hi"))
    add_model(store, "a:latest", weights, system="Newer.", params={"top_k": 3})
    assert "Newer." in await prompt_of(live, "a:latest", ("user", "Hi"))
    manifest = add_model(store, "b:latest", weights)
    assert (await live.complete("b")).is_success
    add_model(store, "c:1", weights).write_text("{")
    assert await live.listed() == ["a:latest", "broken:1", "b:latest"]
    manifest.unlink()
    assert (await live.complete("b")).status_code == 404
    assert caplog.text.count("c/1 is damaged") == 1


async def test_a_request_overrides_the_config_which_overrides_the_model(live, tmp_path, weights):
    store = tmp_path / "store"
    params = {"temperature": 0.1, "top_k": 2, "min_p": 0.3, "num_predict": 2, "stop": ["END"]}
    examples = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    add_model(store, "a:1", weights, params=params, system="Own.", messages=examples)
    await live.start(store, models={"a:1": {"source": f"{store}:a:1", "defaults": {"top_k": 5}}})
    assert (await live.http.get("/v1/models/a:1")).json()["defaults"] == {
        "temperature": 0.1, "top_k": 5, "top_p": 0.9, "min_p": 0.3, "max_tokens": 2, "stop": ["END"]
    }  # fmt: skip
    await live.post("/v1/completions", model="a:1", prompt="hi", temperature=0.5)
    await live.post("/v1/completions", model="a:1", prompt="hi", stop="X", max_tokens=9)
    first, second = jobs_of(blob_of(store, weights))
    assert (first.sampling.temperature, first.sampling.top_k, first.sampling.min_p) == (0.5, 5, 0.3)
    assert (first.stopping.strings, first.stopping.max_tokens) == (("END",), 2)
    assert (second.stopping.strings, second.stopping.max_tokens) == (("X",), 9)
    rest = "|user\nQ|assistant\nA|user\nHi|assistant\n"
    assert await prompt_of(live, "a:1", ("user", "Hi")) == f"system\nOwn.{rest}"
    assert (
        await prompt_of(live, "a:1", ("system", "Mine."), ("user", "Hi")) == f"system\nMine.{rest}"
    )
