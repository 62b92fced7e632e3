"""API keys by name, gathered from everywhere that the operator can put them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from app.config.files import read_text
from app.config.settings import ServerSettings
from app.core.errors import ConfigError

ADMIN = "admin"
_SHORTEST_PADDED_KEY = 24

# Something must follow the equals sign, or it is a key's base64 padding.
_LINE = re.compile(r"(?:([\w.@-]+)(?:\s+=\s+|\s*=\s*(?=[^=\s])))?(\S+)")


def by_position(_key: str, position: int) -> str:
    return f"key-{position}"


def named_keys(
    server: ServerSettings, give_name: Callable[[str, int], str] = by_position
) -> dict[str, str]:
    """Map each key's name to the key, except the admin key. `give_name` names the unnamed."""
    keys: dict[str, str] = {}
    for name, key in _entries(server):
        if key in keys.values():
            continue
        name = name or give_name(key, len(keys) + 1)
        if name in keys or name == ADMIN:
            raise ConfigError(f'The API key name "{name}" is taken. Give the key another.')
        keys[name] = key
    return keys


def _entries(server: ServerSettings) -> Iterator[tuple[str | None, str]]:
    if isinstance(server.api_keys, dict):
        yield from ((name, key.get_secret_value()) for name, key in server.api_keys.items())
    else:
        yield from ((None, key.get_secret_value()) for key in server.api_keys)
    if server.api_keys_file:
        yield from _read_keys(server.api_keys_file)
    if server.api_key:
        yield None, server.api_key.get_secret_value()


def _read_keys(path: Path) -> list[tuple[str | None, str]]:
    entries: list[tuple[str | None, str]] = []
    for number, text in enumerate(read_text(path).split("\n"), start=1):
        if not (line := re.sub(r"(^|\s)#.*", "", text).strip()):
            continue
        match = _LINE.fullmatch(line)
        key = match[2].strip("\"'") if match else ""
        if not match or not line.isascii() or not key or _lacks_its_key(line):
            raise ConfigError(f"{path}: line {number} is neither KEY nor NAME = KEY.")
        entries.append((match[1], key))
    # An empty file must not leave the server open.
    if not entries:
        raise ConfigError(f"{path} holds no keys. Add one, or unset server.api_keys_file.")
    return entries


def _lacks_its_key(text: str) -> bool:
    """Detect a name with no key, such as `ann=`.

    If it were taken as a key, anyone could guess it.
    """
    return bool(re.fullmatch(r"[\w.@-]+=", text)) and len(text) < _SHORTEST_PADDED_KEY
