"""What a model's files say about it, read without llama.cpp so that a listing loads nothing."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from app.core.defaults import ModelDefaults
from app.core.loading import ModelFiles
from app.hub.configs import read_defaults
from app.hub.gguf_header import GgufHeader, read_header
from app.hub.selection import numbered_parts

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
        has_projector=files.projector is not None,
        defaults=read_defaults(files),
    )
