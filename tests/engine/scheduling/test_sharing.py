"""Who gets the device and the cache, by a clock that only the fake runner's passes advance."""

import itertools
from dataclasses import dataclass

import pytest

from app.core.events import Paused
from app.engine.scheduling.scheduler import Scheduler
from app.engine.scheduling.shares import ChunkSizer
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner

MEMORIES = ["attention", "sliding_window", "recurrent"]


@dataclass(frozen=True)
class Device:
    fixed: float
    per_token: float
    prefill_budget: float


# A small model on two cores, and an 8B model on a card.
CPU, GPU = Device(0.010, 0.0025, 1.0), Device(0.012, 0.00015, 0.15)


class Clocked(Rig):
    scheduler_type = Scheduler

    def __init__(self, monkeypatch, device):
        super().__init__(FakeRunner(cells=20_000, slots=64, batch_tokens=512, outputs=64))
        self.scheduler._sizer = ChunkSizer(device.prefill_budget)
        self.now, self._salts = 0.0, itertools.count()
        self.open, self.finished = [], 0
        launch = self.runner.launch

        def timed(entries):
            self.now += device.fixed + device.per_token * sum(len(each.tokens) for each in entries)
            launch(entries)

        self.runner.launch = timed
        monkeypatch.setattr("app.engine.generator.perf_counter", lambda: self.now)
        monkeypatch.setattr("app.engine.lifecycle.perf_counter", lambda: self.now)

    def fresh(self, prompt, reply, **fields):
        return self.submit([1] * prompt, job(reply, cache_salt=str(next(self._salts)), **fields))

    def step_job(self, **fields):
        """One step, with 32 short requests kept open."""
        still_open = [each for each in self.open if not self.end(each)]
        self.finished += len(self.open) - len(still_open)
        places = range(len(still_open), 32)
        self.open = still_open + [self.fresh(60, 8 + n, tenant="job", **fields) for n in places]
        self.step()

    def chat(self, step):
        """Seconds from a chat's arrival, which is just after a pass was launched."""
        started = self.now
        step()
        chat = self.fresh(40, 24, tenant="person")
        while not self.end(chat):
            step()
        return self.now - started


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize(("background", "most"), [(False, 4), (True, 1.5)])
def test_a_chat_beside_a_job(monkeypatch, device, background, most):
    rig = Clocked(monkeypatch, device)
    alone = rig.chat(rig.step)
    for pause in (20, 3, 4, 5):
        for _ in range(pause):
            rig.step_job(background=background)
        assert rig.chat(lambda: rig.step_job(background=background)) <= most * alone
    assert rig.finished


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_stream_leaves_a_job_about_half_of_its_rate(monkeypatch, device):
    def seconds(has_stream):
        rig = Clocked(monkeypatch, device)
        if has_stream:
            rig.fresh(1, 5000, tenant="person")
        while rig.finished < 32:
            rig.step_job()
        return rig.now

    assert seconds(True) <= 2.3 * seconds(False)


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("streams", [[1] * 8, [4, 4]])
def test_equal_keys_are_batched_as_one_key_would_be(monkeypatch, device, streams):
    def seconds(tenant_of):
        rig = Clocked(monkeypatch, device)
        for key, count in enumerate(streams):
            for _ in range(count):
                rig.fresh(20, 60, tenant=tenant_of(key))
            rig.step(3)
        rig.drain()
        return rig.now

    assert seconds(str) <= 1.1 * seconds(lambda _: "one")


def test_on_a_gpu_unequal_keys_still_decode_together(monkeypatch):
    rig = Clocked(monkeypatch, GPU)
    for tenant in "a" + "b" * 15:
        rig.fresh(1, 100, tenant=tenant)
    rig.drain()
    assert len(rig.runner.batches) < 110


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_long_prompt_gets_its_share_beside_many_keys_streams(monkeypatch, device):
    def seconds(streams):
        rig = Clocked(monkeypatch, device)
        for key in range(streams):
            rig.fresh(1, 1000, tenant=str(key))
        rig.step(5)
        started, prompt = rig.now, rig.fresh(1500, 1, tenant="long")
        while not rig.end(prompt):
            rig.step()
        return rig.now - started

    assert seconds(6) <= 3.2 * seconds(0)


def test_a_fresh_worker_starts_background_work_with_a_short_pass(monkeypatch):
    rig = Clocked(monkeypatch, CPU)
    rig.step_job(background=True)
    assert rig.runner.tokens_run == 64


def test_with_nobody_there_background_work_runs_the_same_passes(monkeypatch):
    monkeypatch.setattr("app.engine.scheduling.scheduler._WARY_SECONDS", 0)

    def passes(background):
        rig = Clocked(monkeypatch, CPU)
        while rig.finished < 40:
            rig.step_job(background=background)
        return rig.runner.batches

    assert passes(True) == passes(False)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("room", [{"slots": 3, "cells": 2000}, {"slots": 16, "cells": 260}])
@pytest.mark.parametrize("steps", [1, 40])
def test_a_person_takes_the_same_passes_as_on_an_idle_model(memory, room, steps):
    """The person has the job's key and its opening, which must not make them wait for it."""
    opening, alone = [1, 2, 3] * 20, Rig(FakeRunner(memory, **room))
    alone.run([*opening, 5] * 2, job(30))
    rig = Rig(FakeRunner(memory, **room))
    jobs = [rig.submit([*opening, 4], job(100, background=True)) for _ in range(6)]
    rig.step(steps)
    person = rig.submit([*opening, 5] * 2, job(30))
    rig.step(len(alone.runner.batches))
    assert rig.end(person)
    rig.drain()
    assert {rig.text(each) for each in jobs} == {alone.text(alone.run([*opening, 4], job(100)))}


@pytest.mark.parametrize("room", [{"slots": 8, "cells": 2000}, {"slots": 32, "cells": 400}])
@pytest.mark.parametrize(("minutes", "is_kept"), [(1, True), (6, False)])
def test_a_job_spares_the_conversation_of_a_person_who_may_be_back(
    monkeypatch, room, minutes, is_kept
):
    now = [10**18]
    monkeypatch.setattr("app.engine.kv.cache.time.time_ns", lambda: now[0])
    rig, conversation = Rig(FakeRunner(**room)), [7] * 200
    rig.run(conversation, job(1))
    now[0] += minutes * 60 * 10**9
    for index in range(20):
        rig.submit([1] * 30, job(100, background=True, cache_salt=str(index)))
    rig.drain()
    assert (rig.end(rig.run(conversation, job(1))).usage.cached_tokens == 199) == is_kept


@pytest.mark.parametrize("overlap", [False, True])
def test_held_background_work_stands_still_until_it_is_released(overlap):
    rig = Rig(overlap=overlap, hold=3)
    held = rig.submit([1], job(50, background=True))
    rig.step(6)
    rig.engine.hold_background(True)
    while rig.engine.can_step:
        rig.step()
    assert len(rig.text(held)) == len(rig.runner.batches) < 10
    person = rig.submit([2], job(5))
    while rig.engine.can_step:
        rig.step()
    assert rig.end(person)
    assert (rig.engine.occupancy().running, rig.end(held)) == (0, None)
    rig.engine.hold_background(False)
    rig.drain()
    assert len(rig.text(held)) == 50


def test_a_pause_at_once_needs_no_pass():
    rig = Rig()
    paused = rig.submit([1] * 100, job(50, background=True))
    rig.step()
    rig.engine.pause(paused, at_once=True)
    assert isinstance(rig.engine.events[-1], Paused)
    assert len(rig.runner.batches) == 1


def test_the_prefix_that_a_job_shares_is_not_evicted_for_the_job_s_slot():
    rig, alone = Rig(FakeRunner(slots=2)), Rig()
    rig.run([1] * 20, job(background=True))
    rig.run([2] * 20)
    sharer = rig.run([1] * 10 + [3], job(background=True))
    assert rig.end(sharer).usage.cached_tokens == 10
    assert rig.text(sharer) == alone.text(alone.run([1] * 10 + [3]))
