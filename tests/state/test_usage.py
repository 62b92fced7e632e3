"""The ledger against a real database."""

import asyncio
from datetime import timedelta

from app.state import usage
from app.state.database import Database, StateError
from app.state.usage import Ledger


async def test_the_first_user_of_a_day_has_a_row_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "USERS_PER_DAY", 1)
    tomorrow = usage.today() + timedelta(days=1)
    async with Database(tmp_path) as database, Ledger(database) as ledger:
        users = [ledger.account("t", "ann", "m", user).user for user in ("u1", "u2")]
        assert users == ["u1", "(others)"]
        monkeypatch.setattr(usage, "today", lambda: tomorrow)
        for user in ("u3", "u4"):
            ledger.add(ledger.account("t", "ann", "m", user), 1, 5, 0, 2)
        rows = await ledger.report(tomorrow, "t", by=["user"])
    assert [(row["user"], row["requests"]) for row in rows] == [("(others)", 1), ("u3", 1)]


async def test_a_failed_save_is_tried_again_with_no_further_request(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_SYNC_SECONDS", 0.01)
    async with Database(tmp_path) as database, Ledger(database) as ledger:
        write, faults, saved = database.write, [StateError("The disk is full.")], asyncio.Event()

        async def fail_once(work):
            if faults:
                raise faults.pop()
            await write(work)
            saved.set()

        monkeypatch.setattr(database, "write", fail_once)
        ledger.add(ledger.account("t", "ann", "m", ""), 1, 5, 0, 2)
        await asyncio.wait_for(saved.wait(), 30)
        query = "SELECT sum(prompt_tokens) FROM usage"
        assert await database.read(lambda db: db.execute(query).fetchone()[0]) == 5
