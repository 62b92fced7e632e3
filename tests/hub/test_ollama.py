import re
import shutil
from pathlib import Path

import pytest

from app.core.errors import SourceError
from app.hub.configs import read_defaults
from app.hub.sources import expand
from tests.fakes.ollama_store import add_model, blob_of, link_name, snapshot

NAMES = ["hf.co/acme/M-GGUF:Q4_K_M", "acme/tuned:v1", "chat:8b", "chat:latest"]


@pytest.fixture
def store(tmp_path):
    store = tmp_path / ".ollama" / "models"
    for name in NAMES:
        add_model(store, name, f"weights of {name}")
    return store


def test_models_have_the_names_that_ollama_lists(store, hub):
    (store / "manifests/registry.ollama.ai/library/chat/.DS_Store").touch()
    found = expand(str(store.parent))
    assert found == expand(str(store))
    weights = {name: Path(hub.fetch(source).model).read_text() for name, source in found.items()}
    assert weights == {name: f"weights of {name}" for name in NAMES}


@pytest.mark.parametrize(("typed", "name"), [("Chat", "chat:latest"), *((n, n) for n in NAMES)])
def test_one_model_can_be_named(store, hub, typed, name):
    source = f"{store.parent}:{typed}"
    assert list(expand(source)) == [name]
    assert hub.fetch(source).model == str(blob_of(store, f"weights of {name}"))


def test_a_wrong_name_or_place_gets_advice(store, hub, tmp_path):
    with pytest.raises(SourceError, match=r"has no chat:7b. Did you mean chat:8b"):
        hub.fetch(f"{store}:chat:7b")
    with pytest.raises(SourceError, match=r"holds several models. Name one"):
        hub.fetch(str(store))
    elsewhere = tmp_path / "home" / ".ollama"
    with pytest.raises(SourceError, match=r"There is no file.*OLLAMA_MODELS"):
        expand(str(elsewhere))
    elsewhere.mkdir(parents=True)
    with pytest.raises(SourceError, match=r"holds none of Ollama's models.*OLLAMA_MODELS"):
        expand(str(elsewhere))


def test_a_model_keeps_its_layers(store, hub):
    params = {"temperature": 0.2, "stop": ["END"], "num_ctx": 512, "num_predict": -1, "num_gpu": 9}
    manifest = add_model(
        store, "full:1", "weights", projector="eyes", adapter="lora", system="Be brief.",
        params=params, messages=[{"role": "user", "content": "Hi"}], template="{{ .Prompt }}",
    )  # fmt: skip
    files = hub.fetch(str(manifest))
    assert [Path(p).read_text() for p in (files.projector, *files.adapters)] == ["eyes", "lora"]
    defaults = read_defaults(files)
    assert defaults.sampling == {"temperature": 0.2, "top_k": 40, "top_p": 0.9}
    assert (defaults.stop, defaults.context, defaults.max_tokens) == (("END",), 512, None)
    assert (defaults.system, defaults.messages) == ("Be brief.", (("user", "Hi"),))
    assert not defaults.has_go_template


@pytest.mark.parametrize("layer", ["weights", "Be brief.", {"top_k": 1}])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("x")])
def test_a_missing_or_short_blob_is_named(store, hub, layer, damage):
    manifest = add_model(store, "m:1", "weights", system="Be brief.", params={"top_k": 1})
    damage(blob := blob_of(store, layer))
    with pytest.raises(SourceError, match=f"{re.escape(str(blob))}.*`ollama pull m:1`"):
        hub.fetch(str(manifest))


@pytest.mark.parametrize(
    "text", ["", "[]", '{"config": {"mediaType": "", "digest": "../../x", "size": 1}}']
)
def test_a_damaged_manifest_is_named(store, hub, text):
    (manifest := add_model(store, "m:1", "weights")).write_text(text)
    with pytest.raises(SourceError, match=f"{re.escape(str(manifest))} is damaged"):
        hub.fetch(expand(str(store))["m:1"])


def test_models_without_a_gguf_say_what_to_do(store, hub):
    cloud = add_model(store, "big:cloud", None, config={"remote_host": "https://example.com"})
    with pytest.raises(SourceError, match=r"runs at https://example.com"):
        hub.fetch(str(cloud))
    with pytest.raises(SourceError, match=r"not stored as one GGUF file.*GGUF build"):
        hub.fetch(str(add_model(store, "mlx:1", None, tensor="safetensors")))


def test_a_newer_store_serves_llama_cpps_copy_under_the_real_name(store, hub):
    own = add_model(store, "new:8b", "for Ollama's engine").read_text()
    converted = add_model(store, f"llamacpp:{'a' * 64}", "for llama.cpp").read_text()
    link_name(store, "new:8b", {"mlx": None, "ggml": own, "llamacpp": converted})
    link_name(store, "plain:1", converted)
    link_name(store, "unconverted:1", {"llamacpp": None, "ggml": own})
    # An older Ollama has deleted its blob, so the name in the old layout holds.
    link_name(store, "chat:8b", "gone").resolve().unlink()
    before, found = snapshot(store / "blobs"), expand(str(store))
    weights = {name: Path(hub.fetch(source).model).read_text() for name, source in found.items()}
    assert weights == {
        **{name: f"weights of {name}" for name in NAMES},
        "new:8b": "for llama.cpp",
        "plain:1": "for llama.cpp",
        "unconverted:1": "for Ollama's engine",
    }
    assert snapshot(store / "blobs") == before
    shutil.rmtree(store / "manifests")
    assert hub.fetch(f"{store.parent}:new:8b").model == str(blob_of(store, "for llama.cpp"))


@pytest.mark.parametrize(
    ("listed", "problem"),
    [({"mlx": "{}"}, "not stored as one GGUF"), ({"llamacpp": None}, "0 is missing.*pull m:1")],
)
def test_a_list_with_nothing_for_llama_cpp_says_what_to_do(store, hub, listed, problem):
    with pytest.raises(SourceError, match=problem):
        hub.fetch(str(link_name(store, "m:1", listed)))
