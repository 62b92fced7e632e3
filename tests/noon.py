"""Budgets and usage start anew at 00:00 UTC. For them, a whole run takes place at one noon."""

import os
from datetime import UTC, date, datetime, time

from app.service import quota
from app.state import usage

# Servers inherit the day.
_DAY = os.environ.setdefault("DAY_OF_TESTS", datetime.now(UTC).date().isoformat())
NOON = datetime.combine(date.fromisoformat(_DAY), time(12), UTC)


class _Stopped(datetime):
    @classmethod
    def now(cls, tz):
        return NOON.astimezone(tz)


def stop_the_clock():
    usage.datetime = quota.datetime = _Stopped
