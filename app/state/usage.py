"""Token counts by day, key, model and user. They are added up in memory, and saved each second."""

import asyncio
import logging
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import UTC, date, datetime
from typing import Any, Literal, NamedTuple, Self, get_args

from app.state.database import Database, StateError

logger = logging.getLogger(__name__)

Column = Literal["day", "key", "model", "user"]
COLUMNS: tuple[Column, ...] = get_args(Column)
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
# Clients choose `user`, so a key's rows must be bounded. Further users share one row.
USERS_PER_DAY = 1000
_OTHER_USERS = "(others)"
_SYNC_SECONDS = 1.0

_ADD = f"""
    INSERT INTO usage (day, tenant, key, model, user, {", ".join(COUNTS)})
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)}
"""
_SPENT = "SELECT tenant, sum(prompt_tokens + completion_tokens) FROM usage WHERE day = ? GROUP BY 1"


class Account(NamedTuple):
    """What tokens are counted under. `key` is the name that the tenant had at the time."""

    tenant: str
    key: str
    model: str
    user: str


@dataclass(slots=True)
class _Counts:
    """Its fields are `COUNTS`."""

    requests: int = 0
    prompt: int = 0
    cached: int = 0
    completion: int = 0

    def add(self, requests: int, prompt: int, cached: int, completion: int) -> None:
        self.requests += requests
        self.prompt += prompt
        self.cached += cached
        self.completion += completion


_Rows = defaultdict[tuple[date, Account], _Counts]


def today() -> date:
    return datetime.now(UTC).date()


class Ledger:
    """Counts without waiting for the disk. What cannot be saved is kept, and still limits a key."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsaved: _Rows = defaultdict(_Counts)
        self._day = today()
        # Each tenant's tokens of that day: all servers' as of the last sync, and ours since.
        self._spent: Counter[str] = Counter()
        self._users: defaultdict[str, set[str]] = defaultdict(set)
        self._problem: StateError | None = None
        self._synced_at = 0.0
        self._is_due = False
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await self._sync()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._sync()
        for task in self._tasks:
            task.cancel()

    def account(self, tenant: str, key: str, model: str, user: str) -> Account:
        # Yesterday's users must not fill today's rows.
        self._today()
        users = self._users[tenant]
        if user and len(users) < USERS_PER_DAY:
            users.add(user)
        return Account(tenant, key, model, user if not user or user in users else _OTHER_USERS)

    def add(
        self, account: Account, requests: int, prompt: int, cached: int, completion: int
    ) -> None:
        self._unsaved[self._today(), account].add(requests, prompt, cached, completion)
        self._spent[account.tenant] += prompt + completion
        self._sync_soon()

    def spent(self, tenant: str) -> int:
        """The tenant's prompt and completion tokens today."""
        self._today()
        return self._spent[tenant]

    async def catch_up(self) -> None:
        """Learns what other servers have counted, unless that is fresh or the database is slow."""
        if time.monotonic() > self._synced_at + _SYNC_SECONDS:
            self._synced_at = time.monotonic()
            await asyncio.wait([self._sync_after(0)], timeout=_SYNC_SECONDS)

    async def report(
        self, since: date, tenant: str | None, by: Collection[Column] = COLUMNS
    ) -> list[dict[str, Any]]:
        """One row for each distinct value of `by`. With no tenant, every key's are included."""
        await asyncio.shield(self._sync_after(0))
        if self._problem:
            raise StateError(f"Usage is not being saved. {self._problem}")
        groups = ", ".join(column for column in COLUMNS if column in by)
        query = f"""
            SELECT {groups}, {", ".join(f"sum({name}) AS {name}" for name in COUNTS)} FROM usage
            WHERE day >= ? AND tenant = coalesce(?, tenant) GROUP BY {groups} ORDER BY {groups}
        """
        values = since.isoformat(), tenant
        return await self._database.read(lambda db: list(map(dict, db.execute(query, values))))

    def _today(self) -> date:
        if (day := today()) != self._day:
            self._day = day
            self._spent.clear()
            self._users.clear()
        return day

    def _sync_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._sync_after(self._synced_at + _SYNC_SECONDS - time.monotonic())

    def _sync_after(self, seconds: float) -> asyncio.Task[None]:
        """A sync has a task of its own, since one that is cancelled may or may not have saved."""

        async def sync() -> None:
            await asyncio.sleep(seconds)
            await self._sync()

        self._tasks.add(task := asyncio.create_task(sync()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _sync(self) -> None:
        async with self._lock:
            self._synced_at, self._is_due = time.monotonic(), False
            await self._save()
            with suppress(StateError):
                await self._read_spent(self._today())

    async def _read_spent(self, day: date) -> None:
        query = _SPENT, [day.isoformat()]
        spent = Counter(await self._database.read(lambda db: dict(db.execute(*query).fetchall())))
        for (row_day, account), counts in self._unsaved.items():
            if row_day == day:
                spent[account.tenant] += counts.prompt + counts.completion
        if day == self._today():
            self._spent = spent

    async def _save(self) -> None:
        rows, self._unsaved = self._unsaved, defaultdict(_Counts)
        if not rows:
            return
        try:
            await self._database.write(lambda db: _write(db, rows))
            self._problem = None
        except StateError as error:
            if str(error) != str(self._problem):
                logger.warning("Usage is not being saved. %s", error)
            self._problem = error
            for row, counts in self._unsaved.items():
                rows[row].add(*astuple(counts))
            self._unsaved = rows
            self._sync_soon()


def _write(db: sqlite3.Connection, rows: _Rows) -> None:
    for (day, account), counts in rows.items():
        db.execute(_ADD, [day.isoformat(), *account, *astuple(counts)])
