"""Projections against real loads, and what a dry run says about a file."""

import subprocess
import sys

import llama_cpp
import msgspec
import pytest

from app.config.model import ModelSettings
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, ModelFiles
from app.core.probing import Project
from app.llama import dry_run, library
from app.pool.placement.sizing import Sizing
from tests import real_models
from tests.e2e.server import ROOT
from tests.fakes.tiny_models import ARCHITECTURES, write_lora, write_tiny_model
from tests.llama.bare import load_bare

REAL = ["chat_model", "embedding_model", "rerank_model", "vision_model"]


@pytest.fixture(autouse=True)
def started():
    library.start()


def tiny(folder, kind="plain", **changes):
    return ModelFiles(str(write_tiny_model(folder / f"{kind}.gguf", kind, **changes)))


def default_options(files, **settings):
    model = ModelSettings(source=files.model, **settings)
    return Sizing(dry_run.inspect(files), model, cores=1).sizes_to_try(gpu=False)[0]


def by_place(uses):
    return {(use.device, use.kind): use.bytes for use in uses}


def assert_projection_is_close(files):
    options = default_options(files)
    projected = dry_run.project(Project(files, options))
    with load_bare(files.model, options) as loaded:
        loaded.decode()
        assert by_place(projected) == pytest.approx(by_place(loaded.memory()), 0.1)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_is_projected_within_a_tenth(tmp_path, kind):
    assert_projection_is_close(tiny(tmp_path, kind))


@pytest.mark.parametrize("name", REAL)
def test_real_models_are_projected_within_a_tenth(name):
    assert_projection_is_close(ModelFiles(getattr(real_models, name)().model))


# In a fresh process, whose heap has no free space to hide an allocation in.
MEASURE_GROWTH = """
import os, sys, msgspec, psutil
from llama_cpp import mtmd_cpp
from app.core.probing import Project
from app.llama.params import projector_params
from tests.llama.bare import load_bare

job = msgspec.json.decode(sys.argv[1], type=Project)
before = psutil.Process().memory_info().rss
with load_bare(job.files.model, job.options) as loaded:
    if path := job.files.projector:
        params = projector_params(job.options)
        assert mtmd_cpp.mtmd_init_from_file(os.fsencode(path), loaded.model, params)
    loaded.decode()
    print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.parametrize("name", ["chat_model", "vision_model"])
def test_the_kernel_agrees_with_the_projection(name):
    files = getattr(real_models, name)()
    job = Project(files, default_options(files, mmap=False))
    command = [sys.executable, "-c", MEASURE_GROWTH, msgspec.json.encode(job)]
    grown = int(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    assert sum(use.bytes for use in dry_run.project(job)) == pytest.approx(grown, 0.1)


def test_drafts_and_adapters_are_counted(tmp_path):
    files, options = tiny(tmp_path), LoadOptions()
    adapter = write_lora(tmp_path / "lora.gguf", "plain")
    alone = by_place(dry_run.project(Project(files, options)))
    drafted = by_place(dry_run.project(Project(files, options, draft=files.model)))
    adapted = by_place(dry_run.project(Project(files, options, adapters=(str(adapter),))))
    assert drafted == {place: 2 * size for place, size in alone.items()}
    assert adapted["CPU", "weights"] == alone["CPU", "weights"] + adapter.stat().st_size


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("plain", {"causal": True, "pooling": None, "state_bytes": 0, "quantization": "F32"}),
        ("moe", {"has_experts": True, "window_bytes": 0}),
        ("sliding_window", {"window_bytes": 2 * 16 * 128, "has_experts": False}),
        ("embedder", {"causal": True, "pooling": "last", "learned_positions": False}),
        ("bert", {"causal": False, "pooling": "mean", "has_rank_head": False}),
        ("bert_no_pooling", {"causal": False, "pooling": None, "learned_positions": True}),
        ("reranker", {"pooling": "rank", "has_rank_head": True}),
    ],
)
def test_traits(tmp_path, kind, expected):
    traits = dry_run.inspect(tiny(tmp_path, kind, layers=3, context=640))
    assert (traits.architecture, traits.layers) == (ARCHITECTURES[kind], 4)
    assert traits.trained_context == 640
    assert {name: getattr(traits, name) for name in expected} == expected


@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_recurrent_state_is_sized(tmp_path, kind):
    assert dry_run.inspect(tiny(tmp_path, kind)).state_bytes > 0


@pytest.mark.parametrize(
    "name", ["F16", "Q8_0", "Q4_K_M", "Q3_K_L", "Q2_K", "Q2_K_S", "IQ4_XS", "IQ3_M", "MXFP4_MOE"]
)
def test_quantisations_are_spelt_as_in_file_names(monkeypatch, name):
    ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    monkeypatch.setattr(llama_cpp, "llama_model_ftype", lambda _: ftype)
    assert library.quantization(None) == name


def test_a_split_model_is_read_whole_and_a_lost_part_is_named(tmp_path):
    whole, split = tiny(tmp_path / "whole"), tiny(tmp_path / "split", tensors_per_part=8)
    assert dry_run.inspect(split) == dry_run.inspect(whole)
    last = max((tmp_path / "split").iterdir())
    last.unlink()
    with pytest.raises(ModelLoadError, match=f"{last.name} does not exist"):
        dry_run.inspect(split)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1000], r"is truncated: it has [\d,]+ of [\d,]+ bytes"),
        (lambda data: data[:200], "is not a GGUF file, or is truncated"),
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>Sign in</html>", "is not a GGUF file"),
        (lambda data: data.replace(b"llama", b"alpac", 1), "unknown model architecture: 'alpac'"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, damage, message):
    path = write_tiny_model(tmp_path / "bad.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelLoadError, match=message) as caught:
        dry_run.inspect(ModelFiles(str(path)))
    assert str(path) in caught.value.message


def test_a_model_is_not_a_projector(tmp_path):
    path = tiny(tmp_path).model
    with pytest.raises(ModelLoadError, match="not a usable projector"):
        dry_run.inspect(ModelFiles(path, path))


def test_llama_cpp_says_why_it_refuses_options(tmp_path):
    options = LoadOptions(cache_type_v="q8_0", flash_attention=False)
    with pytest.raises(ModelLoadError, match="quantized V cache requires flash_attn"):
        dry_run.project(Project(tiny(tmp_path), options))
