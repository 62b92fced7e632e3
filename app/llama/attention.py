"""Which attention kernel a context runs, read from its compute graph.

llama.cpp chooses by what the devices support, and has no getter for the outcome.
"""

import ctypes
from ctypes import c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import llama_cpp

from app.core.errors import OutOfMemoryError
from app.core.loading import LoadOptions
from app.llama import ggml, library, log

# Flash attention's optional input that lists the cells of each sequence.
_KV_ROWS = 5
_UNQUANTISED = {"f32", "f16", "bf16"}


class _Node(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = [
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", c_int),
        ("parameters", c_int32 * 16),
        ("flags", c_int32),
        ("inputs", c_void_p * 10),
    ]


_reserve_graph = ggml.bind(
    "_Z19llama_graph_reserveP13llama_contextjjj", c_void_p, c_void_p, c_uint32, c_uint32, c_uint32
)
_node_count = ggml.bind("ggml_graph_n_nodes", c_int, c_void_p)
_node_at = ggml.bind("ggml_graph_node", c_void_p, c_void_p, c_int)
_operation_name = ggml.bind("ggml_op_name", c_char_p, c_int)


def idle_cells_cost_time(context: llama_cpp.llama_context_p, options: LoadOptions) -> bool:
    """Whether a step pays for cells that none of its sequences holds."""
    if llama_cpp.llama_model_is_recurrent(llama_cpp.llama_get_model(context)):
        return False
    # CUDA's per-sequence kernel converts the whole of a quantised cache at every step.
    is_quantised = not {options.cache_type_k, options.cache_type_v} <= _UNQUANTISED
    if is_quantised and "CUDA" in map(library.backend_of, options.devices):
        return True
    return not _attends_per_sequence(context, options)


def _attends_per_sequence(context: llama_cpp.llama_context_p, options: LoadOptions) -> bool:
    # The worst case, as llama.cpp reserved it. A smaller graph would replace that reservation.
    tokens = llama_cpp.llama_n_ubatch(context)
    outputs = min(tokens, options.max_outputs)
    graph = _reserve_graph(context, tokens, llama_cpp.llama_n_seq_max(context), outputs)
    if not graph:
        raise OutOfMemoryError(f"llama.cpp cannot reserve its graph: {log.last_errors()}")
    nodes = (_Node.from_address(_node_at(graph, index)) for index in range(_node_count(graph)))
    return any(
        node.inputs[_KV_ROWS] and _operation_name(node.operation) == b"FLASH_ATTN_EXT"
        for node in nodes
    )
