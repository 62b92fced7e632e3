"""`make bump`, on a copy of the pinned source that has been changed as a release might."""

import shutil
from pathlib import Path

import pytest

from app.llama import private
from scripts import assertions, bump
from scripts.toolchain import SetupError
from tests.llama_source import SOURCE

ROOT = Path(bump.__file__).parent.parent
# Most of these leave every symbol's name as it was, so Corral would start and then go wrong.
CHANGES = [
    (
        "tools/mtmd/mtmd.h",
        "struct mtmd_memory_usage mtmd_get_memory_usage",
        "std::map<ggml_backend_dev_t, size_t> mtmd_get_memory_usage",
    ),
    ("tools/mtmd/mtmd.h", "bool use_non_causal;", "int use_non_causal;"),
    ("src/llama-batch.h", "    llama_token  *  token; ", "    void * added; llama_token * token; "),
    ("src/llama-ext.h", "size_t model   = 0;", "size_t cache = 0; size_t model = 0;"),
    ("src/llama-kv-cache-iswa.h", "llama_kv_cache * get_swa ", "llama_memory_i * get_swa "),
    ("src/llama-kv-cache.h", "std::vector<idx_vec_t>    idxs", "std::vector<size_t *> idxs"),
    ("src/llama-kv-cache.h", "idxs[0].empty()", "false"),
    ("src/llama-kv-cache.h", "idxs[0].size()", "0"),
    ("src/llama-ext.h", "llama_graph_reserve", "llama_graph_prepare"),
    ("ggml/include/ggml-backend.h", "TYPE_ACCEL,", "TYPE_ACCEL, GGML_BACKEND_DEVICE_TYPE_NPU,"),
    ("include/llama.h", "int32_t llama_model_n_swa ", "int64_t llama_model_n_swa "),
    ("src/llama-arch.cpp", '"deci" ', '"novel" '),
    ("src/models/qwen3next.cpp", "DECODER_MTP", "DECODER"),
    ("src/llama-kv-cache-msa.h", "class llama_kv_cache_msa :", "class llama_kv_cache_ring :"),
]


@pytest.fixture
def checkout(tmp_path):
    for name in bump.PINS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def changed_lines(checkout):
    pairs = (
        zip(*((root / name).read_text().splitlines() for root in (ROOT, checkout)), strict=True)
        for name in bump.PINS
    )
    return [new.strip() for lines in pairs for old, new in lines if old != new]


def test_a_bump_says_what_differs_and_moves_the_pin(checkout, monkeypatch, capsys):
    release = checkout / "release"
    for folder in assertions.FOLDERS:
        shutil.copytree(SOURCE / folder, release / folder)
    for name, old, new in CHANGES:
        text = (release / name).read_text()
        assert old in text
        (release / name).write_text(text.replace(old, new))
    monkeypatch.setattr(bump, "_source", {private.VERSION: SOURCE, "9.1": release}.get)

    assert not bump.bump(checkout, "9.1")

    report = capsys.readouterr().out
    subjects = [line.split()[0] for line in report.splitlines() if line[:3].count(" ") == 2]
    assert sorted(subjects) == [
        "GGML_BACKEND_DEVICE_TYPE_META",
        "llama_graph_reserve",
        "llama_kv_cache::slot_info",
        "llama_kv_cache_iswa::get_swa",
        "llama_memory_breakdown_data",
        "llama_model_n_swa",
        "llama_ubatch",
        "mtmd_get_memory_usage",
        "mtmd_memory_usage",
    ]
    for expected in [
        "was: struct mtmd_memory_usage mtmd_get_memory_usage(const char * mmproj_fname,",
        "now: std::map<ggml_backend_dev_t, size_t> mtmd_get_memory_usage(",
        "now: llama_memory_i * get_swa () const\n",
        "llama_graph_reserve is gone.",
        "llama_ubatch differs in its size, seq_id_unq.",
        "mtmd_memory_usage differs in use_non_causal.",
        "Architectures, new: novel.\nArchitectures, gone: deci.",
        "Projectors: the same",
        "Remove from app/llama/head_files.py: qwen3next.",
        "Add to MEMORY_CLASSES in app/llama/private.py: llama_kv_cache_ring.",
    ]:
        assert expected in report
    pins = ['"llama-cpp-python==9.1",', "llama-cpp-python==9.1", 'VERSION = "9.1"']
    assert changed_lines(checkout) == pins


def test_corrals_own_lists_agree_with_the_pinned_source():
    assert all(": the same " in line for line in bump.compare_lists(SOURCE, SOURCE))
    assert bump.lists(SOURCE)["Classes of memory"] == private.MEMORY_CLASSES.keys()


@pytest.mark.parametrize("version", ["", "latest", "1.0 --pre", "1/../2"])
def test_a_bad_version_changes_nothing(checkout, version):
    with pytest.raises(SetupError, match="make bump VERSION="):
        bump.bump(checkout, version)
    assert changed_lines(checkout) == []


def test_the_pin_moves_everywhere_or_nowhere(checkout):
    (checkout / "requirements.lock").write_text("")
    with pytest.raises(SetupError, match=r"requirements\.lock"):
        bump.move_pin(checkout, "9.1")
    assert (checkout / "pyproject.toml").read_text() == (ROOT / "pyproject.toml").read_text()


def test_headers_that_do_not_compile_are_not_taken_for_a_pass(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/llama.h").write_text("#error needs a newer compiler\n")
    with pytest.raises(SetupError, match="needs a newer compiler"):
        assertions.failures([assertions.Assertion("a", "b", "true")], tmp_path)
