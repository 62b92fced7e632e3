"""Reads the operator's `tool_format`, whose names the configuration's own layer cannot know."""

from collections.abc import Mapping
from typing import Any

from app.chat.formats.tools import FORMATS, GENERIC
from app.config.model import ModelSettings
from app.config.tool_format import read_format
from app.core.call_syntax import ToolFormat
from app.core.errors import ConfigError


def check_formats(models: Mapping[str, ModelSettings]) -> None:
    known = [*FORMATS, GENERIC]
    for model, settings in models.items():
        if isinstance(name := settings.tool_format, str) and name and name.lower() not in known:
            raise ConfigError(
                f"models.{model}.tool_format is {name!r}, and must be a table or one of: "
                f"{', '.join(known)}."
            )


def chosen_format(setting: str | Mapping[str, Any] | None) -> str | ToolFormat | None:
    """None leaves the format to be detected."""
    if not setting:
        return None
    return setting.lower() if isinstance(setting, str) else read_format(setting)
