"""Keeps room in the cache of a model's sliding-window layers.

llama.cpp places all of a batch's micro-batches in a dry run, and does not undo the removal of cells
that the later ones push out of their window. The earlier ones would then be computed without them.
So a batch must be one micro-batch. It must also fit, or llama.cpp would split it to reuse cells.

A cell that has left its window is reused only if one sequence owns it. A checkpoint shares all of
its source's cells, so it would pin the whole of a window-sized cache, and be evicted to make room.
No public call sees the window layers alone, so their cache is reached through C++.
"""

import ctypes
from ctypes import POINTER, c_bool, c_int32, c_uint32, c_void_p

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


class _MicroBatch(ctypes.Structure):
    """The start of `llama_ubatch`. `find_slot` reads only the two named fields."""

    _fields_ = [
        ("", c_uint32),
        ("tokens", c_uint32),
        ("", c_uint32 * 4),
        ("", c_void_p * 7),
        ("slots", POINTER(c_int32)),
    ]


class _Placement(ctypes.Structure):
    """`slot_info`. Each `std::vector` is three pointers, of which the first owns its elements."""

    _fields_ = [("", c_uint32 * 2), ("streams", c_void_p * 3), ("cells", POINTER(c_void_p) * 3)]


_find_slot = ggml.bind(
    "_ZNK14llama_kv_cache9find_slotERK12llama_ubatchb",
    _Placement,
    c_void_p,
    POINTER(_MicroBatch),
    c_bool,
)
_delete = ggml.bind("_ZdlPv", None, c_void_p)


class Windows:
    """The cache of a model's sliding-window layers."""

    def __init__(self, cache: llama_cpp.llama_memory_t, window: int, slots: int) -> None:
        self._cache = cache
        self._window = window
        self._slots = slots
        self._batch = _MicroBatch(slots=ctypes.pointer(c_int32(0)))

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

    def make_room(self, cells: int) -> bool:
        """Trims only if it must, since until then the old cells let a sequence be rewound."""
        if self._has_room(cells):
            return True
        self.trim()
        return self._has_room(cells)

    def trim(self) -> None:
        """Leaves each sequence one window, which is what the cache was sized for."""
        for slot in range(self._slots):
            start = llama_cpp.llama_memory_seq_pos_max(self._cache, slot) + 1 - self._window
            if start > 0:
                llama_cpp.llama_memory_seq_rm(self._cache, slot, 0, start)

    def _has_room(self, cells: int) -> bool:
        self._batch.tokens = cells
        found = _find_slot(self._cache, self._batch, False)
        if lists := found.cells[0]:
            for owned in (lists[0], lists, found.streams[0]):
                _delete(owned)
        return bool(lists)
