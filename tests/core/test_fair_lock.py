import asyncio

import pytest

from app.core.fairness import FairLock


@pytest.mark.parametrize("cancelled", ["never", "while waiting", "as its turn comes"])
async def test_tenants_alternate_and_a_cancel_loses_no_turn(cancelled):
    lock, order = FairLock(), []

    async def take(name):
        async with lock.hold(lambda: [name[0]]):
            order.append(name)

    async with lock.hold(lambda: ["a"]):
        tasks = {name: asyncio.create_task(take(name)) for name in ("a1", "a2", "b1", "b2")}
        await asyncio.sleep(0)
        if cancelled == "while waiting":
            tasks["b1"].cancel()
    if cancelled == "as its turn comes":
        tasks["b1"].cancel()
    await asyncio.wait(tasks.values())
    expected = {
        "never": ["b1", "a1", "b2", "a2"],
        "while waiting": ["b2", "a1", "a2"],
        "as its turn comes": ["a1", "b2", "a2"],
    }
    assert (order, lock.is_held) == (expected[cancelled], False)
