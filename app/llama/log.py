"""llama.cpp's log: errors are kept to be quoted, and warnings that a user can act on are shown."""

import ctypes
import sys
from collections import deque
from functools import cache

import llama_cpp
from llama_cpp import mtmd_cpp

from app.llama import private

# The package's own callback has the levels wrong, and hides errors.
_WARNING, _ERROR = private.GGML_LOG_LEVEL_WARN, private.GGML_LOG_LEVEL_ERROR
_CONTINUED = private.GGML_LOG_LEVEL_CONT
_ERRORS_QUOTED = 4
_FALSE_ALARMS = (
    # llama.cpp takes the size of the shared cache for the length of one sequence.
    "possible training context overflow",
    # Faults in a file's vocabulary that llama.cpp has already put right.
    "special_eos_id is not in special_eog_ids",
    "was not control-type",
    "token from EOG list",
    # An optional kernel that the backend lacks, such as per-sequence attention on Vulkan.
    "(usually due to missing support)",
    "not supported, set to disabled",
    # What the settings or the placement asked for.
    "using full-size SWA cache",
    "tensor overrides to CPU are used with mmap enabled",
    "model default pooling_type is",
    # Notes on an architecture, which are true of every load of it.
    "model has unused tensor",
    "setting new yarn_attn_factor",
    # Gemma 4's assistant reads its model's cache.
    "sharing with layer",
    "to match the shared source cache",
    # The scheduler makes room and tries again.
    "failed to find a memory slot",
)

_errors: deque[str] = deque(maxlen=_ERRORS_QUOTED)
# The level of the line that is being written, or 0 if it is not shown.
_level = 0


def capture() -> None:
    """Take over the log, and forget earlier errors."""
    llama_cpp.llama_log_set(_callback, ctypes.c_void_p())
    mtmd_cpp.mtmd_helper_log_set(_callback, ctypes.c_void_p())
    _errors.clear()


def last_errors() -> str:
    """Why a call failed: llama.cpp itself returns only NULL."""
    return "; ".join(error.strip() for error in _errors)


@cache
def warn_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _record(level: int, raw: bytes, _: object) -> None:
    global _level
    text = raw.decode(errors="replace")
    if level != _CONTINUED:
        is_false_alarm = level == _WARNING and any(alarm in text for alarm in _FALSE_ALARMS)
        _level = 0 if is_false_alarm else level
    if _level == _ERROR:
        _errors.append(_errors.pop() + text if level == _CONTINUED and _errors else text)
    if _level in (_WARNING, _ERROR):
        print(text, end="", file=sys.stderr, flush=True)


_callback = llama_cpp.llama_log_callback(_record)
