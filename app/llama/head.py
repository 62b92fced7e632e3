"""A multi-token-prediction (MTP) head: one more layer that guesses the model's next tokens.

Its input at each position is that position's token and the model's hidden state at the one before.
It attends over a KV cache of its own, which has the same slots and positions as the model's.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from app.core.devices import HOST
from app.core.loading import LoadOptions, MemoryUse
from app.engine.runner import BatchEntry, NoRoomError, StepError, is_poisoned
from app.llama import states
from app.llama.batch import Batch, floats_at
from app.llama.head_files import CROPPED_STATES
from app.llama.loaded_model import LoadedModel

Hidden = NDArray[np.float32]

# Tokens wait for the next draft's first pass, or until there are this many. So a head that is not
# drafting costs one small pass in this many steps.
_LONGEST_BACKLOG = 32
_TO_THE_END = -1


@dataclass(slots=True)
class _Backlog:
    """The tokens of one slot that the model has computed and the head has not."""

    # The position of the first token. The head's cells for the slot, if it has any, end here.
    start: int
    # The model's hidden state before each token, and then the one after the last.
    hidden: list[Hidden]
    tokens: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def drop(self, count: int) -> None:
        self.start += count
        del self.tokens[:count], self.hidden[:count]


class Head(ABC):
    """Follows a model's slots, and drafts from them. It never fails a step."""

    # If not, it needs the model's hidden states only for the tokens that have logits.
    follows_every_token = True

    def __init__(self, head: LoadedModel, *, is_cropped: bool) -> None:
        self._context = head.context
        self._batch = Batch(head)
        self._vocabulary_size = head.vocabulary.size
        self._is_cropped = is_cropped
        llama_cpp.llama_set_embeddings_nextn(head.context, True, is_cropped)
        self.width: int = llama_cpp.llama_model_n_embd_out(head.handle)
        # Stands in for a hidden state that is not known, as before the first token.
        self._blank: Hidden = np.zeros(self.width, np.float32)

    @abstractmethod
    def follow(self, entry: BatchEntry, hidden: Hidden) -> None:
        """Take in an entry that the model has computed, with the hidden states after its tokens."""

    @abstractmethod
    def draft(self, entries: list[BatchEntry], count: int) -> list[list[int]]: ...

    @abstractmethod
    def share(self, source: int, target: int, position: int) -> None: ...

    @abstractmethod
    def rewind(self, slot: int, position: int) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def state_size(self, slot: int) -> int: ...

    @abstractmethod
    def save(self, slot: int) -> bytes: ...

    @abstractmethod
    def restore(self, slot: int, state: memoryview) -> None: ...

    def _predict(self, entries: list[BatchEntry], hidden: Hidden) -> tuple[list[int], Hidden]:
        """For each entry, the likeliest next token and the head's own last hidden state."""
        self._batch.decode(entries, hidden, is_hidden=True)
        pointer = llama_cpp.llama_get_logits(self._context)
        if is_poisoned(logits := floats_at(pointer, len(entries), self._vocabulary_size)):
            self.clear()
            raise StepError("the head computed a NaN")
        sizes = [1 if self._is_cropped else len(entry.tokens) for entry in entries]
        rows = hidden_states(self._context, sum(sizes), self.width)
        return logits.argmax(axis=1).tolist(), rows[[end - 1 for end in accumulate(sizes)]]


class MtpHead(Head):
    """A head with a KV cache of its own.

    Where it lacks part of a slot, such as an image, it starts again after that part, and its drafts
    are only less likely to be right.
    """

    def __init__(self, head: LoadedModel) -> None:
        super().__init__(head, is_cropped=head.architecture in CROPPED_STATES)
        assert head.memory
        self._memory = head.memory
        self._batch_tokens = head.capacity.batch_tokens
        self._backlogs = [_Backlog(0, [self._blank]) for _ in range(head.capacity.slots)]

    def follow(self, entry: BatchEntry, hidden: Hidden) -> None:
        backlog = self._backlog_at(entry.slot, entry.position)
        backlog.tokens += entry.tokens
        backlog.hidden += [row.copy() for row in hidden]
        # A draft stays in the backlog, so that a rewind into it finds the hidden state there.
        settled = len(backlog.tokens) - max(entry.outputs - 1, 0)
        if settled >= _LONGEST_BACKLOG:
            self._catch_up(entry.slot, settled)

    def draft(self, entries: list[BatchEntry], count: int) -> list[list[int]]:
        """See `DraftHead`. The first pass also takes the backlogs."""
        backlogs = [self._backlog_at(entry.slot, entry.position) for entry in entries]
        if sum(len(backlog.hidden) for backlog in backlogs) > self._batch_tokens:
            for entry in entries:
                self._catch_up(entry.slot)
        hidden = np.array([row for backlog in backlogs for row in backlog.hidden])
        entries = [
            BatchEntry(entry.slot, backlog.start, backlog.tokens + entry.tokens, 1)
            for entry, backlog in zip(entries, backlogs, strict=True)
        ]
        drafts: list[list[int]] = [[] for _ in entries]
        with suppress(NoRoomError, StepError):
            for _ in range(count):
                tokens, hidden = self._predict(entries, hidden)
                for entry, draft, token in zip(entries, drafts, tokens, strict=True):
                    draft.append(token)
                    entry.position += len(entry.tokens)
                    entry.tokens = [token]
        for entry, backlog, draft in zip(entries, backlogs, drafts, strict=True):
            if draft:
                backlog.drop(len(backlog.tokens))
            # The drafted cells came from the head's own hidden states, not from the model's.
            self._remove(entry.slot, backlog.start)
        return drafts

    def share(self, source: int, target: int, position: int) -> None:
        self._catch_up(source)
        backlog = self._backlogs[source]
        # A hybrid is only ever shared whole, and `qwen4exp` aborts on a range.
        end = position if position < backlog.start else _TO_THE_END
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, end)
        hidden = backlog.hidden[0] if position == backlog.start else self._blank
        self._backlogs[target] = _Backlog(min(position, backlog.start), [hidden])

    def rewind(self, slot: int, position: int) -> None:
        backlog = self._backlogs[slot]
        if (kept := position - backlog.start) >= 0:
            del backlog.tokens[kept:], backlog.hidden[kept + 1 :]
        else:
            self._remove(slot, position)
            self._backlogs[slot] = _Backlog(position, [self._blank])

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        self._backlogs = [_Backlog(0, [self._blank]) for _ in self._backlogs]

    def state_size(self, slot: int) -> int:
        self._catch_up(slot)
        return self._blank.nbytes + states.size(self._context, slot)

    def save(self, slot: int) -> bytes:
        """The last hidden state, then the head's cells."""
        self._catch_up(slot)
        return self._backlogs[slot].hidden[0].tobytes() + states.save(self._context, slot)

    def restore(self, slot: int, state: memoryview) -> None:
        """Fill an empty slot. It stays empty if `state` is, or if it has another head's shape."""
        size = self._blank.nbytes
        if len(state) > size and states.restore(self._context, slot, state[size:]):
            end = llama_cpp.llama_memory_seq_pos_max(self._memory, slot) + 1
            hidden = np.frombuffer(state[:size], np.float32).copy()
            self._backlogs[slot] = _Backlog(end, [hidden if end else self._blank])

    def _backlog_at(self, slot: int, position: int) -> _Backlog:
        """llama.cpp allows no gap in a slot's positions, so after one the head starts again."""
        if self._backlogs[slot].end != position:
            self._remove(slot, 0)
            self._backlogs[slot] = _Backlog(position, [self._blank])
        return self._backlogs[slot]

    def _catch_up(self, slot: int, count: int | None = None) -> None:
        """Compute the backlog, or its first `count` tokens."""
        backlog = self._backlogs[slot]
        left = len(backlog.tokens) if count is None else count
        while size := min(left, self._batch_tokens):
            entry = BatchEntry(slot, backlog.start, backlog.tokens[:size], 0)
            try:
                self._batch.decode([entry], np.array(backlog.hidden[:size]), is_hidden=True)
            except (NoRoomError, StepError):
                self._remove(slot, 0)
            backlog.drop(size)
            left -= size

    def _remove(self, slot: int, position: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, position, _TO_THE_END):
            # The head of `qwen4exp` has an empty recurrent state, which cannot move back while
            # slots share it. Restoring it gives the slot one of its own.
            state = states.save(self._context, slot, states.PARTIAL)
            states.restore(self._context, slot, state, states.PARTIAL)
            llama_cpp.llama_memory_seq_rm(self._memory, slot, position, _TO_THE_END)


def hidden_states(context: llama_cpp.llama_context_p, rows: int, width: int) -> Hidden:
    """Those of a context's last pass, in the order of its tokens, until its next pass."""
    return floats_at(llama_cpp.llama_get_embeddings_nextn(context), rows, width)


def hidden_state_memory(model: llama_cpp.llama_model_p, options: LoadOptions) -> MemoryUse:
    """The hidden states on their way from the model to its head, which llama.cpp does not count."""
    rows = 2 * options.batch_size + options.for_head().batch_size
    rows += options.max_sequences * _LONGEST_BACKLOG
    width = llama_cpp.llama_model_n_embd_out(model)
    return MemoryUse(HOST, "compute", rows * width * np.float32().nbytes)
