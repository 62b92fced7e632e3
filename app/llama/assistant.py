"""Gemma 4's MTP head, its assistant: a few layers that attend over the model's own KV cache.

It writes nothing there, so it needs no part of a prompt but the model's last hidden state. Its
context shares the model's cells, and must never be cleared.
"""

from contextlib import suppress

import numpy as np

from app.engine.runner import BatchEntry, NoRoomError, StepError
from app.llama.head import Head, Hidden
from app.llama.loaded_model import LoadedModel


class Assistant(Head):
    """Keeps the hidden states behind each slot's last logits, and drafts from them."""

    # Gemma 4's smaller models skip their last layers for the other tokens.
    follows_every_token = False

    def __init__(self, head: LoadedModel) -> None:
        super().__init__(head, is_cropped=True)
        # By slot, then by the position that follows each. A rewind may stop at any of a draft's.
        self._hidden: dict[int, dict[int, Hidden]] = {}

    def follow(self, entry: BatchEntry, hidden: Hidden) -> None:
        first = entry.position + len(entry.tokens) - len(hidden) + 1
        self._hidden[entry.slot] = dict(enumerate(hidden.copy(), first))

    def draft(self, entries: list[BatchEntry], count: int) -> list[list[int]]:
        """See `DraftHead`. It was trained with every drafted token at the first one's position."""
        known = (self._hidden.get(entry.slot, {}).get(entry.position) for entry in entries)
        hidden = np.array([self._blank if row is None else row for row in known])
        drafts: list[list[int]] = [[] for _ in entries]
        with suppress(NoRoomError, StepError):
            for _ in range(count):
                tokens, hidden = self._predict(entries, hidden)
                for draft, token in zip(drafts, tokens, strict=True):
                    draft.append(token)
                entries = [
                    BatchEntry(entry.slot, entry.position, [token], 1)
                    for entry, token in zip(entries, tokens, strict=True)
                ]
        return drafts

    def share(self, source: int, target: int, position: int) -> None:
        self._hidden[target] = self._hidden.get(source, {})
        self.rewind(target, position)

    def rewind(self, slot: int, position: int) -> None:
        row = self._hidden.pop(slot, {}).get(position)
        if row is not None:
            self._hidden[slot] = {position: row.copy()}

    def clear(self) -> None:
        self._hidden.clear()

    def state_size(self, slot: int) -> int:
        return 0

    def save(self, slot: int) -> bytes:
        """Nothing, since a restored slot computes a token before it drafts."""
        return b""

    def restore(self, slot: int, state: memoryview) -> None:
        self._hidden.pop(slot, None)
