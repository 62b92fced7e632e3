"""What the listings say of models that have never been loaded, or downloaded."""

import json
import threading

import pytest

from app.hub.facts import checkpoint_facts
from app.hub.store import Hub
from tests.fakes.checkpoints import write_bert
from tests.fakes.hub import add_to_hf_cache, mock_hub
from tests.fakes.tiny_models import write_projector, write_tiny_model
from tests.pool.harness import until

FIELDS = ("task", "architecture", "quantization", "vision")


@pytest.fixture(autouse=True)
def patient_listings(monkeypatch):
    monkeypatch.setattr("app.pool.facts._PATIENCE_SECONDS", 100)


@pytest.fixture
def remote(live, monkeypatch, hf_cache):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with mock_hub() as hub:
        live.hub["endpoint"] = hub.url
        yield hub


async def statuses(live):
    return {each["id"]: each for each in (await live.http.get("/admin/models")).json()["data"]}


async def chat_models(live):
    listed = (await live.http.get("/page/chat-models")).json()
    return {each["id"]: each["is_certain"] for each in listed}


def tables(**sources):
    return {name: {"source": source} for name, source in sources.items()}


async def test_models_on_disk_are_described_from_their_headers(live, tmp_path):
    chat = write_tiny_model(tmp_path / "eyes" / "chat.gguf", tensors_per_part=12)
    write_projector(tmp_path / "eyes" / "mmproj.gguf")
    write_bert(tmp_path / "unconverted")
    rerank = write_tiny_model(tmp_path / "rerank.gguf", "reranker")
    (broken := tmp_path / "broken.gguf").write_text("<html>")
    models = tables(chat=chat, rerank=rerank, broken=broken, unconverted=tmp_path / "unconverted")
    await live.start(
        models=models | {"pooled": {"source": chat, "pooling": "mean", "projector": ""}}
    )
    found = await statuses(live)
    assert {name: [each[field] for field in FIELDS] for name, each in found.items()} == {
        "chat": ["generate", "llama", "F32", True],
        "pooled": ["embed", "llama", "F32", False],
        "rerank": ["rerank", "bert", "F32", False],
        "unconverted": ["embed", "bert", None, None],
        "broken": [None] * 4,
    }
    assert found["chat"]["size"] == sum(path.stat().st_size for path in chat.parent.iterdir())
    assert {each["state"] for each in found.values()} == {"unloaded"}
    assert await chat_models(live) == {"chat": True, "broken": False}
    write_tiny_model(broken, "bert")
    assert (await live.http.get("/v1/models/broken")).json()["task"] == "embed"


def test_an_unloaded_model_is_described_as_its_load_describes_it(tiny_model):
    from app.core.loading import ModelFiles
    from app.hub.facts import read_facts
    from app.llama import dry_run, library

    library.start()
    files = ModelFiles(str(tiny_model))
    facts, traits = read_facts(files), dry_run.inspect(files)
    assert facts.parameters == traits.parameters
    for name in ("architecture", "quantization", "trained_context", "vocabulary_size"):
        assert getattr(facts.header, name) == getattr(traits, name)


async def test_hub_models_are_described_once_and_not_downloaded(live, remote, tmp_path):
    rerank = write_tiny_model(tmp_path / "r.gguf", "reranker", width=256).read_bytes()
    write_bert(tmp_path / "bert")
    remote.publish("o/rerank", {"r-Q8_0.gguf": rerank})
    remote.publish("o/embed", tmp_path / "bert")
    await live.start(models=tables(rerank="o/rerank", embed="o/embed", absent="o/absent"))
    assert remote.requests == 0
    listed = (await live.http.get("/v1/models")).json()["data"]
    assert [each["task"] for each in listed] == ["rerank", "embed", None]
    assert remote.sent["r-Q8_0.gguf"] < 0.05 * len(rerank) and not remote.sent["model.safetensors"]

    requests = remote.requests
    assert await chat_models(live) == {"absent": False}
    assert (await statuses(live))["rerank"]["size"] == len(rerank)
    shown = (await live.post("/api/show", model="embed")).json()
    assert (shown["capabilities"], shown["details"]["family"]) == (["embedding"], "bert")
    assert (await live.state.pool.choose(None, "embed")).id == "embed"
    assert remote.requests == requests and not list((tmp_path / "cache").rglob("*.gguf"))


async def test_offline_only_hugging_faces_cache_is_asked(live, remote, hf_cache, tiny_model):
    remote.publish("o/far", {"m.gguf": tiny_model.read_bytes()})
    add_to_hf_cache(hf_cache, "o/near", "a" * 40, {"m.gguf": tiny_model.read_bytes()})
    live.hub["offline"] = True
    await live.start(models=tables(far="o/far", near="o/near"))
    assert await chat_models(live) == {"far": False, "near": True}
    assert remote.requests == 0


async def test_a_listing_does_not_wait_for_a_slow_hub(live, remote, monkeypatch, tmp_path):
    write_bert(tmp_path / "bert")
    answers, asked = threading.Event(), []

    def remote_facts(_, source, cancelled):
        asked.append(source)
        answers.wait(100)
        return checkpoint_facts(tmp_path / "bert", source)

    monkeypatch.setattr(Hub, "remote_facts", remote_facts)
    monkeypatch.setattr("app.pool.facts._PATIENCE_SECONDS", 0.2)
    await live.start(models=tables(slow="o/slow"))
    while not asked:
        assert (await statuses(live))["slow"]["task"] is None
    assert await chat_models(live) == {"slow": False}
    answers.set()
    await until(lambda: live.state.pool.status("slow").task == "embed")
    assert asked == ["o/slow"]


@pytest.mark.parametrize(
    ("name", "architecture", "modules", "causal", "ranks"),
    [
        ("Qwen3-8B", "Qwen3ForCausalLM", [], True, False),
        ("Qwen3-Embedding-4B", "Qwen3ForCausalLM", ["Transformer", "Pooling"], False, False),
        ("Qwen3-Reranker-4B", "Qwen3ForCausalLM", [], True, True),
        ("bge-reranker", "XLMRobertaForSequenceClassification", [], False, True),
    ],
)
def test_the_task_of_safetensors(tmp_path, name, architecture, modules, causal, ranks):
    config = {"architectures": [architecture], "model_type": architecture[:5].lower()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "modules.json").write_text(json.dumps([{"type": each} for each in modules]))
    header = checkpoint_facts(tmp_path, f"o/{name}").header
    assert (header.causal, header.has_rank_head) == (causal, ranks)
