"""How Corral starts its own modules as child processes."""

import os
import sys

# numpy's threads would fight llama.cpp's, and ggml's backtrace handler starts a debugger.
CHILD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}
# A step on the CPU reads every weight once, and with small pages that means a page walk for each
# 4 KB. llama.cpp's buffers come from malloc, which this tells to ask for transparent huge pages.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module.

    -P keeps a folder called `app` in the working directory from shadowing ours.
    """
    return [sys.executable, "-P", "-m", module, *arguments]


def model_environment() -> dict[str, str]:
    """Return the environment of a child that runs a model. The user's own tunables prevail."""
    tunables = ":".join(filter(None, (_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES"))))
    return os.environ | CHILD_ENVIRONMENT | {"GLIBC_TUNABLES": tunables}
