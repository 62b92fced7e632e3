"""What a model's own files say, with real workers."""

from pathlib import Path

import gguf
import pytest

from app.config.load import DEFAULT_SOURCES
from tests.api.wire import CHAT, post, refusal, user
from tests.e2e.server import serve
from tests.fakes.ollama_store import add_model
from tests.fakes.tiny_models import write_lora, write_tiny_model

EMBEDDINGS = "/v1/embeddings"


def recommend(writer):
    writer.add_sampling_top_k(1)
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_p(7.0)
    writer.add_sampling_sequence("top_k;temperature")


def write_header(path, architecture, **flags):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in flags.items():
        writer.add_bool(f"{architecture}.{key}", value)
    if architecture == "clip":
        writer.add_string("clip.projector_type", "ultravox")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    tuned = write_tiny_model(folder / "tuned/tuned.gguf", describe=recommend)
    tuned.with_name("generation_config.json").write_text('{"temperature": 1.5}')
    write_header(tuned.with_name("mmproj-F16.gguf"), "clip", has_audio_encoder=True)
    store, bare = folder / "store", write_tiny_model(folder / "bare.gguf", chat_template=None)
    lora = write_lora(folder / "lora.gguf")
    add_model(store, "go:1", bare, template="{{ .System }}", adapter=lora, params={"num_ctx": 256})
    add_model(store, "own:1", write_header(folder / "own.gguf", "ollama-only"))
    e5 = write_tiny_model(folder / "e5.gguf", "bert", name="Multilingual E5 Small")
    default = write_tiny_model(folder / "default.gguf", name=Path(DEFAULT_SOURCES[0]).name)
    models = {
        "tuned": tuned,
        "default": default,
        "warmer": {"source": default, "defaults": {"temperature": 0.9}},
        "go": f"{store}:go:1",
        "own": f"{store}:own:1",
        "e5": {"source": e5, "native_token_ids": True},
        "named": {"source": e5, "prompts": {"query": "find ", "code": "code "}},
    }
    with serve(models) as server:
        yield server


def text(server, model, **fields):
    reply = post(server, "/v1/completions", model=model, prompt="hello", max_tokens=12, **fields)
    return reply["choices"][0]["text"]


def test_the_files_sampling_is_shown_before_a_load_and_used(server):
    shown = server.http.get("/v1/models/tuned").json()
    assert shown["state"] == "unloaded"
    order = shown["defaults"].pop("samplers")
    assert order[-2:] == ["top_k", "temperature"]
    assert "min_p" in order
    assert shown["defaults"] == {"top_k": 1, "temperature": 1.5}
    greedy = text(server, "tuned", temperature=0)
    assert text(server, "tuned", seed=1) == greedy
    assert text(server, "tuned", seed=1, top_k=0, temperature=50) != greedy
    assert "default top_p = 7" in server.log


def test_the_default_model_samples_as_its_card_says_unless_told_otherwise(server):
    shown = {
        m: server.http.get(f"/v1/models/{m}").json()["defaults"] for m in ("default", "warmer")
    }
    assert shown["default"] == {"temperature": 0.2, "top_p": 0.9}
    assert shown["warmer"] == {"temperature": 0.9, "top_p": 0.9}
    unset = text(server, "default", seed=1)
    assert unset == text(server, "default", seed=1, temperature=0.2, top_p=0.9)
    assert unset != text(server, "default", seed=1, temperature=1, top_p=1)


def test_a_model_whose_projector_only_hears_takes_text(server):
    post(server, CHAT, model="tuned", messages=user("Hi"), max_tokens=1)
    status = server.model("tuned")
    assert status["vision"] is False
    assert any("has no vision encoder" in warning for warning in status["warnings"])


def test_an_ollama_model_with_only_a_go_template_completes_with_its_adapter(server):
    assert "chat_template_file" in refusal(server, CHAT, model="go", messages=user("Hi"))["message"]
    assert "only Ollama's Go template" in server.log
    assert text(server, "go", temperature=0) != text(server, "tuned", temperature=0)
    assert server.model("go")["context"] == 256


def test_an_architecture_of_ollamas_own_says_what_to_do(server):
    reply = server.http.post(CHAT, json={"model": "own", "messages": user("Hi")})
    assert "ollama-only" in reply.text
    assert "Serve a GGUF build" in reply.text


@pytest.mark.parametrize(
    ("model", "fields", "prefix"),
    [
        ("e5", {"input_type": "search_query"}, "query: "),
        ("e5", {"input_type": "search_document"}, "passage: "),
        ("e5", {"prompt_name": "document"}, "passage: "),
        ("named", {"input_type": "search_query", "prompt_name": "code"}, "code "),
        ("named", {"input_type": "search_document"}, ""),
    ],
)
def test_an_embedding_gets_the_prefix_that_it_asks_for(server, model, fields, prefix):
    def embed(text, **fields):
        return post(server, EMBEDDINGS, model=model, input=text, **fields)["data"][0]["embedding"]

    assert embed("pear", **fields) == embed(f"{prefix}pear")
    assert embed("pear", **fields) != embed("pear") or not prefix


def test_a_prefix_that_cannot_be_added_is_refused(server):
    error = refusal(server, EMBEDDINGS, model="named", input="a", prompt_name="passages")
    assert (error["param"], "query, code" in error["message"]) == ("prompt_name", True)
    error = refusal(server, EMBEDDINGS, model="e5", input=[7, 8], input_type="query")
    assert error["param"] == "input_type"
