"""Copies a slot's state out of a context, and back in."""

import ctypes

import llama_cpp
import numpy as np

_BYTES = ctypes.POINTER(ctypes.c_uint8)
WHOLE = llama_cpp.LLAMA_STATE_SEQ_FLAGS_NONE
# Only what cannot be rewound: sliding windows and recurrent state.
PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def size(context: llama_cpp.llama_context_p, slot: int, part: int = WHOLE) -> int:
    return int(llama_cpp.llama_state_seq_get_size_ext(context, slot, part))


def save(
    context: llama_cpp.llama_context_p, slot: int, part: int = WHOLE, trailer: bytes = b""
) -> memoryview:
    """The state, followed by `trailer`. A state can be gigabytes, so it is not copied again."""
    most = size(context, slot, part)
    state = np.empty(most + len(trailer), np.uint8)
    data = state.ctypes.data_as(_BYTES)
    end = llama_cpp.llama_state_seq_get_data_ext(context, data, most, slot, part)
    state[end : end + len(trailer)] = np.frombuffer(trailer, np.uint8)
    return state[: end + len(trailer)].data


def restore(
    context: llama_cpp.llama_context_p, slot: int, state: memoryview, part: int = WHOLE
) -> int:
    """The number of bytes that were read, which is 0 on failure. Any trailer is left unread."""
    data = np.frombuffer(state, np.uint8).ctypes.data_as(_BYTES)
    return int(llama_cpp.llama_state_seq_set_data_ext(context, data, len(state), slot, part))
