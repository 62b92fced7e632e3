"""Every file that one configured model needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from app.config.model import ModelSettings
from app.core.loading import ModelFiles


@dataclass(frozen=True, slots=True)
class Sources:
    files: ModelFiles
    draft: str | None

    def exist(self) -> bool:
        paths = (self.files.model, self.files.projector, self.draft)
        return all(Path(path).exists() for path in paths if path)

    def model_bytes(self) -> int:
        """The size of the model's file, or of its first part."""
        return Path(self.files.model).stat().st_size


def fetch_sources(model: ModelSettings, fetch: Callable[[str], ModelFiles]) -> Sources:
    def companion(source: str | None) -> str | None:
        return fetch(source).model if source else None

    files = fetch(model.source)
    # An empty projector turns off the one that the source came with.
    if model.projector is not None:
        files = ModelFiles(files.model, companion(model.projector))
    return Sources(files, companion(model.draft_source))
