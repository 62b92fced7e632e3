"""The `Runner` of a model that has a multi-token-prediction head."""

from collections.abc import Sequence

import llama_cpp

from app.core.loading import Adapter
from app.engine.runner import BatchEntry, Logits, Media, is_poisoned
from app.llama import states
from app.llama.assistant import Assistant
from app.llama.head import Head, MtpHead, hidden_states
from app.llama.head_files import ASSISTANT
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner


def head_of(loaded: LoadedModel) -> Head:
    return Assistant(loaded) if loaded.architecture == ASSISTANT else MtpHead(loaded)


class RunnerWithHead(LlamaRunner):
    """Repeats every change to the model's slots on its head's, so the engine need not know of it.

    The head's part of a saved state comes last, where a runner without a head does not read it.
    """

    def __init__(self, model: LoadedModel, head: Head, adapters: Sequence[Adapter] = ()) -> None:
        super().__init__(model, adapters)
        self._head = head
        self._launched: list[BatchEntry] = []
        llama_cpp.llama_set_embeddings_nextn(model.context, True, not head.follows_every_token)

    def launch(self, entries: list[BatchEntry]) -> None:
        super().launch(entries)
        self._launched = entries

    def launch_media(self, slot: int, position: int, media: Media) -> None:
        super().launch_media(slot, position, media)
        self._launched = []

    def collect(self) -> Logits:
        logits = super().collect()
        is_whole = self._head.follows_every_token
        sizes = [len(entry.tokens) if is_whole else entry.outputs for entry in self._launched]
        if rows := sum(sizes):
            hidden = hidden_states(self._context, rows, self._head.width)
            for entry, size in zip(self._launched, sizes, strict=True):
                if not is_poisoned(own := hidden[:size]):
                    self._head.follow(entry, own)
                hidden = hidden[size:]
        return logits

    def share(self, source: int, target: int, position: int) -> None:
        super().share(source, target, position)
        self._head.share(source, target, position)

    def rewind(self, slot: int, position: int) -> None:
        super().rewind(slot, position)
        self._head.rewind(slot, position)

    def clear(self) -> None:
        super().clear()
        self._head.clear()

    def state_size(self, slot: int) -> int:
        return super().state_size(slot) + self._head.state_size(slot)

    def save(self, slot: int) -> memoryview:
        return states.save(self._context, slot, trailer=self._head.save(slot))

    def restore(self, slot: int, state: memoryview) -> bool:
        if size := self._restore(slot, state):
            self._head.restore(slot, state[size:])
        return bool(size)
