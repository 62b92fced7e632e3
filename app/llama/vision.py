"""Turns images into embeddings, through a model's projector (mtmd)."""

import ctypes
import hashlib
import os
import threading
import weakref
from collections import OrderedDict

import llama_cpp
from llama_cpp import mtmd_cpp

from app.core.errors import InvalidRequestError, ModelLoadError, OutOfMemoryError, WorkerError
from app.core.prompt import Image
from app.engine.runner import UNPOSITIONED, Logits
from app.llama import log
from app.llama.batch import check_decoded, floats_at
from app.llama.loaded_model import LoadedModel
from app.llama.params import projector_params

_CACHE_BYTES = 256 * 2**20
_BLANK_SIDE = 224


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
        params = projector_params(model.options)
        handle = mtmd_cpp.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        if not handle:
            # It was usable in the dry run, so an allocation has failed.
            raise OutOfMemoryError(f"The projector {path} cannot be loaded: {log.last_errors()}")
        if not mtmd_cpp.mtmd_support_vision(handle):
            raise ModelLoadError(f"The projector {path} cannot be used: it has no vision encoder")
        self.handle = handle
        self._width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self._micro_batch = llama_cpp.llama_n_ubatch(model.context)
        self._lock = threading.Lock()
        # By the image's digest, least recently used first, each with its size in bytes.
        self._layouts: OrderedDict[str, tuple[Layout, int]] = OrderedDict()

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
            if mtmd_cpp.mtmd_encode_chunk(self.handle, chunk):
                raise WorkerError(f"An image could not be encoded: {log.last_errors()}")
            return floats_at(mtmd_cpp.mtmd_get_output_embd(self.handle), cells, self._width).copy()

    def encode_blank(self) -> Logits:
        """One slice of a small image, which no cache keeps."""
        side = _BLANK_SIDE
        layout, _ = self._slice(Image(side, side, bytes(3 * side * side), "blank"))
        part = next(part for part in layout if isinstance(part, ImagePart))
        part.encode()
        assert part.embeddings is not None
        return part.embeddings

    def _slice(self, image: Image) -> tuple[Layout, int]:
        pixels = (ctypes.c_uint8 * len(image.rgb)).from_buffer_copy(image.rgb)
        bitmap = mtmd_cpp.mtmd_bitmap_init(image.width, image.height, pixels)
        chunks = mtmd_cpp.mtmd_input_chunks_init()
        marker = mtmd_cpp.mtmd_default_marker()
        text = mtmd_cpp.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        try:
            bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if mtmd_cpp.mtmd_tokenize(self.handle, chunks, ctypes.pointer(text), bitmaps, 1):
                raise InvalidRequestError(
                    f"The model cannot take an image of {image.width} x {image.height} pixels.",
                    param="messages",
                )
            layout = [
                self._part(mtmd_cpp.mtmd_input_chunks_get(chunks, index), f"{image.digest}/{index}")
                for index in range(mtmd_cpp.mtmd_input_chunks_size(chunks))
            ]
        finally:
            mtmd_cpp.mtmd_input_chunks_free(chunks)
            mtmd_cpp.mtmd_bitmap_free(bitmap)
        cells = sum(len(part.ids) for part in layout if isinstance(part, ImagePart))
        # Each cell keeps its embedding and, roughly, 32 x 32 pixels of three floats.
        return layout, cells * 4 * (self._width + 3 * 32 * 32)

    def _part(self, chunk: mtmd_cpp.mtmd_input_chunk_p, key: str) -> list[int] | ImagePart:
        if mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT:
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
