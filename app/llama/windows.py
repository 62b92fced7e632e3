"""Frees the cells that have left a sliding window.

llama.cpp reuses such a cell only if one sequence owns it. A checkpoint shares all of its source's
cells, so it would pin the whole of a window-sized cache, and be evicted to make room. No public
call removes cells from the window layers alone, so their cache is reached through C++ getters.
"""

import ctypes
from ctypes import c_void_p

import llama_cpp

from app.llama import ggml

_GET_WINDOWS = "_ZNK19llama_kv_cache_iswa7get_swaEv"
# For each class of memory, by its mangled name, the getters that lead to the window layers' cache.
_PATHS = {
    "19llama_kv_cache_iswa": [_GET_WINDOWS],
    "23llama_kv_cache_dsa_iswa": ["_ZNK23llama_kv_cache_dsa_iswa7get_swaEv"],
    "24llama_memory_hybrid_iswa": ["_ZNK24llama_memory_hybrid_iswa12get_mem_attnEv", _GET_WINDOWS],
}
# An object points two words into the virtual table of its class.
_VTABLE_OFFSET = 2 * ctypes.sizeof(c_void_p)


class Windows:
    """The cache of a model's sliding-window layers."""

    def __init__(self, cache: llama_cpp.llama_memory_t, window: int, slots: int) -> None:
        self._cache = cache
        self._window = window
        self._slots = slots

    @classmethod
    def of(cls, memory: llama_cpp.llama_memory_t, window: int, slots: int) -> "Windows | None":
        """None for a memory that has no such cache."""
        vtable = c_void_p.from_address(memory).value
        for name, getters in _PATHS.items():
            if vtable == ggml.address_of(f"_ZTV{name}") + _VTABLE_OFFSET:
                for getter in getters:
                    memory = ggml.bind(getter, c_void_p, c_void_p)(memory)
                return cls(memory, window, slots)
        return None

    def trim(self) -> None:
        """Leaves each sequence one window, which is what the cache was sized for."""
        for slot in range(self._slots):
            start = llama_cpp.llama_memory_seq_pos_max(self._cache, slot) + 1 - self._window
            if start > 0:
                llama_cpp.llama_memory_seq_rm(self._cache, slot, 0, start)
