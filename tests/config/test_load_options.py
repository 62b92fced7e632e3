"""A field of `LlamaOptions` is all that the config and the spill store's key need."""

import pytest
from msgspec import structs
from pydantic import ValidationError

from app.config.model import ModelSettings
from app.core.loading import EngineOptions, LlamaOptions, LoadSpec, ModelFiles
from app.worker import fingerprint


@pytest.mark.parametrize("options", [LlamaOptions, EngineOptions])
def test_every_option_is_a_config_key_with_the_same_default(options):
    defaults, model = structs.asdict(options()), ModelSettings(source="model")
    assert {name: getattr(model, name) for name in defaults} == defaults


@pytest.mark.parametrize("name", ["rope_freq_scale", "yarn_original_context"])
def test_a_declared_bound_is_checked_in_the_config(name):
    with pytest.raises(ValidationError, match="greater than 0"):
        ModelSettings(source="model", **{name: 0})


def test_a_new_option_changes_the_spill_key_only_once_it_is_set(tmp_path, monkeypatch):
    class Extended(LlamaOptions, frozen=True, kw_only=True):
        yarn_new: float | None = None

    def key(options):
        spec = LoadSpec(files=ModelFiles(str(path)), options=options)
        return fingerprint.state_key(spec, "1")

    path = tmp_path / "model.gguf"
    path.write_bytes(b"weights")
    before = key(LlamaOptions())
    monkeypatch.setattr(fingerprint, "LlamaOptions", Extended)
    assert key(Extended()) == before != key(Extended(yarn_new=2.0))
