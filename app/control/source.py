"""Where a server's settings come from, kept so that they can be read again."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from app.config.load import load_settings
from app.config.settings import Settings
from app.control.folders import ServedFolders
from app.core.errors import ConfigError, SourceError
from app.hub.ollama import Manifest, is_manifest
from app.hub.sources import LocalSource, expand, parse

logger = logging.getLogger(__name__)


class SettingsSource:
    """The config file, the flags and the sources that `corral serve` was given."""

    def __init__(
        self,
        config: Path | None,
        flags: Mapping[str, Any],
        sources: Sequence[str] = (),
        context: int | None = None,
    ) -> None:
        self._config = config
        self._flags = flags
        self._options = {} if context is None else {"context": context}
        self._models: dict[str, dict[str, Any]] = {}
        folders = {}
        for typed in sources:
            found = expand(typed)
            self._add(found)
            # A folder of safetensors, or one with a quantisation after it, is a single model.
            has_ggufs = all(Path(source).is_file() for source in found.values())
            if (
                isinstance(parsed := parse(typed), LocalSource)
                and parsed.path.is_dir()
                and not parsed.selector
                and has_ggufs
            ):
                folders[parsed.path] = found
                _report_damage(found)
        # This comes first, so that a bad flag is reported as one.
        self.initial = load_settings(config, {**flags, "models": self._models})
        self.folders = ServedFolders(folders, context)

    def _add(self, found: Mapping[str, str]) -> None:
        for name, source in found.items():
            if name in self._models and self._models[name]["source"] != source:
                raise ConfigError(
                    f'{self._models[name]["source"]} and {source} would both be called "{name}". '
                    "Name them in a file, and pass it with --config."
                )
            # A folder may hold more than fits in memory, so its models wait to be asked for.
            self._models[name] = {"source": source, "preload": len(found) == 1, **self._options}

    def reread(self, running: Settings) -> Settings:
        """The file may now name a model that has appeared in a folder since the start."""
        dropped = self.folders.dropped
        models = {name: m for name, m in self._models.items() if (name, m["source"]) not in dropped}
        for name, model in self.folders.models.items():
            models[name] = {**models.get(name, self._options), "source": model.source}
        # A folder that has been emptied still counts as naming the models. The catalog drops them.
        flags = {**self._flags, "models": models or self._models}
        return load_settings(self._config, flags, running=running)


def _report_damage(found: Mapping[str, str]) -> None:
    """A damaged model of Ollama's stays listed, so that a request for it is told the same."""
    for name, source in found.items():
        try:
            if is_manifest(Path(source)):
                Manifest(Path(source)).files()
        except SourceError as error:
            logger.warning("%s cannot be served: %s", name, error)
