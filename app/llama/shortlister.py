"""Has the device find the likeliest tokens of every row of logits, as a part of its pass.

llama.cpp's own device samplers belong to one sequence each. Every graph builds a chain for every
row that any of them might have, and a sequence with one gives no whole rows. So a context gets a
single sampler instead, on a sequence that does not exist, which adds one top-k over all rows.
"""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions
from app.engine.runner import SHORTLIST_TOKENS, Shortlists
from app.llama import library, private

_NO_SEQUENCE = -1
# With fewer, there are too seldom enough streams to be worth the host memory.
_FEWEST_SEQUENCES = 16


def is_attached(model: llama_cpp.llama_model_p, options: LoadOptions) -> bool:
    """Whether a context with these options gets the sampler."""
    if options.task != "generate":
        return False
    if options.device_sampling is not None:
        return options.device_sampling
    # A pass with work for the CPU or the network is so long that sampling is a small part of it.
    layers = llama_cpp.llama_model_n_layer(model) + llama_cpp.llama_model_n_layer_nextn(model)
    is_offloaded = not (0 <= options.gpu_layers <= layers or options.cpu_moe_layers)
    backends = set(map(library.backend_of, options.devices))
    return (
        is_offloaded
        and bool(backends)
        and "RPC" not in backends
        and options.split_mode != "tensor"
        and options.max_sequences >= _FEWEST_SEQUENCES
    )


class LlamaShortlister:
    """The engine's `Shortlister`. It serves one context, and must outlive it."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._device: int | None = None
        self._is_supported: bool | None = None
        # Of the latest graph, if it computes them: the tensors of ids and of each row's sum.
        self._outputs: tuple[int, int] | None = None
        self._methods = llama_cpp.llama_sampler_i(
            backend_init=llama_cpp.llama_sampler_i_backend_init(self._note_device),
            backend_apply=llama_cpp.llama_sampler_i_backend_apply(self._add_nodes),
        )
        defaults = llama_cpp.llama_sampler_chain_default_params()
        self._chain = chain = llama_cpp.llama_sampler_chain_init(defaults)
        own = llama_cpp.llama_sampler_init(ctypes.pointer(self._methods), None)
        llama_cpp.llama_sampler_chain_add(chain, own)
        self._config = llama_cpp.llama_sampler_seq_config(
            _NO_SEQUENCE, ctypes.cast(chain, ctypes.c_void_p)
        )

    def __del__(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)

    @classmethod
    def of(cls, model: llama_cpp.llama_model_p, options: LoadOptions) -> "LlamaShortlister | None":
        if options.device_sampling and options.split_mode == "tensor":
            raise ModelLoadError(
                '`device_sampling` does not work with `split_mode = "tensor"`. Remove one of them.'
            )
        return cls() if is_attached(model, options) else None

    def attach(self, params: llama_cpp.llama_context_params) -> None:
        params.samplers, params.n_samplers = ctypes.pointer(self._config), 1
        # This limits only sequences that have a sampler, and each graph builds as many chains.
        params.n_outputs_max_per_seq = 1

    def collect(self, rows: int) -> Shortlists | None:
        if not self._outputs:
            return None
        ids, sums = self._outputs
        width, computed = private.shape_of(ids)
        # Of several micro-batches, only the last one's tensors are left.
        if computed != rows:
            return None
        found = Shortlists(np.empty((rows, width), np.int32), np.empty(rows, np.float32))
        for tensor, array in zip((ids, sums), found, strict=True):
            private.read_tensor(tensor, array.ctypes.data, 0, array.nbytes)
        return found

    def _note_device(self, _sampler: object, buffer_type: int, _outputs: int) -> bool:
        self._device = private.buffer_type_device(buffer_type)
        return True

    def _add_nodes(self, _sampler: object, context: int, graph: int, data: Any) -> None:
        """llama.cpp calls this for each graph that it builds, and first for a trial of one row."""
        # It gives a row of a padded copy of the logits. With no output, that copy is never made.
        logits, data.contents.logits = private.origin_of_row(data.contents.logits), None
        self._outputs = None
        ids = private.top_k(context, logits, min(SHORTLIST_TOKENS, private.shape_of(logits)[0]))
        sums = private.sum_rows(context, logits)
        if self._is_supported is None:
            self._is_supported = not self._device or all(
                private.device_supports(self._device, node) for node in (ids, sums)
            )
        if not self._is_supported:
            return
        for node in (ids, sums):
            private.keep_as_output(node)
            # Unwanted nodes are added but not computed, so that every graph fits the reservation.
            private.add_selected(graph, (ctypes.c_void_p * 2)(logits, node), 2, self.is_wanted)
        if self.is_wanted:
            self._outputs = ids, sums
