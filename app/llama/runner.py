"""The engine's `Runner`, on llama.cpp."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from app.core.loading import Adapter
from app.engine.runner import BatchEntry, Logits, Media, NoRoomError, StepError
from app.llama.adapters import Adapters
from app.llama.batch import Batch, floats_at
from app.llama.loaded_model import LoadedModel
from app.llama.vision import ImagePart
from app.llama.windows import Windows

_BYTES = ctypes.POINTER(ctypes.c_uint8)
_TO_THE_END = -1
_WHOLE, _PARTIAL = 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class LlamaRunner:
    """Runs batches on a loaded model, and edits its KV cache. `Runner` documents the methods."""

    def __init__(self, model: LoadedModel, adapters: Sequence[Adapter] = ()) -> None:
        assert model.memory
        self.capacity = model.capacity
        self._adapters = Adapters(model, adapters)
        self._context = model.context
        self._memory = model.memory
        self._width = model.vocabulary.size
        self._window = llama_cpp.llama_model_n_swa(model.handle)
        self._batch = Batch(model.context, model.capacity.batch_tokens)
        self._rows = 0
        self._short_windows = None
        if not model.options.full_sliding_window:
            self._short_windows = Windows.of(model.memory, self._window, model.capacity.slots)

    def launch(self, entries: list[BatchEntry]) -> None:
        try:
            self._batch.decode(entries)
        except NoRoomError:
            if not self._short_windows:
                raise
            # Only now, since until they are trimmed the old cells let a sequence be rewound.
            self._short_windows.trim()
            self._batch.decode(entries)
        self._rows = sum([entry.outputs for entry in entries])

    def collect(self) -> Logits:
        if self._rows:
            return floats_at(llama_cpp.llama_get_logits(self._context), self._rows, self._width)
        # A GPU may still be working, and the step's time must include that.
        llama_cpp.llama_synchronize(self._context)
        return np.empty((0, self._width), np.float32)

    def launch_media(self, slot: int, position: int, media: Media) -> None:
        assert isinstance(media, ImagePart)
        if self._short_windows:
            self._short_windows.trim()
        media.decode(self._context, slot, position)
        self._rows = 0

    def use_adapter(self, name: str | None) -> None:
        self._adapters.use(name)

    def can_rewind(self, slot: int, position: int) -> bool:
        if self.capacity.memory != "sliding_window":
            return self.capacity.memory == "attention"
        # Cells behind the window are overwritten whatever the pool's size, and llama.cpp would
        # cut the sequence back regardless.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return oldest == 0 or 0 < oldest <= position - self._window

    def share(self, source: int, target: int, position: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, position)

    def rewind(self, slot: int, position: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, position, _TO_THE_END):
            raise StepError(f"llama.cpp refused to rewind a sequence to position {position}")

    def save(self, slot: int) -> memoryview:
        return self._save(slot, _WHOLE)

    def restore(self, slot: int, state: memoryview) -> bool:
        return self._restore(slot, state, _WHOLE)

    def state_size(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._context, slot))

    def save_partial(self, slot: int) -> memoryview:
        return self._save(slot, _PARTIAL)

    def restore_partial(self, slot: int, state: memoryview) -> bool:
        return self._restore(slot, state, _PARTIAL)

    def _save(self, slot: int, flags: int) -> memoryview:
        state = np.empty(
            llama_cpp.llama_state_seq_get_size_ext(self._context, slot, flags), np.uint8
        )
        size = llama_cpp.llama_state_seq_get_data_ext(
            self._context, state.ctypes.data_as(_BYTES), len(state), slot, flags
        )
        return state[:size].data

    def _restore(self, slot: int, state: memoryview, flags: int) -> bool:
        if self._short_windows:
            self._short_windows.trim()
        data = np.frombuffer(state, np.uint8).ctypes.data_as(_BYTES)
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(self._context, data, len(state), slot, flags)
        )
