"""Which attention kernel a context runs, read from its compute graph.

llama.cpp chooses by what the devices support, and has no getter for the outcome.
"""

import llama_cpp

from app.core.errors import OutOfMemoryError
from app.core.loading import LoadOptions
from app.llama import library, log, private

# Flash attention's optional input that lists the cells of each sequence.
_KV_ROWS = 5
_UNQUANTISED = {"f32", "f16", "bf16"}


def idle_cells_cost_time(context: llama_cpp.llama_context_p, options: LoadOptions) -> bool:
    """Whether a step pays for cells that none of its sequences holds."""
    if llama_cpp.llama_model_is_recurrent(llama_cpp.llama_get_model(context)):
        return False
    # CUDA's per-sequence kernel converts the whole of a quantised cache at every step.
    is_quantised = not {options.cache_type_k, options.cache_type_v} <= _UNQUANTISED
    if is_quantised and "CUDA" in map(library.backend_of, options.devices):
        return True
    try:
        return not _attends_per_sequence(context, options)
    except private.UnavailableError as error:
        log.warn_once(f"Fewer idle prefixes are kept, in case they slow attention. {error}")
        return True


def _attends_per_sequence(context: llama_cpp.llama_context_p, options: LoadOptions) -> bool:
    # The worst case, as llama.cpp reserved it. A smaller graph would replace that reservation.
    tokens = llama_cpp.llama_n_ubatch(context)
    outputs = min(tokens, options.max_outputs)
    graph = private.reserve_graph(context, tokens, llama_cpp.llama_n_seq_max(context), outputs)
    if not graph:
        raise OutOfMemoryError(f"llama.cpp cannot reserve its graph: {log.last_errors()}")
    return any(inputs[_KV_ROWS] for inputs in private.inputs_of(graph, b"FLASH_ATTN_EXT"))
