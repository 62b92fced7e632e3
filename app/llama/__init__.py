"""The only importer of llama_cpp.

It is first loaded here, so that a missing GPU library gives its cause and not a traceback.

An assertion in llama.cpp ends the worker, so sizes, token ids and images are checked first. Corral
also avoids three features that can abort: the grammar sampler, samplers that read rows of logits
by themselves, and shifting the KV cache's positions.
"""

import re
import sys

# Where each library comes from, by a pattern for the start of its name.
_ORIGINS = {
    r"libcuda\.": "the NVIDIA driver. Install the driver, or start the container with `--gpus all`",
    "libcudart|libcublas": (
        "the CUDA toolkit. Install it, or add its lib64 folder to LD_LIBRARY_PATH"
    ),
    "libamdhip|libhipblas|librocblas": "ROCm. Install it, or add its lib folder to LD_LIBRARY_PATH",
    "libvulkan": "the Vulkan loader. Install the package libvulkan1",
}


def explain(failure: str) -> str | None:
    """What to do about a library that the loader did not find."""
    for pattern, origin in _ORIGINS.items():
        if missing := re.search(rf"((?:{pattern})\S*): cannot open shared object file", failure):
            return (
                f"This build needs {missing[1]}, which comes with {origin}. To run without a GPU, "
                "use `make install BACKEND=cpu` or the CPU image."
            )
    return None


try:
    import llama_cpp  # noqa: F401
except RuntimeError as error:
    if reason := explain(str(error)):
        # Every importer is a child process, and its parent quotes the last line that it wrote.
        sys.exit(reason)
    raise
