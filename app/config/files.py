"""Reads the operator's text and TOML files, whatever their encoding mark or line endings."""

import re
import shlex
import tomllib
from pathlib import Path
from typing import Any

from app.core.errors import ConfigError
from app.core.text import decode_text


def read_text(path: Path) -> str:
    try:
        return re.sub(r"\r\n?", "\n", decode_text(path.read_bytes()))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if path.suffix.lower() in (".json", ".yaml", ".yml", ".ini"):
            raise ConfigError(
                f"{path} is not valid TOML. If it is llama-cpp-python's config or llama-server's "
                f"presets, convert it: corral import {shlex.quote(str(path))} > corral.toml"
            ) from None
        raise ConfigError(f"{path} is not valid TOML: {error}.{_hint(text, error)}") from None


def _hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Suggest the likely fix. It never quotes a value, which may be an API key."""
    position = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(position[1]) - 1 if position else -1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " Replace the curly quotes with straight ones."
    if re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return " The line holds a no-break or invisible space; retype it."
    if "\\" in line:
        return " Put text that holds backslashes in 'single quotes'."
    if line.lstrip().startswith("```"):
        return " Remove the Markdown fences that were copied with it."
    if re.match(r"\s*(;|//)", line):
        return " Comments start with #."
    if match := re.match(r"""\s*([\w.-]+)\s*=\s*[^\s"'\[{]""", line):
        return f" Put the value of {match[1]} in quotes, unless it is a number, true or false."
    return ""
