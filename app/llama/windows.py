"""Keeps room in the cache of a model's sliding-window layers.

llama.cpp places all of a batch's micro-batches in a dry run, and does not undo the removal of cells
that the later ones push out of their window. The earlier ones would then be computed without them.
So a batch must be one micro-batch. It must also fit, or llama.cpp would split it to reuse cells.

A cell that has left its window is reused only if one sequence owns it. A checkpoint shares all of
its source's cells, so it would pin the whole of a window-sized cache, and be evicted to make room.
No public call sees the window layers alone, so their cache is reached through C++.
"""

import llama_cpp

from app.core.errors import ModelLoadError
from app.llama import private


class Windows:
    """The cache of a model's sliding-window layers."""

    def __init__(self, cache: llama_cpp.llama_memory_t, window: int, slots: int) -> None:
        self._cache = cache
        self._window = window
        self._slots = slots

    @classmethod
    def of(cls, memory: llama_cpp.llama_memory_t, window: int, slots: int) -> "Windows | None":
        """None for a memory that has no such cache."""
        try:
            cache = private.window_cache(memory) if window else None
        except private.UnavailableError as error:
            # Without that cache, the model would now and then give wrong logits.
            raise ModelLoadError(f"Models with a sliding window cannot run. {error}") from None
        return cls(cache, window, slots) if cache else None

    def make_room(self, cells: int) -> bool:
        """Trims only if it must, since until then the old cells let a sequence be rewound."""
        if private.has_room(self._cache, cells):
            return True
        self.trim()
        return private.has_room(self._cache, cells)

    def trim(self) -> None:
        """Leaves each sequence one window, which is what the cache was sized for."""
        for slot in range(self._slots):
            start = llama_cpp.llama_memory_seq_pos_max(self._cache, slot) + 1 - self._window
            if start > 0:
                llama_cpp.llama_memory_seq_rm(self._cache, slot, 0, start)
