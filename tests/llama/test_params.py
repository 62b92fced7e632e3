"""Every load option is shown to reach llama.cpp by what llama.cpp then does or reports."""

import re
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from msgspec.structs import replace

from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions
from app.llama import library, params
from tests.fakes.rpc import RpcServer
from tests.fakes.tiny_models import write_tiny_model
from tests.llama.bare import load_bare

BASE = LoadOptions(cache_tokens=512, batch_size=128, micro_batch_size=128, max_sequences=2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kinds = ("plain", "moe", "sliding_window", "bert")
    return {kind: write_tiny_model(folder / f"{kind}.gguf", kind, layers=4) for kind in kinds}


@pytest.fixture(scope="module")
def offloaded():
    with RpcServer() as first, RpcServer() as second:
        yield replace(BASE, rpc_servers=(first.address, second.address), devices=("RPC0", "RPC1"))


def layer_devices(loaded):
    """A letter for each layer: C for the CPU, then A and B for the GPUs as they appear."""
    letters = {"CPU": "C"}
    names = re.findall(r"layer +\d+ assigned to device (\w+)", loaded.log)
    return "".join(letters.setdefault(name, "AB"[min(len(letters) - 1, 1)]) for name in names)


READ_BACK = [
    ("cache_tokens", 1024, llama_cpp.llama_n_ctx, 1024),
    ("cache_tokens", 1024, llama_cpp.llama_n_ctx_seq, 1024),
    ("max_sequences", 7, llama_cpp.llama_n_seq_max, 7),
    ("batch_size", 192, llama_cpp.llama_n_batch, 192),
    ("micro_batch_size", 32, llama_cpp.llama_n_ubatch, 32),
    ("threads", 3, llama_cpp.llama_n_threads, 3),
    ("batch_threads", 5, llama_cpp.llama_n_threads_batch, 5),
    ("pooling", "mean", llama_cpp.llama_pooling_type, 1),
    ("pooling", "cls", llama_cpp.llama_pooling_type, 2),
    ("pooling", "last", llama_cpp.llama_pooling_type, 3),
    ("pooling", "rank", llama_cpp.llama_pooling_type, 4),
]


@pytest.mark.parametrize(("name", "value", "getter", "expected"), READ_BACK)
def test_options_that_can_be_read_back(models, name, value, getter, expected):
    with load_bare(models["plain"], replace(BASE, **{name: value})) as loaded:
        assert getter(loaded.context) == expected


LOGGED = [
    ({"max_outputs": 17}, r"n_outputs_max += 17\n"),
    ({"mmap": False}, r"load_mode = none\)"),
    ({"mlock": True}, r"load_mode = mmap.mlock\)"),
    ({"mmap": False, "mlock": True}, r"load_mode = mlock\)"),
    ({"flash_attention": True}, "flash_attn += enabled"),
    ({"flash_attention": False}, "flash_attn += disabled"),
    ({"attention": "non_causal"}, "causal_attn += 0"),
    ({"rope_freq_base": 12345.0}, "freq_base += 12345.0"),
    ({"rope_freq_scale": 0.25}, "freq_scale += 0.25"),
    *(
        ({f"cache_type_{part}": kind}, rf"{part.upper()} \({kind}\)")
        for part in "kv"
        for kind in ("f32", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
    ),
]


@pytest.mark.parametrize(("changes", "line"), LOGGED)
def test_options_that_llama_cpp_logs(models, changes, line):
    with load_bare(models["plain"], BASE) as loaded:
        assert not re.search(line, loaded.log)
    with load_bare(models["plain"], replace(BASE, **changes)) as loaded:
        assert re.search(line, loaded.log)


YARN = replace(BASE, rope_scaling="yarn", rope_freq_scale=0.25)
CHANGE_LOGITS = [
    ("rope_scaling", "linear"),
    ("rope_scaling", "none"),
    ("yarn_ext_factor", 0.3),
    ("yarn_beta_fast", 400.0),
    ("yarn_beta_slow", 16.0),
    ("yarn_original_context", 64),
]


@pytest.mark.parametrize(("name", "value"), CHANGE_LOGITS)
def test_rope_options_change_the_logits(models, name, value):
    assert not np.allclose(logits(models, YARN), logits(models, replace(YARN, **{name: value})))


def test_yarn_attn_factor_changes_the_logits_where_llama_cpp_does_not_derive_it(models):
    given = replace(YARN, yarn_ext_factor=0.0)
    scaled = replace(given, yarn_attn_factor=1.5)
    assert np.array_equal(logits(models, given), logits(models, given))
    assert not np.allclose(logits(models, given), logits(models, scaled))


def logits(models, options):
    with load_bare(models["plain"], options) as loaded:
        return loaded.logits()


def test_mmap_maps_the_file(models):
    for mmap in (True, False):
        with load_bare(models["plain"], replace(BASE, mmap=mmap)):
            assert (str(models["plain"]) in Path("/proc/self/maps").read_text()) == mmap


def test_weights_that_may_be_paged_are_mapped_and_never_copied(models):
    paged = replace(BASE, page_weights=True)
    assert params.model_params(BASE).use_extra_bufts
    assert not params.model_params(paged).use_extra_bufts
    with load_bare(models["plain"], paged) as loaded:
        assert re.findall(r"(\w+) model buffer size", loaded.log) == ["CPU_Mapped"]


def test_a_bert_loads_with_no_false_alarm(tmp_path, capsys):
    bert = write_tiny_model(tmp_path / "bert.gguf", "bert")
    with load_bare(bert, replace(BASE, task="embed")) as loaded:
        assert "special_eos_id" in loaded.log
    assert "special_eos_id" not in capsys.readouterr().err


def test_the_embed_task_yields_vectors(models):
    with load_bare(models["plain"], replace(BASE, task="embed", pooling="mean")) as loaded:
        loaded.decode()
        assert llama_cpp.llama_get_embeddings_seq(loaded.context, 0)


def test_a_short_sliding_window_takes_less_cache(models):
    sizes = []
    for full in (True, False):
        with load_bare(models["sliding_window"], replace(BASE, full_sliding_window=full)) as loaded:
            sizes.append(loaded.bytes("kv_cache"))
    assert sizes[1] < sizes[0]


@pytest.mark.parametrize(("numa", "value"), [("distribute", 1), ("isolate", 2), ("numactl", 3)])
def test_numa_is_passed_on(monkeypatch, numa, value):
    """The real call would pin this process's threads, and does nothing on a single node."""
    calls = []
    monkeypatch.setattr(llama_cpp, "llama_numa_init", calls.append)
    library.start(numa=numa)
    assert calls == [value]


LAYERS = [
    ({"devices": ()}, "CCCCC", {"CPU"}),
    ({"devices": ("RPC1",)}, "AAAAA", {"RPC1"}),
    ({"devices": ("RPC0",), "gpu_layers": 2}, "CCCAA", {"RPC0"}),
    ({"tensor_split": (1, 4)}, "ABBBB", {"RPC0", "RPC1"}),
    ({"tensor_split": (3, 2)}, "AAABB", {"RPC0", "RPC1"}),
    ({"split_mode": "none"}, "AAAAA", {"RPC0"}),
    ({"split_mode": "none", "main_gpu": 1}, "AAAAA", {"RPC1"}),
]


@pytest.mark.parametrize(("changes", "layers", "caches"), LAYERS)
def test_layers_go_where_they_are_sent(models, offloaded, changes, layers, caches):
    with load_bare(models["plain"], replace(offloaded, **changes)) as loaded:
        assert layer_devices(loaded) == layers
        holders = {name for name in ("CPU", "RPC0", "RPC1") if loaded.bytes("kv_cache", name)}
        assert holders == caches | ({"CPU"} if "C" in layers else set())
        assert loaded.logits() == pytest.approx(logits(models, BASE), abs=0.05)


def test_the_cache_can_stay_on_the_host(models, offloaded):
    with load_bare(models["plain"], replace(offloaded, offload_kv=False)) as loaded:
        assert loaded.bytes("weights", "RPC0") and loaded.bytes("kv_cache")
        assert not loaded.bytes("kv_cache", "RPC0")


def test_experts_can_stay_on_the_host(models, offloaded):
    on_gpu = {}
    for layers in (0, 1, 3, -1):
        options = replace(offloaded, devices=("RPC0",), cpu_moe_layers=layers)
        with load_bare(models["moe"], options) as loaded:
            on_gpu[layers] = loaded.bytes("weights", "RPC0")
    experts = on_gpu[0] - on_gpu[1]
    assert experts > 0
    assert (on_gpu[3], on_gpu[-1]) == (on_gpu[0] - 3 * experts, on_gpu[0] - 4 * experts)
    for kept in (1, 2):
        options = replace(offloaded, devices=("RPC0",), cpu_moe_layers=3, kept_expert_matrices=kept)
        with load_bare(models["moe"], options) as loaded:
            assert loaded.bytes("weights", "RPC0") == on_gpu[3] + kept * experts // 3


def test_offload_ops_sets_its_field():
    """RPC devices take no operations on host weights, so only a `gpu` test sees the effect."""
    for value in (True, False):
        struct = params.context_params(replace(BASE, offload_ops=value))
        assert type(struct).from_buffer_copy(struct).op_offload is value


def test_no_option_is_left_untested():
    tabled = {case[0] for case in READ_BACK + CHANGE_LOGITS}
    tabled |= {name for case in LOGGED + LAYERS for name in case[0]}
    singly = {"task", "yarn_attn_factor", "full_sliding_window", "numa", "rpc_servers"}
    singly |= {
        "offload_kv",
        "offload_ops",
        "cpu_moe_layers",
        "kept_expert_matrices",
        "page_weights",
    }
    # The tests of MTP heads load real ones with these.
    singly |= {"head", "runs_head", "state_snapshots"}
    # Those of the cache of experts with these.
    singly |= {"moe_cache_size", "moe_cache_cpu_share"}
    # And those of projectors with these.
    singly |= {"image_max_tokens", "offload_projector"}
    # These are not among llama.cpp's parameters, and have files of their own.
    singly |= {"kv_rows", "device_sampling"}
    # The scheduler enforces `context`; llama.cpp never sees it.
    assert set(LoadOptions.__struct_fields__) - tabled - singly == {"context"}


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="use_mmap"):
        params._assign(llama_cpp.llama_model_default_params(), use_mmap=False)


def test_an_unknown_device_is_named():
    library.start()
    with pytest.raises(ModelLoadError, match="no device RPC0"):
        params.model_params(replace(BASE, devices=("RPC0",)))
