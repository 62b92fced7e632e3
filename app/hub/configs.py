"""Reads a model's defaults from the small files that its publisher ships beside the weights."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from app.core.defaults import ModelDefaults
from app.core.loading import ModelFiles
from app.hub.ollama import Manifest

GENERATION = "generation_config.json"
_SENTENCES = "config_sentence_transformers.json"
# `max_new_tokens` is left out: it is usually a demo's limit, which would cut replies short.
_SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


class _SentencesConfig(msgspec.Struct):
    prompts: dict[str, str] | None = None


def config_files(names: Collection[str]) -> list[str]:
    """Those of a repository's or a folder's files that hold defaults."""
    return [name for name in (GENERATION, _SENTENCES) if name in names]


def read_defaults(files: ModelFiles) -> ModelDefaults:
    """The sampling parameters have yet to be validated. A damaged config costs only a warning."""
    if files.manifest:
        return Manifest(Path(files.manifest)).defaults()
    defaults = ModelDefaults()
    for path in map(Path, files.configs):
        try:
            defaults = replace(defaults, **_read(path))
        except (OSError, ValueError, RecursionError) as error:
            warning = f"{path} is ignored, because it cannot be read: {error}. Mend or remove it."
            defaults = replace(defaults, warnings=(*defaults.warnings, warning))
    return defaults


def _read(path: Path) -> dict[str, Any]:
    config = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    if path.name == _SENTENCES:
        prompts = msgspec.convert(config, _SentencesConfig).prompts or {}
        # sentence-transformers saves empty prompts for a model that has been given none.
        return {"prompts": prompts if any(prompts.values()) else {}}
    read = {"sampling": {key: config[key] for key in _SAMPLERS if config.get(key) is not None}}
    ends = config.get("eos_token_id")
    listed = [] if ends is None else ends if isinstance(ends, list) else [ends]
    try:
        return {**read, "end_ids": msgspec.convert(listed, tuple[int, ...], strict=False)}
    except msgspec.ValidationError:
        warning = f"eos_token_id in {path} is ignored: it must be a token's id, or a list of ids."
        return {**read, "warnings": (warning,)}
