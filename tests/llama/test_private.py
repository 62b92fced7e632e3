"""The door to llama.cpp's private side: that it is the only one, and what a closed one costs."""

import ast
import ctypes
import os
import re
import shlex
import subprocess
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from msgspec.structs import replace

from app.core.devices import bytes_by_device
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, ModelFiles
from app.core.probing import Project
from app.engine.runner import BatchEntry
from app.llama import dry_run, library, log, memory, private
from app.llama.attention import idle_cells_cost_time
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from scripts import assertions
from tests.fakes.tiny_models import write_projector, write_tiny_model
from tests.llama.bare import load_bare
from tests.llama_source import SOURCE

DOOR = Path(private.__file__)
FUNCTIONS = {f.name: f for f in vars(private).values() if isinstance(f, private.Function)}
OPTIONS = LoadOptions(cache_tokens=512, context=512, max_sequences=4)
KINDS = ["plain", "sliding_window", "hybrid", "hybrid_window", "vision"]
WINDOWS = {"sliding_window", "hybrid_window"}


def test_the_declarations_hold_against_the_pinned_headers():
    assert llama_cpp.__version__ == private.VERSION
    assert assertions.failures(assertions.of_private() + assertions.of_bindings(), SOURCE) == []


def test_every_symbol_is_in_the_library():
    # The RPC backend is optional, and hands out its own functions.
    assert all(f.bound for name, f in FUNCTIONS.items() if "_rpc_" not in name)


# What only the door may use, and the files that use the same for something of their own.
RESERVED = {
    **dict.fromkeys(["_lib", "_libmtmd", "load_shared_library", "in_dll", "Function"], ()),
    # A view of llama.cpp's logits.
    "from_address": ("batch.py",),
    # A callback for llguidance.
    "CFUNCTYPE": ("vocabulary.py",),
}


def trespasses(code, file=""):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Constant(str(text)) if re.match(r"_Z[A-Z\da-z]|(ggml|gguf)_\w+$", text):
                yield text
            case ast.Attribute(ast.Name("private"), name) if name.startswith("_"):
                yield name
            case ast.Name("_fields_") | ast.Attribute(attr="_fields_"):
                yield "_fields_"
            case ast.ImportFrom(names=names):
                yield from (n.name for n in names if file not in RESERVED.get(n.name, [file]))
            case ast.Attribute(attr=name) if file not in RESERVED.get(name, [file]):
                yield name
            case ast.Attribute(owner, name) if re.match("(ggml|gguf|llama|mtmd)_", name):
                if ast.unparse(owner) not in ("llama_cpp", "mtmd_cpp", "private"):
                    yield name


def test_no_other_file_has_private_access():
    """import-linter keeps llama.cpp itself from the other packages."""
    files = [path for path in DOOR.parent.rglob("*.py") if path != DOOR]
    found = {path.name: list(trespasses(path.read_text(), path.name)) for path in files}
    assert {name: uses for name, uses in found.items() if uses} == {}, f"Move these to {DOOR.name}."


@pytest.mark.parametrize(
    "code",
    [
        "library['_Z19llama_graph_reserveP13llama_contextjjj']",
        "class Tensor(ctypes.Structure): _fields_ = []",
        "from ctypes import CFUNCTYPE",
        "llama_cpp.llama_cpp._lib",
        "from llama_cpp.mtmd_cpp import _libmtmd",
        "ctypes.c_void_p.from_address(memory)",
        "ctypes.CDLL(path).ggml_backend_load_all()",
        "private.Function(name, None)",
        "private._find_slot(cache, batch, False)",
    ],
)
def test_private_access_is_recognised(code):
    assert list(trespasses(code))


def logits(folder, kind):
    """Everything that a load asks of the private side, and then one pass."""
    library.start()
    path = write_tiny_model(folder / "m.gguf", "plain" if kind == "vision" else kind)
    projector = str(write_projector(folder / "p.gguf")) if kind == "vision" else None
    files = ModelFiles(str(path), projector=projector)
    dry_run.inspect(files)
    assert dry_run.project(Project(files, OPTIONS))
    model = LoadedModel(files.model, OPTIONS)
    try:
        idle_cells_cost_time(model.context, OPTIONS)
        runner = LlamaRunner(model)
        runner.launch([BatchEntry(0, 0, list(range(40, 90)), 1)])
        return runner.collect().copy()
    finally:
        model.close()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return {kind: logits(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture
def unbound(expected):
    """As at the start of a process."""

    def forget():
        log.warn_once.cache_clear()
        for function in FUNCTIONS.values():
            vars(function).pop("bound", None)

    forget()
    yield
    forget()


def refusals(folder, expected):
    """Each kind of model is refused, or gives exactly the logits that it should."""
    refused = {}
    for kind in KINDS:
        try:
            assert np.array_equal(logits(folder, kind), expected[kind])
        except ModelLoadError as error:
            refused[kind] = error.message
    return refused


# For each C++ function, the models that cannot run without it, and the warning that others get.
COSTS = {
    "llama_graph_reserve": (set(), "Fewer idle prefixes"),
    "llama_get_memory_breakdown": ({"hybrid", "hybrid_window"}, "only estimated"),
    "mtmd_get_memory_usage": ({"vision"}, None),
    "llama_kv_cache_iswa::get_swa": (WINDOWS, None),
    "llama_kv_cache_dsa_iswa::get_swa": (set(), None),
    "llama_memory_hybrid_iswa::get_mem_attn": ({"hybrid_window"}, None),
    "llama_kv_cache::find_slot": (WINDOWS, None),
    "operator delete": (WINDOWS, None),
}


@pytest.mark.parametrize("name", [name for name, f in FUNCTIONS.items() if f._symbol])
def test_a_missing_symbol_costs_one_feature(name, tmp_path, expected, unbound, monkeypatch, capsys):
    monkeypatch.setattr(FUNCTIONS[name], "_symbol", "_Z7missingv")
    lost, warning = COSTS[name]

    refused = refusals(tmp_path, expected)

    assert refused.keys() == lost
    assert all(f"lacks {name}. Run `make install`" in message for message in refused.values())
    said = [line for line in capsys.readouterr().err.splitlines() if f"lacks {name}" in line]
    assert [warning in line for line in said] == ([True] if warning else [])


def test_no_cpp_is_called_in_another_version(tmp_path, expected, unbound, monkeypatch):
    monkeypatch.setattr(llama_cpp, "__version__", "0.3.36")
    refused = refusals(tmp_path, expected)
    assert refused.keys() == set(KINDS) - {"plain"}
    assert all("not safe to call in llama-cpp-python 0.3.36" in text for text in refused.values())


def test_a_window_in_an_unknown_class_of_memory_is_refused(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(private, "MEMORY_CLASSES", {})
    refused = refusals(tmp_path, expected)
    assert refused.keys() == WINDOWS
    assert "does not know, llama_memory_hybrid_iswa" in refused["hybrid_window"]


@pytest.mark.parametrize("kind", ["plain", "sliding_window"])
@pytest.mark.parametrize("changes", [{}, {"flash_attention": False}, {"cache_type_k": "f32"}])
def test_the_estimate_of_memory_errs_high(tmp_path, kind, changes):
    options = replace(OPTIONS, cache_tokens=4096, **changes)
    with load_bare(write_tiny_model(tmp_path / "m.gguf", kind), options) as loaded:
        estimate = memory._estimate(loaded.context, options)
        assert loaded.bytes("kv_cache") <= next(u.bytes for u in estimate if u.kind == "kv_cache")
        assert 1 <= bytes_by_device(estimate).total() / bytes_by_device(loaded.memory()).total() < 5


def test_the_estimate_of_memory_follows_the_layers(tiny_model):
    split = replace(OPTIONS, devices=("A", "B"), gpu_layers=2, tensor_split=(3, 1))
    with load_bare(tiny_model, OPTIONS) as loaded:
        uses, size = memory._estimate(loaded.context, split), loaded.bytes("kv_cache")
    shares = {use.device: use.bytes / size for use in uses if use.kind == "kv_cache"}
    assert shares == pytest.approx({"A": 1 / 2, "B": 1 / 6, "CPU": 1 / 3}, abs=1e-4)


MAPS = """
#include <cstddef>
#include <map>
struct Usage { std::map<size_t, size_t> sizes; int tokens; bool flag; };
extern "C" Usage usage(size_t count) {
    Usage result{{}, 1234, true};
    for (size_t key = 0; key < count; key++) result.sizes[key * 7 % count] = key * 7 % count + 100;
    return result;
}
"""


def test_a_map_is_read_as_the_compiler_laid_it_out(tmp_path, monkeypatch):
    """`CXX="clang++ -stdlib=libc++"` tests the other layout."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "m.so"]
    subprocess.run(command, input=MAPS, text=True, check=True)
    shared = ctypes.CDLL(tmp_path / "m.so")
    usage = private.Function("usage", private.MapResult, ctypes.c_size_t, library=shared)
    monkeypatch.setattr(private, "_projector_usage", lambda _, count: usage(count))
    for count in (0, 1, 2, 3, 40):
        sizes, limits = private.projector_usage("", count)
        assert sizes == {key: key + 100 for key in range(count)}
        assert not count or (limits.image_max_tokens, limits.use_non_causal) == (1234, True)


def test_a_map_is_read_in_the_layout_of_libcxx(monkeypatch):
    """A node is left, right, parent, colour, key and value; a map is first, root and count."""
    left, right = ((ctypes.c_size_t * 6)(0, 0, 0, 0, key, key + 100) for key in (1, 3))
    root = (ctypes.c_size_t * 6)(ctypes.addressof(left), ctypes.addressof(right), 0, 1, 2, 102)
    result = private.MapResult((ctypes.addressof(left), ctypes.addressof(root), 3, 1234 + 2**32))
    monkeypatch.setattr(private, "_projector_usage", lambda *_: result)
    sizes, limits = private.projector_usage("", None)
    assert sizes == {1: 101, 2: 102, 3: 103}
    assert (limits.image_max_tokens, limits.use_non_causal) == (1234, True)
