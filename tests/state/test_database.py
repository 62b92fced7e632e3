"""The database against real files: migrations, damage, and two servers at once."""

import asyncio
import sqlite3
import stat
from contextlib import closing

import pytest

from app.state import database
from app.state.database import Database, StateError, UnreadableStateError

FIRST = ("CREATE TABLE counts (n INTEGER)", "INSERT INTO counts VALUES (0)")
SECOND = ("ALTER TABLE counts ADD COLUMN label TEXT DEFAULT 'old'",)


@pytest.fixture
async def opened(tmp_path, monkeypatch):
    made = []

    def make(*steps, folder=tmp_path / "state"):
        monkeypatch.setattr(database, "MIGRATIONS", steps)
        made.append(Database(folder))
        return made[-1]

    yield make
    for each in made:
        await each.__aexit__()


def row(connection):
    return dict(connection.execute("SELECT * FROM counts").fetchone())


def add_one(connection):
    connection.execute("UPDATE counts SET n = ?", [row(connection)["n"] + 1])


async def test_it_needs_no_setup_and_is_private(opened):
    store = opened(FIRST)
    assert await store.read(row) == {"n": 0}
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (store.folder, store.path)]
    assert modes == [0o700, 0o600]


async def test_a_migration_keeps_the_rows(opened):
    await opened(FIRST).write(add_one)
    assert await opened(FIRST, SECOND).read(row) == {"n": 1, "label": "old"}


async def test_a_failed_migration_changes_nothing(opened):
    await opened(FIRST).write(add_one)
    with pytest.raises(StateError):
        await opened(FIRST, (*SECOND, "DROP TABLE missing")).read(row)
    assert await opened(FIRST).read(row) == {"n": 1}


async def test_a_later_release_s_database_is_left_alone(opened):
    await (store := opened(FIRST, SECOND)).write(add_one)
    before = store.path.read_bytes()
    with pytest.raises(UnreadableStateError, match="later release"):
        await opened(FIRST).write(add_one)
    assert store.path.read_bytes() == before


@pytest.mark.parametrize("kept", [0, 100, 4096])
async def test_a_damaged_database_is_left_alone(opened, kept):
    await (store := opened(FIRST)).write(add_one)
    good = store.path.read_bytes()
    store.path.write_bytes(damaged := good[:kept].ljust(len(good), b"\xff"))
    with pytest.raises(UnreadableStateError, match="damaged"):
        await (again := opened(FIRST)).write(add_one)
    assert store.path.read_bytes() == damaged
    store.path.write_bytes(good)
    assert await again.read(row) == {"n": 1}


async def test_a_folder_that_cannot_be_made_names_the_setting(opened, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StateError, match=r"server\.state_dir") as caught:
        await opened(FIRST, folder=tmp_path / "file" / "state").read(row)
    assert not isinstance(caught.value, UnreadableStateError)


async def test_failed_work_is_rolled_back(opened):
    def fail(connection):
        add_one(connection)
        raise KeyError

    with pytest.raises(KeyError):
        await (store := opened(FIRST)).write(fail)
    assert await store.read(row) == {"n": 0}


async def test_two_servers_lose_no_update(opened):
    stores = [opened(FIRST), opened(FIRST)]
    await asyncio.gather(*(store.write(add_one) for _ in range(10) for store in stores))
    with closing(sqlite3.connect(stores[0].path)) as judge:
        assert judge.execute("SELECT n FROM counts").fetchall() == [(20,)]
