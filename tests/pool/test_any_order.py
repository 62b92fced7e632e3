"""Any order of requests, cancels, unloads, failed loads and crashes leaves the pool sound."""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from app.core.errors import CorralError
from app.pool.workers.client import WorkerClient
from tests.pool.harness import HELLO, running, until

SIZES = {"a": 6, "b": 5, "c": 3, "d": 2}
BUDGET = 10
MAX_MODELS = 2
ACTIONS = {"ask": 50, "cancel": 15, "crash": 4, "kill": 4, "unload": 5, "break": 6, "settle": 16}


def script(name, load="ok"):
    return {"memory": {"GPU0": SIZES[name]}, "load": load}


@pytest.fixture
def overdrafts(monkeypatch):
    """Judged by the processes that really exist whenever a load starts, not by the pool's books."""
    loaded, found = [], []
    load = WorkerClient.load

    def audited(worker, spec):
        loaded.append(worker)
        alive = [other.model for other in loaded if psutil.pid_exists(other.pid)]
        if len(alive) > MAX_MODELS or sum(map(SIZES.get, alive)) > BUDGET:
            found.append(alive)
        return load(worker, spec)

    monkeypatch.setattr(WorkerClient, "load", audited)
    return found


async def act(h, rng, tasks):
    name = rng.choice(list(SIZES))
    pending = [task for task in tasks if not task.done()]
    match rng.choices(list(ACTIONS), list(ACTIONS.values()))[0]:
        case "ask":
            tasks.append(asyncio.create_task(h.ask(name, background=rng.random() < 0.3)))
        case "crash":
            tasks.append(asyncio.create_task(h.ask(name, "crash")))
        case "unload":
            tasks.append(asyncio.create_task(h.pool.unload(name)))
        case "cancel" if pending:
            rng.choice(pending).cancel()
        case "kill" if pid := h.status(name).pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        case "break":
            h.rewrite(name, **script(name, rng.choice(["ok", "fail", "crash", "out_of_memory"])))
        case "settle" if pending:
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    for _ in range(rng.randrange(4)):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("POOL_TEST_SEEDS", "4"))))
async def test_any_order(tmp_path, monkeypatch, overdrafts, seed):
    monkeypatch.setattr("app.pool.failures.backoff", lambda *_: 0)
    monkeypatch.setattr("app.pool.placement.swapping._LONGEST_TURN_SECONDS", 0.5)
    monkeypatch.setattr("app.pool.loader._STAND_BACK_SECONDS", 0.05)
    rng = random.Random(seed)
    models = {name: {"script": script(name), "preload": name == "d"} for name in SIZES}
    children = psutil.Process().children()
    limits = {"max_models": MAX_MODELS, "memory_budget": {"GPU0": BUDGET}}
    async with running(tmp_path, models, **limits) as h:
        tasks = []
        for _ in range(120):
            await act(h, rng, tasks)
        results = await asyncio.gather(*tasks, return_exceptions=True)

        answers = Counter(
            r for r in results if not isinstance(r, CorralError | asyncio.CancelledError)
        )
        assert answers.keys() <= {HELLO, None}
        assert answers[HELLO]
        assert not overdrafts
        # A leaked lease would keep a model from unloading, and a leaked claim from loading.
        for name in SIZES:
            h.rewrite(name, **script(name))
            await h.pool.unload(name)
        assert await asyncio.gather(*map(h.ask, SIZES)) == [HELLO] * len(SIZES)
        await until(
            lambda: not any(s.running or s.waiting or s.deferred for s in h.pool.statuses())
        )
    assert psutil.Process().children() == children
