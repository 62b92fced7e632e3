"""A reusable `llama_batch` over numpy arrays, so that it is filled in bulk."""

import ctypes
import math

import llama_cpp
import numpy as np

from app.engine.runner import BatchEntry, Logits, NoRoomError, StepError
from app.llama import log
from app.llama.loaded_model import LoadedModel

_INTS = ctypes.POINTER(ctypes.c_int32)
_NO_ROOM = 1


class Batch:
    """Fills the arrays from batch entries, and calls `llama_decode` on them."""

    def __init__(self, model: LoadedModel) -> None:
        self._context, self._windows = model.context, model.windows
        size = model.capacity.batch_tokens
        self._tokens, self._positions, self._slots = np.zeros((3, size), np.int32)
        self._outputs = np.zeros(size, np.int8)
        # Each token belongs to one sequence, so its list of sequences is its own entry of `_slots`.
        self._ones = np.ones(size, np.int32)
        self._slot_lists = self._slots.ctypes.data + self._slots.itemsize * np.arange(size)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(_INTS),
            pos=self._positions.ctypes.data_as(_INTS),
            n_seq_id=self._ones.ctypes.data_as(_INTS),
            seq_id=self._slot_lists.ctypes.data_as(ctypes.POINTER(_INTS)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def decode(
        self, entries: list[BatchEntry], rows: Logits | None = None, *, is_hidden: bool = False
    ) -> None:
        """`rows` stand in for the tokens, unless they are the hidden states that a head takes."""
        struct = self._struct
        struct.n_tokens = self._fill(entries)
        if self._windows and not self._windows.make_room(struct.n_tokens):
            raise NoRoomError
        if rows is not None:
            struct = llama_cpp.llama_batch(
                struct.n_tokens,
                struct.token if is_hidden else None,
                rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
                struct.pos,
                struct.n_seq_id,
                struct.seq_id,
                struct.logits,
            )
        check_decoded(llama_cpp.llama_decode(self._context, struct))

    def _fill(self, entries: list[BatchEntry]) -> int:
        tokens: list[int] = []
        for entry in entries:
            tokens += entry.tokens
        size = len(tokens)
        self._tokens[:size] = tokens
        if size == len(entries):
            self._positions[:size] = [entry.position for entry in entries]
            self._slots[:size] = [entry.slot for entry in entries]
            self._outputs[:size] = [entry.outputs for entry in entries]
            return size
        self._outputs[:size] = 0
        end = 0
        for entry in entries:
            start, end = end, end + len(entry.tokens)
            self._positions[start:end] = np.arange(entry.position, entry.position + end - start)
            self._slots[start:end] = entry.slot
            self._outputs[end - entry.outputs : end] = 1
        return size


def check_decoded(status: int) -> None:
    if status == _NO_ROOM:
        raise NoRoomError
    if status and "failed to allocate" in (errors := log.last_errors()):
        raise StepError(
            f"memory ran out ({errors}). Free some, or lower `context` or `micro_batch_size`."
        )
    if status:
        raise StepError(log.last_errors() or f"llama_decode returned {status}")


def floats_at(pointer: object, *shape: int) -> Logits:
    """A writable view of llama.cpp's own buffer."""
    address = ctypes.cast(pointer, ctypes.c_void_p).value  # type: ignore[arg-type]
    if not address:
        raise StepError(log.last_errors() or "llama.cpp gave no output")
    floats = (ctypes.c_float * math.prod(shape)).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(shape)
