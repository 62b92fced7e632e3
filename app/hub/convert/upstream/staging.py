"""Stages the view of a checkpoint that llama.cpp's converter gets, which holds data but no code.

For several architectures the converter tells transformers to trust a repository's code. So the view
holds no Python file, and no `auto_map`, which could name one elsewhere.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from app.hub.convert.checkpoint import Checkpoint, Json, is_metadata
from app.hub.sources import list_folder

# Only the model card distinguishes some rerankers from chat models.
CARD = "README.md"
_INDEX = "model.safetensors.index.json"
_EXTRA_FILE = re.compile(
    r"(tokenizer|spiece|sentencepiece\.bpe)\.model|tokenizer\.jsonl|(vocab|merges)\.txt"
    r"|(vocab|tekken|added_tokens|special_tokens_map)\.json|rwkv_vocab_\w+\.txt"
    r"|(processor|video_preprocessor|hf_quant|embedding)_config\.json"
)


def is_extra_file(name: str) -> bool:
    """Whether llama.cpp's converter may read this file, which Corral's does not."""
    return name in (CARD, _INDEX) or _EXTRA_FILE.fullmatch(name) is not None


def stage(checkpoint: Checkpoint, view: Path, weights: Sequence[str], changes: Json) -> None:
    """Fills `view` with links to the files, and with config.json changed as given."""
    names = [n for n in list_folder(checkpoint.folder) if is_metadata(n) or is_extra_file(n)]
    for name in (*names, *weights):
        path = view / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("config.json"):
            config = _without_code(checkpoint.read(name))
            path.write_text(json.dumps(config | changes if name == "config.json" else config))
        elif weights or name != _INDEX:
            path.symlink_to(checkpoint.folder / name)


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_code(each) for key, each in value.items() if key != "auto_map"}
