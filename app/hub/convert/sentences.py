"""Reads the pooling that sentence-transformers applies to a model's output."""

import gguf

from app.hub.convert.checkpoint import Checkpoint, Json, UnverifiedError

_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


def sentence_pooling(checkpoint: Checkpoint) -> gguf.PoolingType:
    """Return the pooling, which is the mean by default. Refuse any step that a GGUF would lack."""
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
