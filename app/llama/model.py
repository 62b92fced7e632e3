"""A loaded model and its one context."""

import ctypes
import os
from collections.abc import Callable

import llama_cpp

from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions
from app.engine.runner import Capacity, MemoryType
from app.llama import library
from app.llama.params import context_params, model_params
from app.llama.vocabulary import LlamaVocabulary


class Model:
    def __init__(
        self, path: str, options: LoadOptions, progress: Callable[[float], None] | None = None
    ) -> None:
        def report(fraction: float, _: object) -> bool:
            if progress:
                progress(fraction)
            return True

        self.path = path
        self.options = options
        self._params = model_params(options)
        self._params.progress_callback = llama_cpp.llama_progress_callback(report)
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), self._params)
        if not handle:
            raise ModelLoadError(f"llama.cpp cannot load {path}: {library.last_errors()}")
        self.handle = handle
        _refuse_unsupported(handle, options)
        context = llama_cpp.llama_init_from_model(handle, context_params(options))
        if not context:
            raise ModelLoadError(f"llama.cpp cannot create a context: {library.last_errors()}")
        self.context = context
        # Where attention cannot go by sequence, it spans every cell in use. Only the log tells.
        self.idle_cells_cost_time = not llama_cpp.llama_model_is_recurrent(handle) and not any(
            "over K/V rows enabled" in line for line in library.recent_log()
        )
        self.memory = llama_cpp.llama_get_memory(context)
        self.vocabulary = LlamaVocabulary(handle)
        self.capacity = self._read_capacity()
        self.max_tokens = min(options.context, self.capacity.cells)
        if options.task != "generate":
            self.max_tokens = min(self.max_tokens, self.capacity.batch_tokens)

    def close(self) -> None:
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.handle)

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        length = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if length >= 0 else None

    def template(self, name: str | None = None) -> str | None:
        source = llama_cpp.llama_model_chat_template(self.handle, name.encode() if name else None)
        return source.decode(errors="replace") if source else None

    def limit_threads(self, most: int | None) -> None:
        single, batch = self.options.threads, self.options.batch_threads
        llama_cpp.llama_set_n_threads(
            self.context, min(single, most or single), min(batch, most or batch)
        )

    def _read_capacity(self) -> Capacity:
        context, options = self.context, self.options
        memory: MemoryType = "attention"
        if llama_cpp.llama_model_n_swa(self.handle) > 0:
            memory = "sliding_window"
        if llama_cpp.llama_model_is_recurrent(self.handle) or llama_cpp.llama_model_is_hybrid(
            self.handle
        ):
            memory = "recurrent"
        # Pooling, and attention that is not causal, work within one micro-batch only.
        is_divisible = options.task == "generate" and options.attention != "non_causal"
        batch = (llama_cpp.llama_n_batch if is_divisible else llama_cpp.llama_n_ubatch)(context)
        return Capacity(
            cells=llama_cpp.llama_n_ctx(context),
            slots=min(llama_cpp.llama_n_seq_max(context), batch),
            batch_tokens=batch,
            outputs=min(options.max_outputs, batch),
            memory=memory,
        )


def _refuse_unsupported(handle: llama_cpp.llama_model_p, options: LoadOptions) -> None:
    if llama_cpp.llama_model_is_diffusion(handle):
        raise ModelLoadError("Diffusion models are not supported.")
    if llama_cpp.llama_model_has_encoder(handle) and options.task == "generate":
        raise ModelLoadError("Encoder-decoder models, such as T5, are not supported.")
