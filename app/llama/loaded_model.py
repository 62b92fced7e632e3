"""A loaded model and a context for it."""

import copy
from collections.abc import Callable

import llama_cpp

from app.core.loading import LoadOptions
from app.engine.runner import Capacity, MemoryType
from app.llama import handles
from app.llama.mapping import release_pages
from app.llama.memory import has_repacked_weights
from app.llama.params import model_params
from app.llama.shortlister import LlamaShortlister
from app.llama.vocabulary import LlamaVocabulary
from app.llama.windows import Windows


class LoadedModel:
    """Owns llama.cpp's handles for the weights and the context, and knows their limits."""

    def __init__(
        self,
        path: str,
        options: LoadOptions,
        progress: Callable[[float], None] | None = None,
        drafts_for: "LoadedModel | None" = None,
    ) -> None:
        def report(fraction: float, _: object) -> bool:
            if progress:
                progress(fraction)
            return True

        self.path = path
        self.options = options
        self._params = model_params(options)
        self._params.progress_callback = llama_cpp.llama_progress_callback(report)
        with handles.allocating():
            self.handle = handle = handles.open_model(path, self._params)
            self._open_context(drafts_for.context if drafts_for else None)
        self.architecture = handles.architecture(handle)
        if has_repacked_weights(self.context) and not options.mlock:
            release_pages(path)
        self.vocabulary = LlamaVocabulary(handle)
        self.window: int = llama_cpp.llama_model_n_swa(handle)
        self._read_context()
        self.max_tokens = min(options.context, self.capacity.cells)
        if options.task != "generate" and not self._pools_across_passes:
            self.max_tokens = min(self.max_tokens, self.capacity.batch_tokens)

    @property
    def is_extended(self) -> bool:
        """The cache outgrows the original context, which switches LongRoPE to other factors."""
        key = f"{self.architecture}.rope.scaling.original_context_length"
        original = handles.metadata(self.handle, key)
        return bool(original) and self.capacity.cells > int(original)

    @property
    def _pools_across_passes(self) -> bool:
        """The last token's vector sees the whole input through the cache, however it was fed."""
        is_last = llama_cpp.llama_pooling_type(self.context) == llama_cpp.LLAMA_POOLING_TYPE_LAST
        return is_last and bool(self.memory) and self.options.attention != "non_causal"

    def sibling(self, options: LoadOptions) -> "LoadedModel":
        """The same weights with a context of its own. Only the original may be closed."""
        sibling = copy.copy(self)
        sibling.options = options
        with handles.allocating():
            sibling._open_context()
        sibling._read_context()
        sibling.max_tokens = min(self.max_tokens, sibling.capacity.batch_tokens)
        return sibling

    def close(self) -> None:
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.handle)

    def template(self, name: str | None = None) -> str | None:
        source = llama_cpp.llama_model_chat_template(self.handle, name.encode() if name else None)
        return source.decode(errors="replace") if source else None

    def limit_threads(self, most: int | None) -> None:
        single, batch = self.options.threads, self.options.batch_threads
        llama_cpp.llama_set_n_threads(
            self.context, min(single, most or single), min(batch, most or batch)
        )

    def _open_context(self, drafts_for: llama_cpp.llama_context_p | None = None) -> None:
        self.shortlister = LlamaShortlister.of(self.handle, self.options)
        self.context = handles.open_context(self.handle, self.options, self.shortlister, drafts_for)

    def _read_context(self) -> None:
        context, options = self.context, self.options
        self.memory = llama_cpp.llama_get_memory(context)
        slots = llama_cpp.llama_n_seq_max(context)
        self.windows = Windows.of(self.memory, self.window, slots) if self.memory else None
        memory: MemoryType = "sliding_window" if self.window else "attention"
        if handles.has_recurrent_state(self.handle):
            memory = "recurrent"
        # Pooling, and attention that is not causal, work within one micro-batch only.
        # So does a sliding window, for the reason in `windows.py`.
        is_causal = options.task == "generate" and options.attention != "non_causal"
        is_divisible = is_causal and not self.window
        batch = (llama_cpp.llama_n_batch if is_divisible else llama_cpp.llama_n_ubatch)(context)
        self.capacity = Capacity(
            cells=llama_cpp.llama_n_ctx(context),
            slots=min(slots, batch),
            batch_tokens=batch,
            outputs=min(options.max_outputs, batch),
            memory=memory,
            snapshots=llama_cpp.llama_n_rs_seq(context),
            micro_batch_tokens=llama_cpp.llama_n_ubatch(context),
            # Beside recurrent state, llama.cpp gives entries of each length a micro-batch.
            takes_ragged=not (self.window and memory == "recurrent"),
        )
