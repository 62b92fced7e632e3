"""Writes an agent's settings as JSON or TOML, over whatever its file already holds."""

import json
import shutil
import tomllib
from collections.abc import Iterator
from itertools import count, starmap
from pathlib import Path

from app.cli.agents.settings import AgentSettings
from app.cli.toml_text import toml_header, toml_pair
from app.core.errors import CorralError
from app.core.text import decode_text


def render(settings: AgentSettings, path: Path) -> str:
    """The text of a file at `path` that holds only these settings."""
    return _dump(_merged({}, settings), path)


def _dump(settings: AgentSettings, path: Path) -> str:
    if path.suffix == ".toml":
        return "\n".join(_toml_lines(settings, ())).lstrip() + "\n"
    return json.dumps(settings, indent=2, ensure_ascii=False) + "\n"


def update(path: Path, settings: AgentSettings) -> Path | None:
    """Keeps the file's other settings. Returns a copy of the old file, if it had to change."""
    try:
        existing = _read(path)
        wanted = _merged(existing, settings)
        if wanted == existing:
            return None
        # Comments do not survive parsing, so the old text is kept as well.
        backup = _back_up(path) if path.exists() else None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_dump(wanted, path), encoding="utf-8")
    except OSError as error:
        raise CorralError(
            f"Cannot update {path}: {error.strerror}. Leave out --write to print the settings."
        ) from None
    return backup


def _read(path: Path) -> AgentSettings:
    try:
        text = decode_text(path.read_bytes()) if path.exists() else ""
        parsed = tomllib.loads(text) if path.suffix == ".toml" else json.loads(text.strip() or "{}")
    except ValueError as error:
        raise CorralError(f"Cannot parse {path}: {error}. Fix it, or move it away.") from None
    if not isinstance(parsed, dict):
        raise CorralError(f"{path} does not hold an object. Fix it, or move it away.")
    return parsed


def _back_up(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def _merged(old: AgentSettings, new: AgentSettings) -> AgentSettings:
    merged = dict(old)
    for key, value in new.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merged(old[key] if isinstance(old.get(key), dict) else {}, value)
        else:
            merged[key] = value
    return merged


def _toml_lines(table: AgentSettings, names: tuple[str, ...]) -> Iterator[str]:
    values = {key: value for key, value in table.items() if not isinstance(value, dict)}
    if names and (values or not table):
        yield f"\n{toml_header(names)}"
    yield from starmap(toml_pair, values.items())
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _toml_lines(value, (*names, key))
