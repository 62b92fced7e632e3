"""API keys by name, gathered from everywhere that the operator can put them."""

import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path

from app.config.files import read_text
from app.config.settings import ServerSettings
from app.core.caller import Caller
from app.core.errors import ConfigError

ADMIN = "admin"
_SHORTEST_IN_FILE = 12

# Something must follow the equals sign, or it is a key's base64 padding.
_LINE = re.compile(
    r"""(?:(?P<name>[\w.@-]+)(?P<equals>\s+=\s+|\s*=\s*(?=[^=\s])))?"""
    r"""(?P<quote>["']?)(?P<key>[!-~]+)(?P=quote)""",
    re.ASCII,
)
# As in `Production`, `k8s-keys-2` or `TeamKeys`. A random key next to never reads like this.
_WORD = r"(?:[A-Z]?[a-z]{1,20}(?:[A-Z][a-z]{2,20})*|[A-Z]{1,20})?(?:\d{1,4}[A-Za-z]?\d?)?"
_WORDS = re.compile(rf"(?!sk-){_WORD}(?:[-_./@&+']{_WORD})*")
# What parts a name from its key in other formats, or comments a line out in them.
_SEPARATOR = re.compile(r"[:,;|]|=[^=]|^//")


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
        if name in keys or name in (ADMIN, Caller().name):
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
        problem = _problem(match) if match else "is neither KEY nor NAME = KEY"
        if problem or not match:
            # The line is never quoted, since it may hold a secret.
            raise ConfigError(f"{path}: line {number} {problem}. A comment starts with #.")
        entries.append((match["name"], match["key"]))
    # An empty file must not leave the server open.
    if not entries:
        raise ConfigError(f"{path} holds no keys. Add one, or unset server.api_keys_file.")
    return entries


def _problem(line: re.Match[str]) -> str | None:
    """Why a line cannot be trusted. Taken as a key, a heading would let anyone in."""
    name, key = line["name"], line["key"]
    is_short = len(key) < _SHORTEST_IN_FILE
    may_be_one_key = line["equals"] == "=" and _looks_random(name)
    has_separator = key[0] in "\"'" or key[-1] in ",;" or (not name and _SEPARATOR.search(key))
    if not line["quote"] and (may_be_one_key or (has_separator and not is_short)):
        return 'can be read in two ways. Write it as NAME = "KEY", with the spaces and quotes'
    if is_short:
        return (
            f"has no key of {_SHORTEST_IN_FILE} characters or more. "
            "Make one with `openssl rand -hex 24`"
        )
    text = key.strip(string.punctuation)
    if not text or (not name and (_WORDS.fullmatch(text) or key[0] + key[-1] in ("[]", "<>"))):
        return "reads like a heading. If it is a key, write it as NAME = KEY"
    return None


def _looks_random(text: str) -> bool:
    return bool(re.search(r"[^\W_]{16}", text)) and not _WORDS.fullmatch(text)
