"""The API keys that `corral keys add` has made. Only their digests are stored."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from app.config.settings import KeyLimits
from app.core.errors import InvalidRequestError
from app.state.database import Database, StateError, UnreadableStateError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_ALL = "SELECT * FROM keys ORDER BY created"
_ADD = "INSERT INTO keys (digest, name, limits, created) VALUES (?, ?, ?, ?)"
_REVOKE = "UPDATE keys SET revoked = ? WHERE digest = ?"


@dataclass(frozen=True, slots=True)
class Key:
    """An API key, without its secret. Only a stored key has `created`."""

    name: str
    digest: str
    limits: KeyLimits
    created: float | None = None


class StoredKeys:
    """A copy of the `keys` table, which follows the changes that any server makes to it.

    Each change adds a byte to a file beside the database. So one `stat` tells whether the copy is
    current, and the file shows that there were keys even if the database is damaged or gone.
    """

    def __init__(self, database: Database) -> None:
        self.keys: list[Key] = []
        # The digests of those that were revoked.
        self.revoked: set[str] = set()
        # Whether a key was ever stored. Revoking the last one must not open the server.
        self.ever_used = False
        # Why `keys` cannot be trusted just now.
        self.problem: StateError | None = None
        self._database = database
        self._changes = database.folder / "keys.changes"
        self._seen: int | None = 0
        self._failed_at = 0.0
        self._lock = asyncio.Lock()

    async def refresh(self, *, force: bool = False) -> bool:
        """Reads the table if it may have changed, and says whether it did so."""
        if not force and not self._is_stale():
            return False
        async with self._lock:
            if force or self._is_stale():
                await self._read()
        return True

    async def add(self, key: Key) -> None:
        row = key.digest, key.name, key.limits.model_dump_json(), key.created
        try:
            await self._change(lambda db: db.execute(_ADD, row))
        except sqlite3.IntegrityError:
            raise name_taken(key.name) from None

    async def revoke(self, key: Key) -> None:
        await self._change(lambda db: db.execute(_REVOKE, (time.time(), key.digest)))

    def _is_stale(self) -> bool:
        may_retry = self.problem and time.monotonic() > self._failed_at + _RETRY_SECONDS
        return bool(self.ever_used and may_retry) or self._count_changes() != self._seen

    def _count_changes(self) -> int | None:
        """None if the folder cannot be looked into."""
        try:
            return self._changes.stat().st_size
        except OSError as error:
            return None if isinstance(error, PermissionError) else 0

    async def _read(self) -> None:
        changes = self._count_changes()
        try:
            rows = await self._database.read(lambda db: db.execute(_ALL).fetchall())
            self.keys = [self._key(row) for row in rows if row["revoked"] is None]
        except StateError as error:
            if str(error) != str(self.problem):
                logger.warning("Stored keys and usage are off. %s", error)
            self.problem, self._failed_at = error, time.monotonic()
            self.ever_used |= changes is None and isinstance(error, UnreadableStateError)
        else:
            self.problem = None
            self.revoked = {row["digest"] for row in rows if row["revoked"] is not None}
            self.ever_used |= bool(rows)
            # The database was copied here alone, as from a backup.
            if rows and not changes:
                with suppress(OSError):
                    self._note_change()
        self.ever_used |= bool(changes)
        self._seen = changes

    def _key(self, row: sqlite3.Row) -> Key:
        try:
            limits = KeyLimits.model_validate_json(row["limits"])
        except ValueError:
            raise self._database.damaged("a key's limits cannot be read") from None
        return Key(row["name"], row["digest"], limits, row["created"])

    async def _change(self, work: Callable[[sqlite3.Connection], object]) -> None:
        def noted_work(db: sqlite3.Connection) -> None:
            work(db)
            # If this fails, nothing is committed, so no change goes unnoticed.
            self._note_change()

        await self._database.write(noted_work)
        # Another server may have seen the first note, and read the table before the commit.
        await self._database.read(lambda _: self._note_change())

    def _note_change(self) -> None:
        self._changes.touch(mode=0o600)
        with self._changes.open("ab") as file:
            file.write(b".")


def name_taken(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f'The name "{name}" is taken or reserved. Give the key another.', param="name"
    )
