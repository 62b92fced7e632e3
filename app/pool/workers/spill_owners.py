"""Ties spilled prefixes to API keys' secrets, so that a revoked key's prompts leave the disk."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from app.core.loading import SpillStore
from app.hub.cache import write_json

logger = logging.getLogger(__name__)

# The label of each key that may have prefixes in the store, with its `CacheOwner.salt` if that is
# not the key's digest.
_INDEX = "owners.json"


class CacheOwner(NamedTuple):
    """Whose prefixes a request may reuse. The default is everyone's."""

    salt: str = ""
    # It ends the name of each of the owner's files.
    label: str = ""


class SpillOwners:
    """Follows the server's keys. It may be told of them before the store is open."""

    def __init__(self) -> None:
        self._store: SpillStore | None = None
        self._names: dict[str, str] = {}
        self._salts: dict[str, str] = {}

    def owner(self, digest: str) -> CacheOwner:
        label = _label(digest)
        return CacheOwner(self._salts.get(label) or digest, label)

    def set_keys(self, names: Mapping[str, str]) -> None:
        """`names` has every key's digest, with the name that the operator gave it, if any."""
        self._names = {_label(digest): name for digest, name in names.items()}
        self._update()

    def open(self, store: SpillStore | None) -> None:
        if not store:
            return
        self._store, folder = store, Path(store.directory)
        try:
            self._salts = msgspec.json.decode((folder / _INDEX).read_bytes(), type=dict[str, str])
        except FileNotFoundError:
            # Stores before version 3 salted a named key's prefixes with its name. They pass, once,
            # to the secret that has that name now.
            self._salts = dict(self._names) if any(folder.glob("*.kv")) else {}
        except (OSError, msgspec.DecodeError) as error:
            logger.warning("%s cannot be read, so it is written again: %s", folder / _INDEX, error)
        self._update()

    def _update(self) -> None:
        if not (store := self._store):
            return
        folder, revoked = Path(store.directory), self._salts.keys() - self._names.keys()
        self._salts = {label: self._salts.get(label, "") for label in self._names}
        try:
            for label in revoked:
                try:
                    store.revocation(label).touch()
                finally:
                    _remove(folder.glob(f"*-{label}.kv"))
            _remove(map(store.revocation, self._names))
            write_json(folder / _INDEX, self._salts)
        except OSError as error:
            logger.warning("The keys of spilled prefixes cannot be recorded: %s", error)


def _label(digest: str) -> str:
    return hashlib.sha256(digest.encode()).hexdigest()[:16]


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        path.unlink(missing_ok=True)
