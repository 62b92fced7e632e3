"""What a load finds out about itself, without llama.cpp's log."""

import pytest
from msgspec.structs import replace

from app.core.loading import LoadOptions
from app.llama import attention, library, log
from app.llama.attention import idle_cells_cost_time
from tests.fakes.tiny_models import write_tiny_model
from tests.llama.bare import load_bare

OPTIONS = LoadOptions(cache_tokens=256, context=256, max_sequences=8)


@pytest.mark.parametrize(
    ("kind", "layers", "changes", "costly"),
    [
        ("plain", 2, {}, False),
        ("plain", 120, {}, False),
        ("plain", 2, {"flash_attention": False}, True),
        ("plain", 2, {"cache_type_k": "q8_0"}, False),
        ("sliding_window", 2, {}, False),
        ("hybrid", 2, {}, False),
        ("hybrid", 2, {"flash_attention": False}, True),
        ("recurrent", 2, {}, False),
    ],
)
def test_idle_cells_cost_time_without_per_sequence_attention(
    tmp_path, kind, layers, changes, costly
):
    options = replace(OPTIONS, **changes)
    with load_bare(write_tiny_model(tmp_path / "m.gguf", kind, layers=layers), options) as loaded:
        assert idle_cells_cost_time(loaded.context, options) == costly
        loaded.decode()


def test_flash_attention_alone_is_not_per_sequence(tiny_model, monkeypatch):
    monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    with load_bare(tiny_model, OPTIONS) as loaded:
        assert "Flash Attention enabled" in loaded.log
        assert idle_cells_cost_time(loaded.context, OPTIONS)


@pytest.mark.parametrize(("cache", "costly"), [("f16", False), ("q8_0", True)])
def test_a_quantised_cache_on_cuda_pays_for_idle_cells(tiny_model, monkeypatch, cache, costly):
    options = replace(OPTIONS, cache_type_k=cache)
    with load_bare(tiny_model, options) as loaded:
        monkeypatch.setattr(attention.library, "backend_of", lambda _: "CUDA")
        assert idle_cells_cost_time(loaded.context, replace(options, devices=("CUDA0",))) == costly


def test_an_error_outlasts_any_amount_of_other_output(capsys):
    library.start()
    log._record(4, b"no room", None)
    log._record(5, b" at all\n", None)
    for _ in range(5000):
        log._record(1, b"detail", None)
        log._record(5, b" and more\n", None)
    assert log.last_errors() == "no room at all"
    assert capsys.readouterr().err == "no room at all\n"
