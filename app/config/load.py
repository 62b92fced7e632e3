"""Loads the settings. Flags override `CORRAL_*` variables, which override the TOML file."""

import logging
import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.config.environment import Location, read_environment
from app.config.files import read_toml
from app.config.problems import describe
from app.config.settings import Settings
from app.core.errors import ConfigError

logger = logging.getLogger(__name__)

DEFAULT_SOURCES = ("HuggingFaceTB/SmolLM2-360M-Instruct", "sentence-transformers/all-MiniLM-L6-v2")

Table = Mapping[str, Any]


def load_settings(
    config: Path | None = None,
    flags: Table | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    running: Settings | None = None,
) -> Settings:
    """`flags` has the shape of the file. Raises a `ConfigError` that says where the fault is.

    A reload passes the `running` settings. It refuses a file that looks like a failed write, of
    which a start only warns.
    """
    settings, is_empty = Settings(), False
    # Each layer is validated as it is added, so that a fault is blamed on the layer that has it.
    if name := config or environ.get("CORRAL_CONFIG"):
        path = Path(name).expanduser()
        is_empty = not (table := read_toml(path))
        settings = _overlay(settings, table, {(): str(path)}, path.parent.absolute())
    if running and is_empty:
        raise ConfigError(f"{name} is empty. Write it again.", code="empty_config")
    table, variables = read_environment(environ, settings.models)
    settings = _overlay(settings, table, {**variables, (): "environment"})
    settings = _overlay(settings, flags or {}, {(): "command line"})
    if not settings.models:
        if running and tuple(running.models) != DEFAULT_SOURCES:
            raise ConfigError(f"{name} names no model. Add one.", code="empty_config")
        models = {source: {"source": source, "preload": True} for source in DEFAULT_SOURCES}
        settings = _overlay(settings, {"models": models}, {(): "defaults"})
    if problem := _contradiction(settings):
        raise ConfigError(f"{name}: {problem}" if name else problem)
    if is_empty:
        server = settings.server
        has_keys = server.api_key or server.api_keys or server.api_keys_file
        logger.warning(
            "The config file %s is empty, so the models are %s%s.",
            name,
            ", ".join(settings.models),
            "" if has_keys else ", and no API key is set",
        )
    return settings


def _overlay(
    settings: Settings, table: Table, origins: Mapping[Location, str], folder: Path | None = None
) -> Settings:
    merged = _merge(settings.model_dump(exclude_unset=True), table)
    try:
        return Settings.model_validate(merged, context=folder)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it is the one to report.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        location = problem["loc"]
        nearest = max((key for key in origins if key == location[: len(key)]), key=len)
        raise ConfigError(f"{origins[nearest]}: {describe(problem)}") from None


def _merge(weaker: Table, stronger: Table) -> dict[str, Any]:
    merged = dict(weaker)
    for key, value in stronger.items():
        both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _contradiction(settings: Settings) -> str | None:
    """Find settings that conflict with each other, even if they come from different layers."""
    if settings.server.tls_key and not settings.server.tls_certificate:
        return "server.tls_key needs server.tls_certificate."
    owners = {name: name for name in settings.models}
    for name, model in settings.models.items():
        if model.chat_template and model.chat_template_file:
            return f"models.{name}: set chat_template or chat_template_file, not both."
        for alias in model.aliases:
            if owners.setdefault(alias, name) != name:
                return f'models.{name}.aliases: "{alias}" already names {owners[alias]}.'
    default = settings.pool.default_model
    adapters = [
        f"{name}:{adapter}"
        for name, owner in owners.items()
        for adapter, options in settings.models[owner].adapters.items()
        if not options.fixed
    ]
    if default and default not in (*owners, *adapters):
        close = get_close_matches(default, [*owners, *adapters], n=1, cutoff=0)
        return f'pool.default_model: no model is called "{default}". Did you mean {close[0]}?'
    return None
