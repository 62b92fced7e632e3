"""The engine's `Runner`, on llama.cpp."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from app.core.loading import Adapter
from app.engine.runner import BatchEntry, Logits, Media, NoRoomError, StepError
from app.llama import states
from app.llama.adapters import Adapters
from app.llama.batch import Batch, floats_at
from app.llama.loaded_model import LoadedModel
from app.llama.vision import ImagePart

_TO_THE_END = -1


class LlamaRunner:
    """Runs batches on a loaded model, and edits its KV cache. `Runner` documents the methods."""

    def __init__(self, model: LoadedModel, adapters: Sequence[Adapter] = ()) -> None:
        assert model.memory
        self.capacity = model.capacity
        self.shortlister = model.shortlister
        self._adapters = Adapters(model, adapters) if adapters else None
        self._context = model.context
        self._memory = model.memory
        self._width = model.vocabulary.size
        self._window = model.window
        self._windows = model.windows
        self._batch = Batch(model)
        self._rows = 0
        # Slots whose recurrent state is in a snapshot until their next pass.
        self._rolled_back: set[int] = set()

    def launch(self, entries: list[BatchEntry]) -> None:
        self._batch.decode(entries)
        self._rows = sum([entry.outputs for entry in entries])
        if self._rolled_back:
            self._rolled_back.difference_update(entry.slot for entry in entries)

    def collect(self) -> Logits:
        if self._rows:
            return floats_at(llama_cpp.llama_get_logits(self._context), self._rows, self._width)
        # A GPU may still be working, and the step's time must include that.
        llama_cpp.llama_synchronize(self._context)
        return np.empty((0, self._width), np.float32)

    def launch_media(self, slot: int, position: int, media: Media) -> None:
        assert isinstance(media, ImagePart)
        if self._windows:
            # A long image takes several passes, and there is no chance to trim between them.
            if len(media.ids) > self.capacity.batch_tokens:
                self._windows.trim()
            if not self._windows.make_room(min(len(media.ids), self.capacity.batch_tokens)):
                raise NoRoomError
        media.decode(self._context, slot, position)
        self._rows = 0

    def use_adapter(self, name: str | None) -> None:
        if self._adapters:
            self._adapters.use(name)

    def can_rewind(self, slot: int, position: int) -> bool:
        if self.capacity.memory != "sliding_window":
            return self.capacity.memory == "attention"
        # Cells behind the window are overwritten whatever the pool's size, and llama.cpp would
        # cut the sequence back regardless.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return oldest == 0 or 0 < oldest <= position - self._window

    def share(self, source: int, target: int, position: int) -> None:
        if source in self._rolled_back:
            self._finish_rollback(source)
        # Recurrent state is only ever shared whole, and some kinds of it abort on a range.
        end = _TO_THE_END if self.capacity.memory == "recurrent" else position
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, end)

    def rewind(self, slot: int, position: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, position, _TO_THE_END):
            raise StepError(f"llama.cpp refused to rewind a sequence to position {position}")
        if position and self.capacity.snapshots:
            self._rolled_back.add(slot)
        else:
            self._rolled_back.discard(slot)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        self._rolled_back.clear()

    def save(self, slot: int) -> memoryview:
        return states.save(self._context, slot)

    def restore(self, slot: int, state: memoryview) -> bool:
        return bool(self._restore(slot, state))

    def state_size(self, slot: int) -> int:
        return states.size(self._context, slot)

    def save_partial(self, slot: int) -> memoryview:
        return states.save(self._context, slot, states.PARTIAL)

    def restore_partial(self, slot: int, state: memoryview) -> bool:
        return bool(self._restore(slot, state, states.PARTIAL))

    def _restore(self, slot: int, state: memoryview, part: int = states.WHOLE) -> int:
        if self._windows:
            self._windows.make_room(min(self._window, self.capacity.cells))
        return states.restore(self._context, slot, state, part)

    def _finish_rollback(self, slot: int) -> None:
        """llama.cpp would share the state from before the rollback, but it saves the right one."""
        if not self.restore_partial(slot, self.save_partial(slot)):
            raise StepError("llama.cpp refused to restore a sequence's own state")
        self._rolled_back.remove(slot)
