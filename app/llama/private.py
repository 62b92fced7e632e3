"""The one door to what llama-cpp-python does not bind: ggml's C API, and llama.cpp's C++.

No other file may copy a signature, a struct or a constant. `scripts/assertions.py` compiles the
declarations here against llama.cpp's headers, so structs and constants keep their names from there.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import llama_cpp
from llama_cpp import mtmd_cpp

from app.core.errors import ModelLoadError

# What these declarations are for. `make bump` moves it.
VERSION = "0.3.38"

GGML_BACKEND_DEVICE_TYPE_CPU = 0
GGML_BACKEND_DEVICE_TYPE_GPU = 1
GGML_BACKEND_DEVICE_TYPE_IGPU = 2
GGML_BACKEND_DEVICE_TYPE_META = 4
GGML_LOG_LEVEL_WARN = 3
GGML_LOG_LEVEL_ERROR = 4
GGML_LOG_LEVEL_CONT = 5
GGML_TYPE_BF16 = 30

# Through libllama: a wheel holds several copies of libggml, each with a registry of its own.
_LLAMA: ctypes.CDLL = llama_cpp.llama_cpp._lib
_MTMD: ctypes.CDLL = mtmd_cpp._libmtmd
_WORD = ctypes.sizeof(c_void_p)


class UnavailableError(ModelLoadError):
    """This build of llama.cpp lacks something. Whoever catches it says what that costs."""


def _unavailable(reason: str) -> UnavailableError:
    return UnavailableError(
        f"{reason}. Run `make install`, which builds llama-cpp-python {VERSION} as Corral needs it."
    )


class Function:
    """A native function, which is looked up at its first call.

    A type in a string is a pointer or a reference, as C++ spells it. A method takes its object
    first. `symbol` is the mangled name of a C++ function.
    """

    def __init__(
        self,
        name: str,
        result: Any,
        *arguments: Any,
        symbol: str = "",
        library: ctypes.CDLL = _LLAMA,
    ) -> None:
        self.name, self.types = name, (result, *arguments)
        self._symbol, self._library = symbol, library
        plain = [c_void_p if isinstance(each, str) else each for each in self.types]
        self.prototype = ctypes.CFUNCTYPE(*plain)

    def __call__(self, *arguments: Any) -> Any:
        return self.bound(*arguments)

    @cached_property
    def bound(self) -> Any:
        # A mangled name says nothing of the result or of layouts, so it may resolve and be wrong.
        if self._symbol and llama_cpp.__version__ != VERSION:
            raise _unavailable(
                f"{self.name} is not safe to call in llama-cpp-python {llama_cpp.__version__}"
            )
        try:
            return self.prototype((self._symbol or self.name, self._library))
        except AttributeError:
            raise _unavailable(f"This build of llama.cpp lacks {self.name}") from None


class Struct(ctypes.Structure):
    """A copy of a native struct. A field with no name is one that Corral does not use."""

    c_name: ClassVar[str]
    # False if the copy stops early, so that it may be read but never allocated.
    is_whole: ClassVar[bool] = True
    # Where the copy begins in the original, as a C++ expression.
    start: ClassVar[str] = "0"


# Devices and backends


class DeviceProperties(Struct):
    c_name = "struct ggml_backend_dev_props"
    _fields_ = [
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("", c_bool * 5),
    ]


class BufferOverride(Struct):
    """Where tensors whose names match are stored."""

    c_name = "llama_model_tensor_buft_override"
    _fields_ = [("pattern", c_char_p), ("buft", c_void_p)]


_DEVICE, _BACKEND = "ggml_backend_dev_t", "ggml_backend_reg_t"
_BUFFER_TYPE = "ggml_backend_buffer_type_t"

device_count = Function("ggml_backend_dev_count", c_size_t)
device_at = Function("ggml_backend_dev_get", _DEVICE, c_size_t)
device_name = Function("ggml_backend_dev_name", c_char_p, _DEVICE)
device_type = Function("ggml_backend_dev_type", c_int, _DEVICE)
device_properties = Function("ggml_backend_dev_get_props", None, _DEVICE, POINTER(DeviceProperties))
device_backend = Function("ggml_backend_dev_backend_reg", _BACKEND, _DEVICE)

load_backends = Function("ggml_backend_load_all_from_path", None, c_char_p)
backend_count = Function("ggml_backend_reg_count", c_size_t)
backend_at = Function("ggml_backend_reg_get", _BACKEND, c_size_t)
backend_named = Function("ggml_backend_reg_by_name", _BACKEND, c_char_p)
backend_name = Function("ggml_backend_reg_name", c_char_p, _BACKEND)
backend_device_count = Function("ggml_backend_reg_dev_count", c_size_t, _BACKEND)
backend_device_at = Function("ggml_backend_reg_dev_get", _DEVICE, _BACKEND, c_size_t)
_backend_function = Function("ggml_backend_reg_get_proc_address", c_void_p, _BACKEND, c_char_p)
_add_rpc_server = Function("ggml_backend_rpc_add_server", _BACKEND, c_char_p)

cpu_buffer_type = Function("ggml_backend_cpu_buffer_type", _BUFFER_TYPE)
buffer_type_is_host = Function("ggml_backend_buft_is_host", c_bool, _BUFFER_TYPE)
buffer_type_device = Function("ggml_backend_buft_get_device", _DEVICE, _BUFFER_TYPE)


def add_rpc_server(rpc: int, address: str) -> int | None:
    """The server's backend. `rpc` is asked for the function, since it may be a plug-in."""
    function = _backend_function(rpc, _add_rpc_server.name.encode())
    if not function:
        raise _unavailable(f"This build of llama.cpp lacks {_add_rpc_server.name}")
    backend: int | None = _add_rpc_server.prototype(function)(address.encode())
    return backend


# GGUF headers


class GgufParams(Struct):
    c_name = "gguf_init_params"
    _fields_ = [("no_alloc", c_bool), ("ctx", c_void_p)]


_GGUF = "const gguf_context *"

gguf_open = Function("gguf_init_from_file", "gguf_context *", c_char_p, GgufParams)
gguf_close = Function("gguf_free", None, "gguf_context *")
gguf_tensor_count = Function("gguf_get_n_tensors", c_int64, _GGUF)
gguf_tensor_name = Function("gguf_get_tensor_name", c_char_p, _GGUF, c_int64)
gguf_tensor_size = Function("gguf_get_tensor_size", c_size_t, _GGUF, c_int64)
gguf_tensor_offset = Function("gguf_get_tensor_offset", c_size_t, _GGUF, c_int64)
gguf_data_offset = Function("gguf_get_data_offset", c_size_t, _GGUF)


# Compute graphs


class _Tensor(Struct):
    c_name, is_whole = "ggml_tensor", False
    _fields_ = [
        ("", ctypes.c_byte * 16),
        ("ne", c_int64 * 4),
        ("", ctypes.c_byte * 104),
        ("src", c_void_p * 10),
    ]


reserve_graph = Function(
    "llama_graph_reserve",
    "ggml_cgraph *",
    "llama_context *",
    *[c_uint32] * 3,
    symbol="_Z19llama_graph_reserveP13llama_contextjjj",
)
_node_count = Function("ggml_graph_n_nodes", c_int, "ggml_cgraph *")
_node_at = Function("ggml_graph_node", "ggml_tensor *", "ggml_cgraph *", c_int)
_operation = Function("ggml_op_desc", c_char_p, "const ggml_tensor *")

_TENSOR, _GRAPH = "ggml_tensor *", "ggml_cgraph *"

top_k = Function("ggml_top_k", _TENSOR, "ggml_context *", _TENSOR, c_int)
sum_rows = Function("ggml_sum_rows", _TENSOR, "ggml_context *", _TENSOR)
keep_as_output = Function("ggml_set_output", None, _TENSOR)
add_selected = Function("ggml_build_forward_select", _TENSOR, _GRAPH, f"{_TENSOR}*", c_int, c_int)
device_supports = Function("ggml_backend_dev_supports_op", c_bool, _DEVICE, f"const {_TENSOR}")
read_tensor = Function(
    "ggml_backend_tensor_get", None, f"const {_TENSOR}", c_void_p, c_size_t, c_size_t
)


def shape_of(tensor: int) -> tuple[int, int]:
    """The length of a row, and the number of rows."""
    width, rows = _Tensor.from_address(tensor).ne[:2]
    return width, rows


def origin_of_row(row: int) -> int:
    """The tensor of which this is a padded copy's row, as `build_sampling` makes them."""
    for operation in (b"VIEW", b"PAD"):
        if _operation(row) == operation:
            row = _Tensor.from_address(row).src[0]
    return row


def inputs_of(graph: int, operation: bytes) -> Iterator[list[int | None]]:
    """For each node of this operation, its input tensors."""
    for index in range(_node_count(graph)):
        if _operation(node := _node_at(graph, index)) == operation:
            yield list(_Tensor.from_address(node).src)


# Memory use. Both sources return a `std::map`, whose nodes are read in place and never freed.


class MapResult(ctypes.Structure):
    """Room for a result that starts with a `std::map`, whichever C++ library laid it out."""

    _fields_ = [("words", c_size_t * 8)]


class _MapLayout(NamedTuple):
    """In words: the map's size and its root's place, then the places of a node's children."""

    size: int
    root: int
    left: int
    right: int


_LIBSTDCXX = _MapLayout(size=6, root=2, left=2, right=3)
_LIBCXX = _MapLayout(size=3, root=1, left=0, right=1)
# In both, a node's key is its fifth word, and the value follows.
_KEY = 4


class BufferSizes(Struct):
    c_name = "llama_memory_breakdown_data"
    _fields_ = [("model", c_size_t), ("context", c_size_t), ("compute", c_size_t)]


class ImageLimits(Struct):
    c_name, start = "mtmd_memory_usage", "sizeof(std::map<int, int>)"
    _fields_ = [("image_max_tokens", c_int), ("use_non_causal", c_bool)]


class _Breakdown(MapResult):
    c_name = "std::map<ggml_backend_buffer_type_t, llama_memory_breakdown_data>"


class _ProjectorUsage(MapResult):
    c_name = "mtmd_memory_usage"


_breakdown = Function(
    "llama_get_memory_breakdown",
    _Breakdown,
    "const llama_context *",
    symbol="_Z26llama_get_memory_breakdownPK13llama_context",
)
_projector_usage = Function(
    "mtmd_get_memory_usage",
    _ProjectorUsage,
    c_char_p,
    mtmd_cpp.mtmd_context_params,
    symbol="_Z21mtmd_get_memory_usagePKc19mtmd_context_params",
    library=_MTMD,
)


def buffer_sizes(context: llama_cpp.llama_context_p) -> dict[int, BufferSizes]:
    """By buffer type, for the context and its model."""
    return {key: BufferSizes.from_address(value) for key, value in _entries(_breakdown(context))}


def projector_usage(
    path: str, params: mtmd_cpp.mtmd_context_params
) -> tuple[dict[int, int], ImageLimits]:
    """The bytes on each device, of which there are none if mtmd refuses the file."""
    usage = _projector_usage(os.fsencode(path), params)
    sizes = {key: c_size_t.from_address(value).value for key, value in _entries(usage)}
    if not sizes:
        return {}, ImageLimits()
    return sizes, ImageLimits.from_buffer_copy(usage, _layout(usage).size * _WORD)


def _layout(result: MapResult) -> _MapLayout:
    """The third word is the count in libc++, and the root's address in libstdc++."""
    return _LIBCXX if result.words[2] < mmap.PAGESIZE else _LIBSTDCXX


def _entries(result: MapResult) -> Iterator[tuple[int, int]]:
    """Each key, and the address of its value."""
    layout = _layout(result)
    pending = [result.words[layout.root]] if result.words[2] else []
    while pending:
        if address := pending.pop():
            node = (c_size_t * (_KEY + 1)).from_address(address)
            yield node[_KEY], address + ctypes.sizeof(node)
            pending += node[layout.left], node[layout.right]


# The cache of sliding-window layers


class _MicroBatch(Struct):
    c_name = "llama_ubatch"
    _fields_ = [
        ("", c_uint32),
        ("n_tokens", c_uint32),
        ("", c_uint32 * 4),
        ("", c_void_p * 7),
        ("seq_id_unq", POINTER(c_int32)),
        ("", c_void_p * 7),
    ]


class _Placement(Struct):
    """Each `std::vector` is three pointers, of which the first owns its elements."""

    c_name = "llama_kv_cache::slot_info"
    _fields_ = [("", c_uint32 * 2), ("strm", c_void_p * 3), ("idxs", POINTER(c_void_p) * 3)]


def _getter(owner: str, name: str, result: str) -> Function:
    symbol = f"_ZNK{len(owner)}{owner}{len(name)}{name}Ev"
    return Function(f"{owner}::{name}", f"{result} *", f"const {owner} *", symbol=symbol)


_windows = _getter("llama_kv_cache_iswa", "get_swa", "llama_kv_cache")
_sparse_windows = _getter("llama_kv_cache_dsa_iswa", "get_swa", "llama_kv_cache")
_attention = _getter("llama_memory_hybrid_iswa", "get_mem_attn", "llama_kv_cache_iswa")
_find_slot = Function(
    "llama_kv_cache::find_slot",
    _Placement,
    "const llama_kv_cache *",
    "const llama_ubatch &",
    c_bool,
    symbol="_ZNK14llama_kv_cache9find_slotERK12llama_ubatchb",
)
_delete = Function("operator delete", None, c_void_p, symbol="_ZdlPv")

# For each class of memory, the getters that lead to the window layers' cache, if they have one.
MEMORY_CLASSES: dict[str, tuple[Function, ...]] = {
    "llama_kv_cache": (),
    "llama_kv_cache_dsa": (),
    "llama_kv_cache_dsa_iswa": (_sparse_windows,),
    "llama_kv_cache_dsv4": (),
    "llama_kv_cache_iswa": (_windows,),
    "llama_kv_cache_msa": (),
    "llama_memory_hybrid": (),
    "llama_memory_hybrid_idx": (),
    "llama_memory_hybrid_iswa": (_attention, _windows),
    "llama_memory_recurrent": (),
}
_FIRST_SLOT = ctypes.pointer(c_int32(0))


def window_cache(memory: llama_cpp.llama_memory_t) -> llama_cpp.llama_memory_t | None:
    """None if the window layers have no cache of their own."""
    name = _class_of(memory)
    if name not in MEMORY_CLASSES:
        raise _unavailable(f"This build of llama.cpp has a cache that Corral does not know, {name}")
    if not MEMORY_CLASSES[name]:
        return None
    for getter in MEMORY_CLASSES[name]:
        memory = getter(memory)
    # So that a missing symbol stops the load, and not a step.
    has_room(memory, 1)
    return memory


def has_room(cache: llama_cpp.llama_memory_t, cells: int) -> bool:
    batch = _MicroBatch(n_tokens=cells, seq_id_unq=_FIRST_SLOT)
    found = _find_slot(cache, ctypes.byref(batch), False)
    if lists := found.idxs[0]:
        for owned in (lists[0], lists, found.strm[0]):
            _delete(owned)
    return bool(lists)


def _class_of(instance: int) -> str:
    """What `typeid` gives. The word before an object's virtual table points to its `type_info`."""
    table = c_size_t.from_address(instance).value
    if not (info := c_size_t.from_address(table - _WORD).value):
        raise _unavailable("This build of llama.cpp was compiled without RTTI")
    # Apple keeps a flag in the top bit.
    name = c_size_t.from_address(info + _WORD).value % 2**63
    return ctypes.string_at(name).decode().lstrip("0123456789")


# What the code above takes for granted and its declarations cannot show, by the type concerned.
ASSUMPTIONS = {
    "llama_kv_cache": ["std::is_base_of_v<llama_memory_i, llama_kv_cache>"],
    "llama_kv_cache::slot_info": [
        "std::is_same_v<decltype(llama_kv_cache::slot_info::strm), std::vector<int32_t>>",
        "std::is_same_v<decltype(llama_kv_cache::slot_info::idxs),"
        " std::vector<std::vector<uint32_t>>>",
    ],
    "mtmd_memory_usage": [
        "offsetof(mtmd_memory_usage, backend_mem_usage) == 0",
        "std::is_same_v<decltype(mtmd_memory_usage::backend_mem_usage),"
        " std::map<ggml_backend_dev_t, size_t>>",
    ],
}
