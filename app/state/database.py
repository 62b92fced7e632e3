"""The state database: opening, migrating, and transactions that stay off the event loop."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from app.config.settings import ServerSettings
from app.core.errors import UnavailableError
from app.state.schema import MIGRATIONS

T = TypeVar("T")

# How long to wait for another server's transaction.
_BUSY_SECONDS = 10.0
# ERROR is what a missing table gives.
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


class StateError(UnavailableError):
    """The state folder cannot be used just now. Nothing of the transaction was kept."""

    default_code = "state_unavailable"


class UnreadableStateError(StateError):
    """A database exists, but what it holds is unknown: it is damaged, private or too new."""


def state_folder(settings: ServerSettings) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return (settings.state_dir or home / "corral").expanduser().absolute()


class Database:
    """Opens on first use, and again after a failure, so a mended folder needs no restart.

    It keeps SQLite's rollback journal. Unlike a write-ahead log, that can be read on a disk that is
    full or read-only, and a server that could not read its keys would have to refuse everyone.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "corral.db"
        self._connection: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "state")

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` on one snapshot."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, "DEFERRED", work))

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in one transaction, which no other server's write can interleave with.

        If the caller is cancelled, the work may still be committed.
        """
        return await asyncio.wrap_future(self._thread.submit(self._transact, "IMMEDIATE", work))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))

    def damaged(self, sign: str) -> UnreadableStateError:
        return UnreadableStateError(
            f"{self.path} is damaged ({sign}), and was left as it is. Restore it from a "
            "backup, or move it away to start with no stored keys, usage or batches."
        )

    def _transact(self, mode: str, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            connection = self._connection or self._connect()
            with connection:
                connection.execute(f"BEGIN {mode}")
                return work(connection)
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except (OSError, sqlite3.DatabaseError) as error:
            self._disconnect()
            raise self._explain(error) from error

    def _connect(self) -> sqlite3.Connection:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite would let everyone read it. Its journal takes this file's mode.
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        connection = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)
        try:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA foreign_keys = ON")
            # SQLite would go on writing to the tables that are sound.
            if connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                raise self.damaged("it fails SQLite's check")
            self._migrate(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        if _version(connection) == len(MIGRATIONS):
            return
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            # Read again, since another server may have migrated it before we had the lock.
            version = _version(connection)
            if version > len(MIGRATIONS):
                raise UnreadableStateError(
                    f"A later release of Corral wrote {self.path}. "
                    "Upgrade Corral, or set server.state_dir to another folder."
                )
            for step in MIGRATIONS[version:]:
                for statement in step:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _explain(self, error: OSError | sqlite3.DatabaseError) -> StateError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE:
            return self.damaged(str(error))
        is_private = isinstance(error, PermissionError) or code == sqlite3.SQLITE_CANTOPEN
        kind = UnreadableStateError if is_private and self._may_exist() else StateError
        reason = error.strerror if isinstance(error, OSError) else error
        return kind(
            f"The state folder {self.folder} cannot be used: {reason}. "
            "Make room or give access there, or set server.state_dir."
        )

    def _may_exist(self) -> bool:
        try:
            return self.path.exists()
        except PermissionError:
            # Another user's state folder may hold keys. Another user's home is not ours at all.
            return os.access(self.folder.parent, os.X_OK)


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
