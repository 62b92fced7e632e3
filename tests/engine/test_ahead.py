"""Work ahead in the engine: what it prefills, what it displaces, and what later prompts report."""

import time
from itertools import chain

import pytest

from app.core.events import CacheMiss, Scheduled
from app.core.loading import SpillStore
from app.core.prompt import Boundary
from app.worker.spill import DiskStore
from tests.engine.kv.test_misses import chat, every_memory, text
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner

SYSTEM, QUESTION, RESULT, ANSWER, NEXT = (text(seed) for seed in range(5))
THOUGHT, CALL = [7] * 60, text(5, 20)
TASK = [SYSTEM, QUESTION, THOUGHT + CALL, RESULT]
# The template has dropped the reasoning.
PAST = [SYSTEM, QUESTION, CALL, RESULT, ANSWER]
NEW_TOKENS = len(CALL + RESULT + ANSWER)


def rig_for(memory, *, cells=4000, slots=8, checkpoint_bytes=1000, store=None):
    runner = FakeRunner(memory, cells=cells, slots=slots, batch_tokens=200)
    return Rig(runner, checkpoint_bytes=checkpoint_bytes, store=store)


def do_task(rig):
    chat(rig, TASK[:2])
    return chat(rig, TASK).prompt_record.end


def work_ahead(rig, after, messages=PAST, **fields):
    tokens, boundaries = [], []
    for index, message in enumerate([*messages, [1, 2, 3]]):
        boundaries.append(Boundary(len(tokens), index))
        tokens += message
    spec = job(1, ahead_of=after, background=True, **fields)
    return rig.submit(tokens, spec, boundaries=boundaries)


def prefilled_ahead(rig):
    rig.drain()
    return sum(step.prefill_tokens for step in rig.reports if step and step.is_ahead)


def used_ahead(rig, end):
    (scheduled,) = (each for each in rig.events[end.job] if isinstance(each, Scheduled))
    return scheduled.source.ahead


def is_cached(rig, messages):
    return chat(rig, messages).usage.cached_tokens >= sum(map(len, messages))


@every_memory
def test_only_the_new_message_is_left_and_each_token_is_used_once(memory):
    rig = rig_for(memory)
    ahead = work_ahead(rig, do_task(rig))
    assert prefilled_ahead(rig) == NEW_TOKENS
    assert rig.end(ahead).prompt_record is None
    first, second = chat(rig, [*PAST, NEXT]), chat(rig, [*PAST, text(9)])
    assert first.usage.cached_tokens == sum(map(len, PAST))
    assert first.source.miss is None
    assert (used_ahead(rig, first), used_ahead(rig, second)) == (NEW_TOKENS, 0)


@every_memory
def test_a_request_that_interrupts_it_reuses_the_part_and_is_told_of_the_change(memory):
    rig = rig_for(memory)
    ahead = work_ahead(rig, do_task(rig))
    rig.step(5)
    rig.cancel(ahead)
    done, end = prefilled_ahead(rig), chat(rig, [*PAST, text(9, 500)])
    assert 32 < done < NEW_TOKENS
    assert end.usage.cached_tokens == 200 + done == 200 + used_ahead(rig, end)
    missed = end.usage.prompt_tokens - end.usage.cached_tokens
    assert end.source.miss == CacheMiss("changed", 200, 2, missed)


@every_memory
def test_it_goes_on_after_an_interruption(memory):
    rig = rig_for(memory)
    ahead = work_ahead(rig, after := do_task(rig))
    rig.step(5)
    rig.cancel(ahead)
    chat(rig, [text(8)])
    work_ahead(rig, after)
    assert prefilled_ahead(rig) == NEW_TOKENS
    assert used_ahead(rig, chat(rig, [*PAST, NEXT])) == NEW_TOKENS


def test_its_chunks_stay_short_however_long_people_have_been_away(monkeypatch):
    monkeypatch.setattr("app.engine.scheduling.scheduler._WARY_SECONDS", 0)
    rig = rig_for("attention")
    work_ahead(rig, do_task(rig))
    rig.drain()
    assert max(step.prefill_tokens for step in rig.reports if step and step.is_ahead) == 16


@every_memory
def test_a_repeated_request_still_finds_its_prompt(memory):
    rig = rig_for(memory)
    work_ahead(rig, do_task(rig))
    rig.drain()
    again = chat(rig, TASK)
    assert again.usage.cached_tokens >= sum(map(len, TASK))
    assert (again.source.miss, used_ahead(rig, again)) == (None, 0)


@every_memory
def test_a_reply_that_comes_back_changed_costs_only_that_reply(memory):
    rig = rig_for(memory)
    work_ahead(rig, do_task(rig))
    rig.drain()
    assert chat(rig, [*PAST[:-1], [7, *ANSWER], NEXT]).usage.cached_tokens == 320


@pytest.mark.parametrize("why", ["cached", "evicted"])
def test_it_is_declined_if_there_is_nothing_to_gain(why):
    rig = rig_for("attention")
    after = do_task(rig)
    while why == "evicted" and rig.cache.evict():
        pass
    ahead = work_ahead(rig, after, [*TASK, [1, 2]] if why == "cached" else PAST)
    assert rig.end(ahead) and not prefilled_ahead(rig)


@every_memory
@pytest.mark.parametrize("scarce", [{"cells": 760}, {"slots": 2}])
def test_it_takes_the_room_of_the_prefix_that_it_replaces_and_not_an_older_one(memory, scarce):
    rig = rig_for(memory, **scarce)
    other = [text(10), text(11, 200)]
    chat(rig, other)
    work_ahead(rig, chat(rig, TASK).prompt_record.end)
    assert prefilled_ahead(rig) >= NEW_TOKENS
    assert rig.cache.common_prefix(namespace(rig), other[0] + other[1]) == 300
    assert is_cached(rig, PAST)


def namespace(rig):
    return rig.builder.build(0, job(), [1], {}, 0).completions[0].sequence.namespace


@pytest.mark.parametrize(("minutes", "fits"), [(4, False), (6, True)])
def test_it_displaces_another_conversation_only_once_that_is_stale(monkeypatch, minutes, fits):
    rig = rig_for("attention", cells=710)
    chat(rig, other := [text(10, 300)])
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + minutes * 60 * 10**9)
    work_ahead(rig, chat(rig, TASK).prompt_record.end)
    assert bool(prefilled_ahead(rig)) == fits
    assert is_cached(rig, other) != fits


@every_memory
def test_an_unload_saves_it_in_place_of_the_prefix_that_it_replaces(tmp_path, memory):
    def store():
        return DiskStore(SpillStore(str(tmp_path), 2**20), "key", rewinds=memory == "attention")

    rig = rig_for(memory, store=(first := store()))
    work_ahead(rig, chat(rig, TASK).prompt_record.end)
    rig.drain()
    rig.engine.spill()
    first.close()
    assert len(list(tmp_path.glob("*.kv"))) == 1
    rig = rig_for(memory, store=(second := store()))
    assert chat(rig, [*PAST, NEXT]).usage.cached_tokens == sum(map(len, PAST))
    second.close()


def test_its_checkpoints_take_no_slots():
    rig = rig_for("recurrent", slots=4, checkpoint_bytes=0)
    chat(rig, other := [text(10)])
    work_ahead(rig, chat(rig, TASK).prompt_record.end)
    assert prefilled_ahead(rig)
    assert is_cached(rig, other)


def test_the_replaced_prefix_is_evicted_first_and_the_conversation_keeps_its_place():
    rig = rig_for("attention")
    # A prompt that shared even one token with another would count as a use of it.
    chat(rig, [older := [7, *text(10)]])
    after = do_task(rig)
    chat(rig, [newer := [(SYSTEM[0] + 1) % 7, *text(11)]])
    work_ahead(rig, after)
    rig.drain()
    prompts = {"older": older, "newer": newer, "task": [*chain(*TASK)], "ahead": [*chain(*PAST)]}
    gone = []
    while rig.cache.evict():
        held = {
            n for n, p in prompts.items() if rig.cache.common_prefix(namespace(rig), p) == len(p)
        }
        gone += prompts.keys() - held - set(gone)
    assert gone == ["task", "older", "ahead", "newer"]
