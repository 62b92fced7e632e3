"""The engine's `EncoderRunner`, on llama.cpp."""

import copy
from collections.abc import Callable, Sequence

import llama_cpp
import numpy as np

from app.core.errors import ModelLoadError
from app.core.loading import Adapter
from app.engine.encoder import EncoderInput
from app.engine.runner import BatchEntry, Logits
from app.llama import handles
from app.llama.adapters import Adapters
from app.llama.batch import Batch, floats_at
from app.llama.loaded_model import LoadedModel


class LlamaEncoder:
    """Runs a batch of inputs, and reads each one's pooled vector or rerank score."""

    def __init__(self, model: LoadedModel, adapters: Sequence[Adapter] = ()) -> None:
        for adapter in adapters:
            if not adapter.fixed:
                raise ModelLoadError(
                    "Only a model that generates can choose an adapter for each request. "
                    f"Set fixed = true on the adapter {adapter.name}."
                )
        self.capacity = model.capacity
        self._model = model
        self._adapters = Adapters(model, adapters)
        self._batch = Batch(model)
        is_rerank = model.options.task == "rerank"
        self.width = 1 if is_rerank else llama_cpp.llama_model_n_embd_out(model.handle)
        self._gives_probabilities = is_rerank and model.architecture in ("qwen3", "qwen3vl")
        self._segments = _SegmentEmbeddings.of(model) if is_rerank else None

    def on(self, sibling: LoadedModel) -> "LlamaEncoder":
        """The same encoder on another context of its model, without adapters."""
        encoder = copy.copy(self)
        encoder.capacity, encoder._model = sibling.capacity, sibling
        encoder._batch = Batch(sibling)
        return encoder

    def encode(self, inputs: list[EncoderInput]) -> list[Logits]:
        """One input's NaN spreads through the batch and stays in the cells, so each runs again."""
        results = self._encode(inputs)
        if not np.isnan(results).any():
            return results
        if self._model.memory:
            llama_cpp.llama_memory_clear(self._model.memory, True)
        return results if len(inputs) == 1 else [self.encode([each])[0] for each in inputs]

    def _encode(self, inputs: list[EncoderInput]) -> list[Logits]:
        model = self._model
        if model.memory:
            llama_cpp.llama_memory_clear(model.memory, False)
        entries = [
            BatchEntry(slot, 0, each.tokens, len(each.tokens)) for slot, each in enumerate(inputs)
        ]
        if len(entries) == 1:
            entries = [self._all_but_the_last_pass(inputs[0].tokens)]
        self._batch.decode(entries, self._segments.embed(inputs) if self._segments else None)
        results = [
            floats_at(llama_cpp.llama_get_embeddings_seq(model.context, slot), self.width).copy()
            for slot in range(len(inputs))
        ]
        return list(map(_logit, results)) if self._gives_probabilities else results

    def _all_but_the_last_pass(self, tokens: list[int]) -> BatchEntry:
        """Gives the entry that remains. `max_tokens` admits no input that this would break."""
        size = self.capacity.batch_tokens
        chunks = {start: tokens[start : start + size] for start in range(0, len(tokens), size)}
        *earlier, last = (
            BatchEntry(0, start, chunk, len(chunk)) for start, chunk in chunks.items()
        )
        for entry in earlier:
            self._batch.decode([entry])
        return last


def _logit(probability: Logits) -> Logits:
    clipped = np.clip(probability, 1e-7, 1 - 1e-7)
    return np.array(np.log(clipped / (1 - clipped)), np.float32)


class _SegmentEmbeddings:
    """Tells a BERT cross-encoder which tokens are the document's.

    llama.cpp adds segment 0's embedding to every token, which makes the scores meaningless. So
    the batch carries input embeddings, with the difference between the segments already added.
    """

    def __init__(self, path: str) -> None:
        # Slow to import, and only rerankers need it.
        import gguf

        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        words, segments = tensors["token_embd.weight"], tensors["token_types.weight"]
        table, kind = words.data, words.tensor_type
        self._rows: Callable[[list[int]], Logits] = lambda tokens: gguf.dequantize(
            table[tokens], kind
        )
        first, second = gguf.dequantize(segments.data, segments.tensor_type)[:2]
        self._difference = second - first

    @classmethod
    def of(cls, model: LoadedModel) -> "_SegmentEmbeddings | None":
        segments = int(handles.metadata(model.handle, "tokenizer.ggml.token_type_count") or 1)
        return cls(model.path) if model.architecture == "bert" and segments > 1 else None

    def embed(self, inputs: list[EncoderInput]) -> Logits:
        blocks = []
        for each in inputs:
            rows = np.array(self._rows(each.tokens), np.float32)
            if each.second_segment is not None:
                rows[each.second_segment :] += self._difference
            blocks.append(rows)
        return np.concatenate(blocks)
