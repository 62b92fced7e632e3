"""Which attention kernel a context is allowed, and which one it runs.

llama.cpp chooses by what the devices support, and has no getter for the outcome. So that is read
from the compute graph.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

from app.core.errors import OutOfMemoryError
from app.core.loading import LoadOptions
from app.llama import library, log, private

# Flash attention's optional input that lists the cells of each sequence.
_KV_ROWS = 5
_DISABLE_KV_ROWS = "LLAMA_KV_ROWS_DISABLE"
# The quantised types of K and V for which CUDA's kernel for a lone stream is compiled.
_READ_DIRECTLY = {("q8_0", "q8_0"), ("q4_0", "q4_0")}


def uses_kv_rows(options: LoadOptions) -> bool:
    """Whether llama.cpp may attend per sequence.

    On CUDA that takes a kernel which first converts every cell in use to F16. Without it, a lone
    stream reads some quantised caches as they are. The rest are converted on most cards either way.
    """
    if options.kv_rows is not None:
        return options.kv_rows
    is_direct = (options.cache_type_k, options.cache_type_v) in _READ_DIRECTLY
    return _DISABLE_KV_ROWS not in os.environ and not (is_direct and _attends_on_cuda(options))


@contextmanager
def choosing_kv_rows(options: LoadOptions) -> Iterator[None]:
    """llama.cpp takes this choice only from the environment, as it makes a context."""
    is_allowed = uses_kv_rows(options)
    inherited = os.environ.pop(_DISABLE_KV_ROWS, None)
    if not is_allowed:
        os.environ[_DISABLE_KV_ROWS] = "1"
    try:
        yield
    finally:
        os.environ.pop(_DISABLE_KV_ROWS, None)
        if inherited is not None:
            os.environ[_DISABLE_KV_ROWS] = inherited


def idle_cells_cost_time(context: llama_cpp.llama_context_p, options: LoadOptions) -> bool:
    """Whether a step pays for cells that none of its sequences holds."""
    if llama_cpp.llama_model_is_recurrent(llama_cpp.llama_get_model(context)):
        return False
    # CUDA's per-sequence kernel converts any other type at every step, idle cells included.
    if {options.cache_type_k, options.cache_type_v} != {"f16"} and _attends_on_cuda(options):
        return True
    try:
        return not _attends_per_sequence(context, options)
    except private.UnavailableError as error:
        log.warn_once(f"Fewer idle prefixes are kept, in case they slow attention. {error}")
        return True


def _attends_on_cuda(options: LoadOptions) -> bool:
    is_offloaded = options.offload_kv and options.gpu_layers != 0
    return is_offloaded and "CUDA" in map(library.backend_of, options.devices)


def _attends_per_sequence(context: llama_cpp.llama_context_p, options: LoadOptions) -> bool:
    # The worst case, as llama.cpp reserved it. A smaller graph would replace that reservation.
    tokens = llama_cpp.llama_n_ubatch(context)
    outputs = min(tokens, options.max_outputs)
    graph = private.reserve_graph(context, tokens, llama_cpp.llama_n_seq_max(context), outputs)
    if not graph:
        raise OutOfMemoryError(f"llama.cpp cannot reserve its graph: {log.last_errors()}")
    return any(inputs[_KV_ROWS] for inputs in private.inputs_of(graph, b"FLASH_ATTN_EXT"))
