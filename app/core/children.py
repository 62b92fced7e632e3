"""How Corral starts its own modules as child processes, and leaves none behind to hold memory."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio.subprocess import Process

# numpy's threads would fight llama.cpp's, and ggml's backtrace handler starts a debugger.
CHILD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}
# A step on the CPU reads every weight once, and with small pages that means a page walk for each
# 4 KB. llama.cpp's buffers come from malloc, which this tells to ask for transparent huge pages.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"

_PR_SET_PDEATHSIG = 1


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module.

    -P keeps a folder called `app` in the working directory from shadowing ours.
    """
    return [sys.executable, "-P", "-m", module, *arguments]


def model_environment() -> dict[str, str]:
    """Return the environment of a child that runs a model. The user's own tunables prevail."""
    tunables = ":".join(filter(None, (_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES"))))
    return os.environ | CHILD_ENVIRONMENT | {"GLIBC_TUNABLES": tunables}


def kill(child: "Process") -> None:
    """`Process.kill` polls first, and so can reap a child whose exit status asyncio waits for."""
    if child.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGKILL)


def die_with_parent() -> None:
    """Have this process killed when its parent dies, even if it is stuck in native code.

    A parent that died before this call is noticed as end-of-file on the child's socket.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    else:
        threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
