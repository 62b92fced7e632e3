"""What a load finds out about itself, without llama.cpp's log."""

import os
from contextlib import closing

import pytest
from msgspec.structs import replace

from app.core.loading import LoadOptions
from app.llama import attention, library, log
from app.llama.attention import idle_cells_cost_time
from app.llama.loaded_model import LoadedModel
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


@pytest.mark.parametrize(
    ("cache", "costly"), [("f16", False), ("q8_0", True), ("bf16", True), ("f32", True)]
)
def test_a_cache_that_cuda_converts_pays_for_idle_cells(tiny_model, monkeypatch, cache, costly):
    options = replace(OPTIONS, cache_type_k=cache)
    with load_bare(tiny_model, options) as loaded:
        monkeypatch.setattr(attention.library, "backend_of", lambda _: "CUDA")
        assert idle_cells_cost_time(loaded.context, replace(options, devices=("CUDA0",))) == costly


@pytest.mark.parametrize("inherited", [{}, {"LLAMA_KV_ROWS_DISABLE": "yes"}])
@pytest.mark.parametrize("kv_rows", [None, True, False])
def test_kv_rows_reaches_the_graph(tiny_model, monkeypatch, kv_rows, inherited):
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    options, environment = replace(OPTIONS, kv_rows=kv_rows), dict(os.environ)
    library.start()
    with closing(LoadedModel(str(tiny_model), options)) as model:
        is_per_sequence = not idle_cells_cost_time(model.context, options)
    assert is_per_sequence == (not inherited if kv_rows is None else kv_rows)
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("backend", "types", "changes", "expected"),
    [
        ("CUDA", "q8_0 q8_0", {}, False),
        ("CUDA", "q4_0 q4_0", {}, False),
        ("CUDA", "q8_0 q8_0", {"kv_rows": True}, True),
        ("CUDA", "q8_0 q8_0", {"offload_kv": False}, True),
        ("CUDA", "q8_0 q8_0", {"gpu_layers": 0}, True),
        ("CUDA", "q8_0 q4_0", {}, True),
        ("CUDA", "f16 f16", {}, True),
        ("CUDA", "f32 f32", {}, True),
        ("MTL", "q8_0 q8_0", {}, True),
    ],
)
def test_kv_rows_are_off_where_cuda_then_reads_the_cache_as_it_is(
    monkeypatch, backend, types, changes, expected
):
    monkeypatch.setattr(attention.library, "backend_of", lambda _: backend)
    k, v = types.split()
    options = replace(OPTIONS, devices=("GPU",), cache_type_k=k, cache_type_v=v, **changes)
    assert attention.uses_kv_rows(options) == expected


def test_an_error_outlasts_any_amount_of_other_output(capsys):
    library.start()
    log._record(4, b"no room", None)
    log._record(5, b" at all\n", None)
    for _ in range(5000):
        log._record(1, b"detail", None)
        log._record(5, b" and more\n", None)
    assert log.last_errors() == "no room at all"
    assert capsys.readouterr().err == "no room at all\n"
