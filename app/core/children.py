"""How Corral starts its own modules as child processes."""

import sys

# numpy's threads would fight llama.cpp's, and ggml's backtrace handler starts a debugger.
CHILD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps a folder called `app` in the working directory from shadowing ours."""
    return [sys.executable, "-P", "-m", module, *arguments]
