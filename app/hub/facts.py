"""What a model's files say about it, read without llama.cpp so that a listing loads nothing."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from app.core.defaults import ModelDefaults
from app.core.errors import SourceError
from app.core.loading import ModelFiles
from app.hub.configs import read_defaults
from app.hub.gguf_header import GgufHeader, read_header
from app.hub.selection import numbered_parts

# All that `checkpoint_facts` reads.
CHECKPOINT_CONFIGS = ("config.json", "modules.json")

_AUDIO_SETTINGS = frozenset({"num_mel_bins", "num_conv_pos_embeddings", "sampling_rate"})
_AUDIO_PIPELINES = (
    "automatic-speech-recognition", "text-to-speech", "text-to-audio", "audio-to-audio",
    "audio-classification", "voice-activity-detection",
)  # fmt: skip
_LANGUAGE_PARTS = frozenset({"text_config", "llm_config", "thinker_config"})
_NO_HEADER = GgufHeader({}, 0, frozenset())
_STARTED = datetime.now(UTC)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """The defaults stand for files that are absent or unreadable."""

    # That of its first part.
    header: GgufHeader = _NO_HEADER
    parameters: int = 0
    # The bytes of its parts and its projector.
    size: int = 0
    modified: datetime = _STARTED
    has_projector: bool = False
    defaults: ModelDefaults = field(default_factory=ModelDefaults)

    @property
    def is_known(self) -> bool:
        return bool(self.header.metadata)


def read_facts(files: ModelFiles) -> ModelFacts:
    """Raises a `SourceError` or an `OSError` if a file cannot be read."""
    parts = numbered_parts(files.model)
    headers = [read_header(part) for part in parts]
    stats = [Path(path).stat() for path in (*parts, files.projector) if path]
    return ModelFacts(
        header=headers[0],
        parameters=sum(header.parameters for header in headers),
        size=sum(stat.st_size for stat in stats),
        modified=datetime.fromtimestamp(stats[0].st_mtime, UTC),
        has_projector=files.projector is not None and _sees(files.projector),
        defaults=read_defaults(files),
    )


def checkpoint_facts(folder: Path, origin: str, pipeline: str | None = None) -> ModelFacts:
    """The family and task of a model in safetensors, as the header of its conversion would say.

    `pipeline` is the Hub's tag for the task. A config that cannot be read gives no header.
    """
    config, modules = (_read_json(folder / name) for name in CHECKPOINT_CONFIGS)
    if not isinstance(config, dict):
        return ModelFacts()
    refuse_audio(origin, config, pipeline)
    family, classes = str(config.get("model_type") or ""), str(config.get("architectures"))
    is_encoder = "bert" in classes.lower() or "Pooling" in str(modules)
    # Qwen's rerankers have a chat model's config, so llama.cpp's converter also goes by the name.
    ranks = "ForSequenceClassification" in classes or (
        family.startswith("qwen3") and "reranker" in Path(origin).name.lower()
    )
    metadata = {"general.architecture": family, f"{family}.attention.causal": not is_encoder}
    return ModelFacts(header=GgufHeader(metadata, 0, frozenset(), has_rank_head=ranks))


def refuse_audio(origin: str, config: dict[str, Any], pipeline: str | None) -> None:
    """A language model that also hears or speaks passes, since its text can be served."""
    if "ForCausalLM" in str(config.get("architectures")) or _LANGUAGE_PARTS & config.keys():
        return
    if pipeline in _AUDIO_PIPELINES or _AUDIO_SETTINGS & config.keys():
        raise SourceError(
            f"{origin} is an audio model, and Corral serves no audio. It serves models that "
            "generate text, embed or rerank."
        )


def _sees(projector: str) -> bool:
    """A projector that only hears is not loaded."""
    has = read_header(projector).metadata.get
    return bool(has("clip.has_vision_encoder") or not has("clip.has_audio_encoder"))


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
