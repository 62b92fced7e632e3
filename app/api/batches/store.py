"""Where files and batches are kept: rows in the state database, and their contents beside it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection, Row

from app.api.batches.objects import DAY, LIFETIME, FileObject, StoredBatch, new_id, now
from app.core.errors import InvalidRequestError, NotFoundError, TooLargeError
from app.state.database import Database, StateError

UPLOAD_SUFFIX = ".part"
# Each holds a file descriptor.
_OPEN_BATCHES_PER_KEY = 512
# What any file or batch counts as, so that the limit on their size also bounds their number.
_LEAST_BYTES = 16_384
_UNUSED = "id NOT IN (SELECT input_file_id FROM batches WHERE expires_at IS NULL)"


class BatchStore:
    """Every key's files and batches, shared by the servers that have this state folder.

    A file that has expired or was deleted is hidden at once. Its content stays for as long as an
    open batch reads it.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.folder = database.folder / "files"

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns the folder's failures into errors that a client can be told."""
        try:
            yield
        except OSError as error:
            raise StateError(
                f"The folder {self.folder} cannot be used: {error.strerror}. "
                "Make room or give access there, or set server.state_dir."
            ) from error

    def result_paths(self, batch_id: str) -> tuple[Path, Path]:
        return self.folder / f"{batch_id}_output.jsonl", self.folder / f"{batch_id}_error.jsonl"

    async def bytes_of(self, tenant: str) -> int:
        return await self._database.read(lambda db: _bytes_of(db, tenant))

    # Files.

    async def add_file(self, tenant: str, file: FileObject, upload: Path, limit: int) -> None:
        def add(db: Connection) -> None:
            _insert_file(db, tenant, file, content=file.id)
            if _bytes_of(db, tenant) > limit:
                raise no_room(limit)
            upload.rename(self.folder / file.id)
            sync_folder(self.folder)

        await self._database.write(add)

    async def file(self, tenant: str, file_id: str) -> tuple[FileObject, Path]:
        row = await self._database.read(lambda db: _find_file(db, tenant, file_id))
        return FileObject(**row), self.folder / row["content"]

    async def files(
        self, tenant: str, purpose: str | None, after: str | None, limit: int, *, ascending: bool
    ) -> list[FileObject]:
        beyond, order = (">", "ASC") if ascending else ("<", "DESC")
        query = f"""
            SELECT * FROM files WHERE tenant = :tenant AND expires_at > :now
            AND (:purpose IS NULL OR purpose = :purpose) AND (:after IS NULL OR id {beyond} :after)
            ORDER BY id {order} LIMIT :limit"""
        rows = await self._select(query, tenant=tenant, purpose=purpose, after=after, limit=limit)
        return [FileObject(**row) for row in rows]

    async def delete_file(self, tenant: str, file_id: str) -> None:
        def delete(db: Connection) -> None:
            _find_file(db, tenant, file_id)
            self._remove_unused(db, "id = ?", file_id)
            db.execute("UPDATE files SET expires_at = 0 WHERE id = ?", [file_id])

        await self._database.write(delete)

    def _remove_unused(self, db: Connection, condition: str, value: object) -> None:
        where = f"FROM files WHERE {condition} AND {_UNUSED}"
        # The content goes first, since on a full disk the database needs its room.
        for (content,) in db.execute(f"SELECT content {where}", [value]).fetchall():
            (self.folder / content).unlink(missing_ok=True)
        db.execute(f"DELETE {where}", [value])

    # Batches.

    async def add_batch(self, batch: StoredBatch) -> None:
        def add(db: Connection) -> None:
            _find_file(db, batch.tenant, batch.input_file_id)
            count = "SELECT count(*) FROM batches WHERE tenant = ? AND expires_at IS NULL"
            if db.execute(count, [batch.tenant]).fetchone()[0] >= _OPEN_BATCHES_PER_KEY:
                raise InvalidRequestError(
                    f"This key already has {_OPEN_BATCHES_PER_KEY} batches that have not ended. "
                    "Wait for one, or cancel one.",
                    code="limit_exceeded",
                )
            _save_batch(db, batch)

        await self._database.write(add)

    async def batch(self, tenant: str, batch_id: str) -> StoredBatch:
        return await self._database.read(lambda db: _find_batch(db, tenant, batch_id))

    async def batches(self, tenant: str | None, after: str | None, limit: int) -> list[StoredBatch]:
        """Newest first. With no tenant, those of all keys."""
        query = """
            SELECT record FROM batches WHERE tenant = coalesce(:tenant, tenant)
            AND (:after IS NULL OR id < :after)
            AND (expires_at IS NULL OR expires_at > :now) ORDER BY id DESC LIMIT :limit"""
        return _batches(await self._select(query, tenant=tenant, after=after, limit=limit))

    async def open_batches(self) -> list[StoredBatch]:
        """Those of all keys, oldest first."""
        query = "SELECT record FROM batches WHERE expires_at IS NULL ORDER BY id"
        return await self._database.read(lambda db: _batches(db.execute(query).fetchall()))

    async def update(
        self, tenant: str | None, batch_id: str, change: Callable[[StoredBatch], None]
    ) -> StoredBatch:
        """Changes a batch unless it has ended. If this ends it, its results become files."""

        def update(db: Connection) -> StoredBatch:
            batch = _find_batch(db, tenant, batch_id)
            if batch.is_open:
                change(batch)
                if not batch.is_open:
                    self._publish(db, batch)
                _save_batch(db, batch)
            return batch

        return await self._database.write(update)

    def _publish(self, db: Connection, batch: StoredBatch) -> None:
        def publish(path: Path, size: int) -> str | None:
            if not size:
                path.unlink(missing_ok=True)
                return None
            file = FileObject(
                id=new_id("file-"),
                bytes=size,
                created_at=(created := now()),
                expires_at=created + batch.output_seconds,
                filename=path.name,
                purpose="batch_output",
            )
            _insert_file(db, batch.tenant, file, content=path.name)
            return file.id

        paths = self.result_paths(batch.id)
        batch.output_file_id, batch.error_file_id = map(publish, paths, batch.sizes)

    async def sweep(self) -> None:
        """Removes what has expired, and what a crash or a lost database has left in the folder."""

        def sweep(db: Connection) -> None:
            self._remove_unused(db, "expires_at <= ?", now())
            db.execute("DELETE FROM batches WHERE expires_at <= ?", [now()])
            known = {content for (content,) in db.execute("SELECT content FROM files")}
            for (batch_id,) in db.execute("SELECT id FROM batches WHERE expires_at IS NULL"):
                known |= {path.name for path in self.result_paths(batch_id)}
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):
                    if path.name not in known and _is_abandoned(path):
                        path.unlink()

        await self._database.write(sweep)

    async def _select(self, query: str, **values: object) -> list[Row]:
        values["now"] = now()
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _is_abandoned(path: Path) -> bool:
    """An upload may still be arriving, and a whole file's database may yet be restored."""
    status = path.stat()
    is_whole = status.st_size and path.suffix != UPLOAD_SUFFIX
    return status.st_mtime < now() - (LIFETIME if is_whole else DAY)


def sync_folder(folder: Path) -> None:
    """Makes the names of new files outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def no_room(limit: int) -> TooLargeError:
    return TooLargeError(
        f"This key's files would take more than {limit:,} bytes (limits.files_size_per_key). "
        "Delete some of them.",
        code="storage_full",
    )


def _bytes_of(db: Connection, tenant: str) -> int:
    query = """SELECT total(max(bytes, :least)) FROM (
        SELECT bytes FROM files WHERE tenant = :tenant UNION ALL
        SELECT bytes FROM batches WHERE tenant = :tenant AND expires_at IS NULL)"""
    return int(db.execute(query, {"tenant": tenant, "least": _LEAST_BYTES}).fetchone()[0])


def _insert_file(db: Connection, tenant: str, file: FileObject, *, content: str) -> None:
    db.execute(
        """INSERT INTO files VALUES
        (:id, :tenant, :content, :filename, :purpose, :bytes, :created_at, :expires_at)""",
        {**file.model_dump(), "tenant": tenant, "content": content},
    )


def _find_file(db: Connection, tenant: str, file_id: str) -> Row:
    query = "SELECT * FROM files WHERE id = ? AND tenant = ? AND expires_at > ?"
    row: Row | None = db.execute(query, [file_id, tenant, now()]).fetchone()
    if row is None:
        raise _not_found("file", file_id)
    return row


def _save_batch(db: Connection, batch: StoredBatch) -> None:
    expires_at = None if batch.is_open else now() + LIFETIME
    values = batch.id, batch.tenant, batch.input_file_id, sum(batch.sizes), expires_at
    db.execute("REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?)", [*values, batch.model_dump_json()])


def _find_batch(db: Connection, tenant: str | None, batch_id: str) -> StoredBatch:
    query = """SELECT record FROM batches WHERE id = ? AND tenant = coalesce(?, tenant)
        AND (expires_at IS NULL OR expires_at > ?)"""
    if not (found := _batches(db.execute(query, [batch_id, tenant, now()]).fetchall())):
        raise _not_found("batch", batch_id)
    return found[0]


def _batches(rows: list[Row]) -> list[StoredBatch]:
    return [StoredBatch.model_validate_json(record) for (record,) in rows]


def _not_found(kind: str, given: str) -> NotFoundError:
    return NotFoundError(
        f"No {kind} has the id {given[:80]!r}. Each is private to its API key, and expires.",
        code=f"{kind}_not_found",
    )
