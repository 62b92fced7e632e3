"""Turns images into embeddings, through a model's projector (mtmd)."""

import ctypes
import hashlib
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp
from llama_cpp import mtmd_cpp

from app.core.devices import HOST
from app.core.errors import InvalidRequestError, ModelLoadError, OutOfMemoryError, WorkerError
from app.core.prompt import MAX_IMAGE_SIDE, Image
from app.engine.runner import UNPOSITIONED, Logits, StepError
from app.llama import log
from app.llama.batch import check_decoded, floats_at
from app.llama.loaded_model import LoadedModel
from app.llama.params import projector_params

_CACHE_BYTES = 256 * 2**20
_PIXELS = ctypes.POINTER(ctypes.c_uint8)
# Widths and heights among which one nearly always takes as many tokens as any image can.
_TRIAL_SIZES = (
    (224, 224),
    *((MAX_IMAGE_SIDE, side) for side in range(512, MAX_IMAGE_SIDE + 1, 16)),
)
_ALLOCATION_FAILED = re.compile("failed to allocate|bad_alloc")


class ImagePart:
    """One of the slices that a projector cuts an image into."""

    def __init__(
        self, projector: "Projector", chunk: mtmd_cpp.mtmd_input_chunk_p, key: str
    ) -> None:
        self._projector = projector
        self._chunk = mtmd_cpp.mtmd_input_chunk_copy(chunk)
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunk_free, self._chunk)
        cells = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
        positions = mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk)
        identity = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 2
        self.ids = [UNPOSITIONED - 1 - identity] * positions + [UNPOSITIONED] * (cells - positions)
        self.is_indivisible = mtmd_cpp.mtmd_decode_use_non_causal(projector.handle, chunk)
        self.embeddings: Logits | None = None

    def encode(self) -> None:
        if self.embeddings is None:
            self.embeddings = self._projector.encode(self._chunk, len(self.ids))

    def decode(self, context: llama_cpp.llama_context_p, slot: int, position: int) -> None:
        assert self.embeddings is not None
        with self._projector.handle_lock:
            if not self._projector.handle:
                raise StepError("The projector could not be loaded again.")
            status = mtmd_cpp.mtmd_helper_decode_image_chunk(
                self._projector.handle,
                context,
                self._chunk,
                self.embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
                position,
                slot,
                llama_cpp.llama_n_ubatch(context),
                ctypes.byref(llama_cpp.llama_pos()),
                mtmd_cpp.mtmd_helper_post_decode_callback(),
                None,
            )
        # Part of the image may be in memory by now, so even a lack of room spoils the slot.
        check_decoded(-abs(status))
        llama_cpp.llama_synchronize(context)


# The text tokens that the model puts round and between an image's slices, and the slices.
Layout = list[list[int] | ImagePart]


class Projector:
    """A vision model's image encoder."""

    def __init__(self, path: str, model: LoadedModel) -> None:
        self._path, self._model = path, model
        self._width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self._micro_batch = llama_cpp.llama_n_ubatch(model.context)
        self._lock = threading.Lock()
        # By the image's digest, least recently used first, each with its size in bytes.
        self._layouts: OrderedDict[str, tuple[Layout, int]] = OrderedDict()
        self.handle: mtmd_cpp.mtmd_context_p | None = None
        # The engine's thread decodes with the handle, which the images' thread may replace.
        self.handle_lock = threading.Lock()
        self._is_sound = False
        self._open()
        if not self._is_sound:
            # It was usable in the dry run, so an allocation has failed.
            raise OutOfMemoryError(str(self._failure(f"load the projector {path}")))
        if not mtmd_cpp.mtmd_support_vision(self.handle):
            raise ModelLoadError(f"The projector {path} cannot be used: it has no vision encoder")

    def lay_out(self, image: Image) -> Layout:
        """Slice an image, which is quick. Its parts stay encoded for as long as they are cached."""
        with self._lock:
            entry = self._layouts.pop(image.digest, None) or self._slice(image)
            self._layouts[image.digest] = entry
            while sum(size for _, size in self._layouts.values()) > _CACHE_BYTES:
                self._layouts.popitem(last=False)
            return entry[0]

    def encode(self, chunk: mtmd_cpp.mtmd_input_chunk_p, cells: int) -> Logits:
        with self._lock:
            log.capture()
            if not self._is_sound:
                self._open()
            if not self._is_sound or mtmd_cpp.mtmd_encode_chunk(self.handle, chunk):
                self._is_sound = False
                raise self._failure(f"encode an image of {cells} tokens")
            return floats_at(mtmd_cpp.mtmd_get_output_embd(self.handle), cells, self._width).copy()

    def encode_largest(self) -> Logits:
        """The largest slice of any image, after which no other needs a larger buffer."""

        def most_cells(size: tuple[int, int]) -> int:
            with self._chunks(*size, None) as chunks:
                return max(map(_cells, chunks))

        width, height = max(_TRIAL_SIZES, key=most_cells)
        with self._chunks(width, height, bytes(3 * width * height)) as chunks:
            chunk = max(chunks, key=_cells)
            return self.encode(chunk, _cells(chunk))

    def _open(self) -> None:
        """After a failed allocation ggml keeps its plan for the buffer, and would crash on it."""
        with self.handle_lock:
            if self.handle:
                mtmd_cpp.mtmd_free(self.handle)
            log.capture()
            path, params = os.fsencode(self._path), projector_params(self._model.options)
            self.handle = mtmd_cpp.mtmd_init_from_file(path, self._model.handle, params)
        # Only the log tells that mtmd failed to reserve its buffer.
        self._is_sound = bool(self.handle) and not _ALLOCATION_FAILED.search(log.last_errors())

    def _failure(self, action: str) -> WorkerError:
        if not _ALLOCATION_FAILED.search(errors := log.last_errors()):
            return WorkerError(f"llama.cpp could not {action}: {errors}")
        gpu = None if re.search("CPU|bad_alloc", errors) else self._model.options.projector_device
        return WorkerError(
            f"{gpu or HOST} has too little memory to {action}. Free some, or lower the model's "
            f"`image_max_tokens`{' or turn off `offload_projector`' if gpu else ''}."
        )

    def _slice(self, image: Image) -> tuple[Layout, int]:
        with self._chunks(image.width, image.height, image.rgb) as chunks:
            layout = [self._part(chunk, f"{image.digest}/{at}") for at, chunk in enumerate(chunks)]
        cells = sum(len(part.ids) for part in layout if isinstance(part, ImagePart))
        # Each cell keeps its embedding and, roughly, 32 x 32 pixels of three floats.
        return layout, cells * 4 * (self._width + 3 * 32 * 32)

    @contextmanager
    def _chunks(
        self, width: int, height: int, rgb: bytes | None
    ) -> Iterator[list[mtmd_cpp.mtmd_input_chunk_p]]:
        """Without pixels, mtmd only counts the tokens."""
        if not self.handle:
            self._open()
        if not self.handle:
            raise self._failure("load the projector again")
        bitmap = mtmd_cpp.mtmd_bitmap_init(
            width, height, ctypes.cast(ctypes.c_char_p(rgb), _PIXELS)
        )
        chunks = mtmd_cpp.mtmd_input_chunks_init()
        marker = mtmd_cpp.mtmd_default_marker()
        text = mtmd_cpp.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        try:
            bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(bitmap)
            log.capture()
            if mtmd_cpp.mtmd_tokenize(self.handle, chunks, ctypes.pointer(text), bitmaps, 1):
                image = f"an image of {width} x {height} pixels"
                if _ALLOCATION_FAILED.search(log.last_errors()):
                    raise WorkerError(
                        f"{HOST} has too little memory to scale {image}. Free some, or lower the "
                        "model's `image_max_tokens`."
                    )
                raise InvalidRequestError(f"The model cannot take {image}.", param="messages")
            count = mtmd_cpp.mtmd_input_chunks_size(chunks)
            yield [mtmd_cpp.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        finally:
            mtmd_cpp.mtmd_input_chunks_free(chunks)
            mtmd_cpp.mtmd_bitmap_free(bitmap)

    def _part(self, chunk: mtmd_cpp.mtmd_input_chunk_p, key: str) -> list[int] | ImagePart:
        if not _cells(chunk):
            count = ctypes.c_size_t()
            tokens = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
            return list(tokens[: count.value]) if tokens else []
        part = ImagePart(self, chunk, key)
        if part.is_indivisible and len(part.ids) > self._micro_batch:
            raise InvalidRequestError(
                f"An image takes {len(part.ids)} tokens, which this model must read at once. "
                f"Send a smaller one, or raise micro_batch_size from {self._micro_batch}.",
                param="messages",
            )
        return part


def _cells(chunk: mtmd_cpp.mtmd_input_chunk_p) -> int:
    """Those of an image's slice, and none for text."""
    is_text = mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT
    return 0 if is_text else int(mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk))
