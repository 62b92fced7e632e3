"""What is converted, and what is refused. tests/e2e/test_reference.py checks the numbers."""

import errno
import json
from functools import partial
from pathlib import Path

import gguf
import pytest

from app.bench.random_vocabulary import CHATML
from app.core.errors import SourceError
from app.hub.configs import read_defaults
from app.hub.store import Hub
from tests.fakes.checkpoints import write_bert, write_llama


def tensor_types(files):
    return {t.name: t.tensor_type.name for t in gguf.GGUFReader(files.model).tensors}


def cached_files(hub):
    paths = (path for repo in hub.cache.repos() for path in repo.folder.rglob("*"))
    return sorted(path.name for path in paths if path.is_file())


def test_a_repository_is_converted_once_and_only_the_gguf_is_kept(get, hub, remote, tmp_path):
    folder = write_llama(tmp_path / "llama", shards=2, dtype="BF16")
    (folder / "pytorch_model.bin").write_bytes(b"not needed")
    remote.publish("acme/Llama", folder)
    files = get("acme/Llama")
    assert tensor_types(files)["blk.0.attn_q.weight"] == "Q8_0"
    assert tensor_types(files)["output_norm.weight"] == "F32"
    assert cached_files(hub) == ["Llama-Q8_0.gguf", "index.json"]
    assert hub.fetch("acme/llama:q8_0") == files

    assert get("acme/Llama", refresh=True) == files
    large = [name for name, _ in remote.downloads if not name.endswith(".json")]
    assert large == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def test_a_new_converter_converts_again(get, hub, settings, remote, tmp_path, monkeypatch, caplog):
    folder = write_llama(tmp_path / "llama")
    remote.publish("acme/llama", folder)
    remote.publish("acme/ready", {"m.gguf": b"as it is"})
    old = {source: get(source) for source in ("acme/llama", str(folder))}
    get("acme/ready")
    for module in ("cache", "pull"):
        monkeypatch.setattr(f"app.hub.{module}.CONVERTER_VERSION", 10**6)
    assert hub.is_local("acme/ready")

    offline = Hub(settings.model_copy(update={"offline": True}))
    assert offline.fetch("acme/llama") == old["acme/llama"]
    assert "Using an older conversion of acme/llama" in caplog.text

    for source, files in old.items():
        assert not hub.is_local(source)
        assert get(source) == hub.fetch(source) != files
        assert not Path(files.model).exists()


def test_a_folder_is_converted_again_only_when_it_changes(get, hub, tmp_path):
    folder = write_llama(tmp_path / "mon modèle")
    assert not hub.is_local(str(folder))
    first = get(str(folder))
    assert hub.fetch(str(folder)) == first
    assert not list(folder.glob("*.gguf"))
    write_llama(folder, rope_theta=123456.0)
    second = gguf.GGUFReader(get(str(folder)).model)
    assert second.fields["llama.rope.freq_base"].contents() == 123456
    assert not Path(first.model).exists()


@pytest.mark.parametrize(
    ("write", "selector", "weights", "embeddings"),
    [
        (write_llama, "", "Q8_0", "Q8_0"),
        (partial(write_llama, tie_word_embeddings=True), "", "Q8_0", "F16"),
        (write_llama, ":f16", "F16", "F16"),
        (write_llama, ":bf16", "BF16", "BF16"),
        (write_llama, ":q4_0", "Q4_0", "Q4_0"),
        (write_bert, "", "F16", "F16"),
        (write_bert, ":Q8_0", "Q8_0", "F16"),
        (write_bert, ":Q5_1", "Q5_1", "F16"),
    ],
)
def test_quantisations(get, hub, tmp_path, write, selector, weights, embeddings):
    types = tensor_types(get(f"{write(tmp_path / 'modèle 1')}{selector}"))
    assert (types["blk.0.attn_q.weight"], types["token_embd.weight"]) == (weights, embeddings)
    assert len(cached_files(hub)) == 2


@pytest.mark.parametrize(
    ("write", "changes", "reason"),
    [
        (write_llama, {"rope_scaling": {"type": "dynamic"}}, 'rope_type = "dynamic"'),
        (write_llama, {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (write_llama, {"hidden_act": "relu"}, 'hidden_act = "relu"'),
        (write_llama, {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        (write_llama, {"vocab_size": 200}, "more tokens than the model's 200"),
        (write_bert, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (write_bert, {"pooling": "max_tokens"}, "max_tokens pooling"),
        (write_bert, {"modules": ["Dense"]}, "Dense module"),
        (write_bert, {"position_embedding_type": "relative_key"}, "relative_key"),
        (write_bert, {"architectures": ["BertForSequenceClassification"]}, "several labels"),
    ],
)
def test_the_unverified_is_refused_before_its_weights_are_downloaded(
    get, hub, remote, tmp_path, write, changes, reason
):
    remote.publish("acme/odd", write(tmp_path / "odd", **changes))
    with pytest.raises(SourceError, match=f"{reason}.*Use a GGUF build.*search=odd"):
        get("acme/odd")
    assert ("model.safetensors", 0) not in remote.downloads
    assert cached_files(hub) == []


def test_a_missing_setting_is_found_before_the_weights_are_downloaded(get, remote, tmp_path):
    config = write_llama(tmp_path / "m") / "config.json"
    config.write_text(config.read_text().replace("intermediate_size", "other"))
    remote.publish("acme/m", config.parent)
    with pytest.raises(SourceError, match="intermediate_size"):
        get("acme/m")
    assert ("model.safetensors", 0) not in remote.downloads


def test_the_template_and_every_end_token_are_kept(get, tmp_path):
    folder = write_llama(tmp_path / "m")
    (folder / "generation_config.json").write_text('{"eos_token_id": [257, 258]}')
    fields = gguf.GGUFReader(get(str(folder)).model).fields
    assert fields["tokenizer.chat_template"].contents() == CHATML
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 258
    assert fields["tokenizer.ggml.eot_token_id"].contents() == 257


@pytest.mark.parametrize(
    ("config", "end_ids", "warning"),
    [
        (b'{"eos_token_id": [1, 2, 3, 257]}', (1, 2, 3, 257), ""),
        ('{"eos_token_id": 257}'.encode("utf-16"), (257,), ""),
        (b'{"eos_token_id": ["</s>"]}', (), "must be a token's id"),
        (b'{"eos_token_id": [257],}', (), "line 1 column"),
        (b"[257]", (), "Expected `object`"),
    ],
)
def test_a_converted_model_has_its_generation_config_s_end_tokens(
    get, tmp_path, config, end_ids, warning
):
    folder = write_llama(tmp_path / "m")
    (folder / "generation_config.json").write_bytes(config)
    defaults = read_defaults(get(str(folder)))
    assert defaults.end_ids == end_ids
    assert [warning in each for each in defaults.warnings] == [True] * bool(warning)


def test_an_unknown_quantisation_gets_a_suggestion(get, tmp_path):
    with pytest.raises(SourceError, match="Did you mean Q4_K_M"):
        get(f"{write_llama(tmp_path / 'm')}:q4km")


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data[:20], "model.safetensors is truncated"),
        ("model.safetensors", lambda _: b"", "model.safetensors is truncated"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"F32", b"I32"), "I32 weights"),
        ("model.safetensors", lambda data: data.replace(b"up_proj", b"zz_proj"), "zz_proj"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b"hidden_size", b"size"), "hidden_size"),
        ("tokenizer.json", lambda _: json.dumps([]).encode(), "not as expected"),
    ],
)
def test_damaged_files_are_named(get, hub, tmp_path, name, damage, reason):
    path = write_llama(tmp_path / "m") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SourceError, match=reason):
        get(str(path.parent))
    assert cached_files(hub) == []


def test_a_missing_shard_is_named(get, tmp_path):
    folder = write_llama(tmp_path / "m", shards=2)
    (folder / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(SourceError, match="lacks model-00001-of-00002"):
        get(str(folder))


def test_a_conversion_that_fills_the_disk_leaves_nothing(get, hub, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full)
    with pytest.raises(SourceError, match="the disk is full"):
        get(str(write_llama(tmp_path / "m")))
    assert cached_files(hub) == []
