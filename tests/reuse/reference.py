"""The logits of one uncached pass, from llama.cpp's bindings and none of Corral's code."""

import ctypes
import itertools
import os

import llama_cpp
import numpy as np

from tests.reuse.traffic import POISON

_MICRO_BATCH = 256
_CACHE_TYPES = {"f32": llama_cpp.GGML_TYPE_F32, "f16": llama_cpp.GGML_TYPE_F16}


class Reference:
    """One sequence on the CPU, in an emptied cache so large that no cell is ever reused."""

    def __init__(self, path, context, cache_type, adapter=None):
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = 0
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = context + _MICRO_BATCH
        params.n_ubatch, params.swa_full, params.op_offload = _MICRO_BATCH, True, False
        params.n_threads = params.n_threads_batch = 1
        params.type_k = params.type_v = _CACHE_TYPES[cache_type]
        # Flash attention is several times as fast, but rounds its inputs to half precision.
        params.flash_attn_type = int(cache_type == "f16")
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        self._width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._adapter = adapter and llama_cpp.llama_adapter_lora_init(self._model, adapter.encode())

    def rows(self, tokens, wanted, images, adapted):
        """The row after each wanted index. `images` has embeddings by their first index."""
        if self._adapter:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(self._adapter)
            scale = (ctypes.c_float * 1)(1)
            llama_cpp.llama_set_adapters_lora(self._context, adapters, int(adapted), scale)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        cuts = {0, len(tokens), *images, *(at + len(image) for at, image in images.items())}
        # A NaN would reach the rows before it in its pass, through masked cells.
        cuts |= {at for at, token in enumerate(tokens) if token == POISON}
        rows = {}
        for start, end in itertools.pairwise(sorted(cuts)):
            here = [index for index in sorted(wanted) if start <= index < end]
            self._decode(start, tokens[start:end], images.get(start), here)
            for index in here:
                row = llama_cpp.llama_get_logits_ith(self._context, index - start)
                rows[index] = np.ctypeslib.as_array(row, (self._width,)).copy()
        return rows

    def close(self):
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _decode(self, start, tokens, image, wanted):
        """llama.cpp numbers the positions itself, and uses sequence 0."""
        batch = llama_cpp.llama_batch(n_tokens=len(tokens))
        outputs = np.zeros(len(tokens), np.int8)
        outputs[[index - start for index in wanted]] = 1
        batch.logits = outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8))
        if image is None:
            batch.token = (llama_cpp.llama_token * len(tokens))(*tokens)
        else:
            batch.embd = image.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        llama_cpp.llama_set_causal_attn(self._context, image is None)
        assert llama_cpp.llama_decode(self._context, batch) == 0
