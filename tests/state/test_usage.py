"""The ledger against a real database."""

from datetime import timedelta

from app.state import usage
from app.state.database import Database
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
