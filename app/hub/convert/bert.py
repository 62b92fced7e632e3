"""BERT, as a sentence encoder or as a cross-encoder with one score, and any encoder's pooling."""

from dataclasses import replace

import gguf
from gguf import GGMLQuantizationType as Type

from app.hub.convert.checkpoint import (
    Checkpoint,
    Json,
    NeedsUpstreamError,
    Tensor,
    UnverifiedError,
    require,
)
from app.hub.convert.tokenizer import WordPieces
from app.hub.convert.writer import gguf_name

# llama.cpp's ranking head is a dense layer, tanh, then the output: BERT's pooler and classifier.
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
# The graph adds the first two as they are. The worker reads the third to mark a document's tokens.
_TABLE_TYPES = {
    "position_embd.weight": Type.F32,
    "token_types.weight": Type.F32,
    "token_embd.weight": Type.F16,
}
_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


class Bert:
    """The `Network` for BERT. With `ranks`, it keeps the classifier's head."""

    architecture = "bert"

    def __init__(self, checkpoint: Checkpoint, config: Json, *, ranks: bool) -> None:
        require(config, "quantization_config", [None])
        require(config, "hidden_act", ["gelu", None])
        require(config, "position_embedding_type", ["absolute", None])
        require(config, "is_decoder", [False, None])
        if ranks and len(config.get("id2label", ())) != 1:
            raise UnverifiedError("a classifier with several labels")
        self._checkpoint = checkpoint
        self._config = config
        self._pooling = gguf.PoolingType.RANK if ranks else sentence_pooling(checkpoint)
        # llama.cpp's converter would drop a cross-encoder's pooler.
        if not ranks and has_unigram_tokenizer(checkpoint):
            raise NeedsUpstreamError("a SentencePiece tokenizer")
        self._vocabulary = WordPieces(checkpoint, config["vocab_size"])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling)
        writer.add_token_type_count(config.get("type_vocab_size", 2))
        self._vocabulary.describe(writer)

    def tensors(self) -> list[Tensor]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, self._config["num_hidden_layers"])
        tensors = []
        for original, stored in self._checkpoint.tensors().items():
            layer, _, part = original.removeprefix("bert.").rpartition(".")
            if layer not in _HEAD:
                name = gguf_name(names, f"{layer}.{part}")
                tensors.append(replace(stored, name=name, fixed_type=_TABLE_TYPES.get(name)))
            elif self._pooling == gguf.PoolingType.RANK:
                tensors.append(replace(stored, name=f"{_HEAD[layer]}.{part}", fixed_type=Type.F32))
        return tensors


def has_unigram_tokenizer(checkpoint: Checkpoint) -> bool:
    # Older files leave the model's type out, but only this kind lists its pieces with scores.
    return isinstance(checkpoint.read("tokenizer.json")["model"]["vocab"], list)


def sentence_pooling(checkpoint: Checkpoint) -> gguf.PoolingType:
    """That of sentence-transformers, or else the mean. Refuse any step that a GGUF would lack."""
    pooling = gguf.PoolingType.MEAN
    for module in checkpoint.read("modules.json", []):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            pooling = _pooling_of(checkpoint.read(f"{module['path']}/config.json"))
        elif kind not in ("Transformer", "Normalize"):
            raise UnverifiedError(f"a sentence-transformers {kind} module")
    return pooling


def _pooling_of(config: Json) -> gguf.PoolingType:
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, on in config.items() if prefix in key and on]
    mode = str(config.get("pooling_mode") or " and ".join(flags))
    if mode not in _POOLING:
        raise UnverifiedError(f"{mode} pooling")
    return _POOLING[mode]
