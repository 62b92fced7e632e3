"""Tables that llama.cpp reads from disk row by row. It counts them as weights all the same."""

from app.core.devices import HOST
from app.core.loading import LoadOptions, MemoryUse
from app.llama import library
from app.llama.handles import file_parts
from app.llama.tensors import read_tensors

ARCHITECTURES = {"deepseek41", "gemma4", "qwen4exp"}
_TABLE = "per_layer_token_embd.weight"
_LARGEST_LOADED = 4 * 2**30


def on_demand_credit(path: str, architecture: str, options: LoadOptions) -> tuple[MemoryUse, ...]:
    """A negative use, which takes such a table out of llama.cpp's figures."""
    if architecture not in ARCHITECTURES:
        return ()
    tensors = (each for part in file_parts(path) for each in read_tensors(part) or ())
    size = sum(tensor.size for tensor in tensors if tensor.name == _TABLE)
    if size <= _LARGEST_LOADED:
        return ()
    # Beside an integrated GPU, other than Apple's, llama.cpp maps nothing unless it is told to.
    gpus = library.devices(options.devices)
    is_integrated = any(gpu.type == "igpu" and gpu.backend != "MTL" for gpu in gpus)
    is_mapped = not is_integrated or options.page_weights or (options.mmap and options.mlock)
    return (MemoryUse(HOST, "weights", -size),) if is_mapped else ()
