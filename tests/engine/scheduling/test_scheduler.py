import numpy as np
import pytest

from app.core.events import Failed, Finished, Prefilled
from app.core.sampling import Grammar, Sampling, Stopping
from app.engine.runner import StepError
from tests.engine.rig import GREEDY, Rig, job
from tests.fakes.runner import FakeRunner, fake_image

SYSTEM = [0, 1, 2, 3, 4, 5, 6, 7, 7, 5] * 6
MEMORIES = ["attention", "sliding_window", "recurrent"]


def tokens_of(text):
    return [ord(letter) - ord("a") for letter in text]


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_cold_prefix_is_read_once_for_all_who_arrive_together(memory):
    rig = Rig(FakeRunner(memory, cells=200))
    ids = [rig.submit([*SYSTEM, tail, tail], job(1)) for tail in range(6)]
    rig.drain()
    assert rig.runner.tokens_run == len(SYSTEM) + 6 * 2
    assert [rig.end(each).usage.cached_tokens for each in ids] == [0, *[len(SYSTEM)] * 5]


def test_each_pass_but_the_last_reports_a_prompts_progress():
    rig = Rig(FakeRunner(batch_tokens=16))
    job_id = rig.submit(SYSTEM, job(1))
    while rig.engine.is_busy:
        computed = rig.runner.tokens_run
        assert sum(e.tokens for e in rig.events[job_id] if isinstance(e, Prefilled)) == computed
        rig.step()
    assert 0 < computed < len(SYSTEM)


@pytest.mark.parametrize("memory", MEMORIES)
def test_choices_fork_from_one_reading_of_the_prompt(memory):
    rig = Rig(FakeRunner(memory))
    usage = rig.end(rig.run(SYSTEM, job(1, n=4))).usage
    assert rig.runner.tokens_run == len(SYSTEM) + 3
    assert (usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens) == (len(SYSTEM), 0, 4)


@pytest.mark.parametrize("memory", MEMORIES)
def test_more_choices_than_slots_do_not_reread_the_prompt(memory):
    rig = Rig(FakeRunner(memory, slots=4, cells=1000))
    rig.run(SYSTEM, job(10, n=24))
    assert rig.runner.tokens_run < 2 * len(SYSTEM) + 24 * 10


def test_a_running_request_lends_its_prefix():
    rig = Rig()
    running = rig.submit(SYSTEM, job(100))
    rig.step(10)
    second = rig.submit([*SYSTEM[:40], 7, 7], job(1))
    rig.step(2)
    assert rig.end(running) is None
    assert rig.end(second).usage.cached_tokens == 40


@pytest.mark.parametrize("memory", MEMORIES)
def test_the_next_turn_rereads_little_even_if_the_reply_was_rewritten(memory):
    rig = Rig(FakeRunner(memory))
    reply = tokens_of(rig.text(rig.run(SYSTEM, job(20))))
    verbatim = rig.run([*SYSTEM, *reply, 6, 6])
    rewritten = rig.run([*SYSTEM[:-3], *[4] * 10])
    assert rig.end(verbatim).usage.cached_tokens == len(SYSTEM) + 19
    assert rig.end(rewritten).usage.cached_tokens >= len(SYSTEM) - 8


def test_recurrent_memory_keeps_the_point_where_prompts_part():
    rig = Rig(FakeRunner("recurrent", cells=500))
    cached = [rig.end(rig.run([*SYSTEM, *[tail] * 30])).usage.cached_tokens for tail in range(3)]
    assert cached == [0, 0, len(SYSTEM)]


@pytest.mark.parametrize("other", [{"cache_salt": "theirs"}, {"adapter": "x"}])
def test_salts_and_adapters_keep_prefixes_apart(other):
    rig = Rig()
    rig.run(SYSTEM)
    assert rig.end(rig.run(SYSTEM, job(**other))).usage.cached_tokens == 0
    assert rig.end(rig.run(SYSTEM, job(**other))).usage.cached_tokens == len(SYSTEM) - 1


def test_a_prefix_ends_where_the_images_differ():
    rig = Rig()

    def cached(identity):
        image = fake_image(identity)
        return rig.end(rig.run([1, 2, *image.ids, 3, 4], job(), {2: image})).usage.cached_tokens

    assert [cached(0), cached(1), cached(0)] == [0, 2, 8]


def test_idle_prefixes_stay_until_their_room_is_needed_and_go_oldest_first():
    rig = Rig(FakeRunner(cells=100))
    for letter in (0, 1, 2, 0, 3):
        rig.run([letter] * 30, job(1))
    cached = [rig.end(rig.run([letter] * 30, job(1))).usage.cached_tokens for letter in (0, 2, 1)]
    assert cached == [29, 29, 0]


def test_replies_that_outgrow_the_cache_are_preempted_and_finish():
    rig = Rig(FakeRunner(cells=300))
    ids = [rig.submit([letter] * 5, job(200)) for letter in range(4)]
    rig.drain()
    assert rig.scheduler.admission.preemptions > 0
    assert [rig.end(each).usage.generated_tokens for each in ids] == [200] * 4


def test_a_large_request_is_not_starved_by_small_ones():
    rig = Rig(FakeRunner(cells=100))
    rig.submit([1] * 20, job(20))
    large = rig.submit([2] * 90, job(4))
    for _ in range(40):
        rig.submit([3] * 10, job(10))
        rig.step()
    assert rig.end(large)


def test_one_tenants_flood_does_not_hold_back_another():
    rig = Rig(FakeRunner(slots=2))
    flood = [rig.submit([1, 2], job(5, tenant="flood")) for _ in range(50)]
    rig.step(2)
    other = rig.submit([3, 4], job(5, tenant="other"))
    rig.step(12)
    assert rig.end(other)
    assert not rig.end(flood[5])


@pytest.mark.parametrize("room", [{"slots": 4, "cells": 2000}, {"slots": 16, "cells": 300}])
def test_a_tenant_need_not_wait_for_anothers_long_replies_to_end(room):
    rig = Rig(FakeRunner(**room))
    flood = [rig.submit([1, 2], job(200, tenant="flood")) for _ in range(8)]
    rig.step(100)
    other = rig.submit([3, 4], job(5, tenant="other"))
    rig.step(10)
    assert rig.end(other)
    assert not any(map(rig.end, flood))
    rig.drain()
    assert len({rig.text(each) for each in flood}) == 1


def test_streams_get_a_token_between_small_chunks_and_chunks_grow_when_none_runs():
    rig = Rig(FakeRunner(cells=500, batch_tokens=64))
    rig.submit([1], job(4))
    rig.step()
    rig.run([2] * 150, job(1))
    sizes = [sum(map(len, batch)) for batch in rig.runner.batches]
    assert sizes == [1, 1, 16, 1, 16, 1, 54, 64]


def test_short_prompts_overtake_a_long_one_but_not_for_ever():
    rig = Rig(FakeRunner(cells=1000, batch_tokens=16))
    long = rig.submit([7] * 100, job(1))
    rig.step()
    short = []
    for index in range(20):
        short.append(rig.submit([0] * 16, job(1, cache_salt=str(index))))
        rig.step()
    assert rig.end(short[0])
    assert rig.end(long)
    assert not rig.end(short[-1])


def test_adapters_take_turns():
    rig = Rig()
    ids = [rig.submit([1, 2], job(100, adapter=name)) for name in (None, "x", "y")]
    rig.step(30)
    assert all(5 < len(rig.text(each)) < 15 for each in ids)


@pytest.mark.parametrize(("steps", "slots"), [(0, 8), (1, 8), (5, 8), (5, 1)])
def test_a_cancelled_request_takes_no_further_step(steps, slots):
    rig = Rig(FakeRunner(slots=slots))
    ids = [rig.submit(SYSTEM, job(100)) for _ in range(2)]
    rig.step(steps)
    for each in ids:
        rig.cancel(each)
    rig.step()
    assert all(rig.end(each).cancelled for each in ids)
    assert len(rig.runner.batches) == steps
    assert rig.cache.active_cells == 0


def test_forced_tokens_share_a_pass_with_the_token_before_them():
    rig = Rig()
    grammar = Grammar('start: "abcabc" /[de]/ "hgfhgf" /[de]/ "aaaa"', "grammar")
    usage = rig.end(rig.run([1], job(100, grammar=grammar))).usage
    assert (usage.generated_tokens, usage.forced_tokens) == (18, 16)
    assert [len(batch[0]) for batch in rig.runner.batches] == [7, 7]


@pytest.mark.parametrize("memory", MEMORIES)
def test_accepted_drafts_save_passes(memory):
    rig = Rig(FakeRunner(memory), drafts=True)
    usage = rig.end(rig.run([0, 1, 2, 3] * 3, job(100))).usage
    assert 0 < usage.accepted_draft_tokens < usage.drafted_tokens
    assert len(rig.runner.batches) < 100 - usage.accepted_draft_tokens / 2


def test_a_shifted_context_keeps_its_start_and_goes_on():
    rig = Rig(context=32)
    stopping = Stopping(max_tokens=100, ignore_eos=True, shift_keep=3)
    job_id = rig.run([7, 6, 5, 4, 4], job(stopping=stopping))
    assert len(rig.text(job_id)) == 100
    assert all(
        [token for _, token in cells[:3]] == [7, 6, 5] for cells in rig.runner.slots if cells
    )


def test_a_reply_stops_at_the_end_of_the_context():
    rig = Rig(context=32)
    job_id = rig.run([1] * 10, job(100))
    assert (len(rig.text(job_id)), rig.deltas(job_id)[-1].stop) == (22, "context")


def test_the_time_limit_ends_a_request_that_is_still_queued():
    rig = Rig(FakeRunner(slots=1))
    rig.submit([1], job(100))
    late = rig.submit([2], job(stopping=Stopping(max_seconds=0)))
    rig.step()
    assert rig.deltas(late)[-1].stop == "time_limit"


def test_a_refused_batch_is_retried_with_less():
    rig = Rig()
    ids = [rig.submit([letter] * 5, job(10)) for letter in range(3)]
    rig.runner.refusals = iter([False, False, True, True, True])
    rig.drain()
    assert all(isinstance(rig.end(each), Finished) for each in ids)


def test_a_failed_step_fails_only_the_requests_in_it(monkeypatch):
    rig = Rig()
    bystander = rig.submit([1], job(10))
    rig.step(2)
    victim = rig.submit([2] * 10)

    def fail(entries):
        raise StepError("the device is lost")

    with monkeypatch.context() as patch:
        patch.setattr(rig.runner, "launch", fail)
        rig.step()
    rig.drain()
    assert isinstance(rig.end(victim), Failed)
    assert "the device is lost" in rig.end(victim).message
    assert rig.end(bystander).usage.generated_tokens == 10


@pytest.mark.parametrize(
    "spec",
    [
        job(),
        job(sampling=Sampling(top_p=0.9)),
        job(grammar=Grammar("start: /[a-h]*/", "grammar")),
        job(0, logprobs=0, score_from=0),
    ],
)
def test_a_logit_that_is_not_a_number_fails_only_its_request(monkeypatch, spec):
    rig, one_nan = Rig(), np.float32([0, np.nan, *[0] * 7])
    bystander = rig.submit([1], job(10))
    rig.step(2)
    victim, collect = rig.submit([2] * 10, spec), rig.runner.collect
    with monkeypatch.context() as patch:
        patch.setattr(rig.runner, "collect", lambda: collect() + one_nan)
        rig.step()
    rig.drain()
    assert "not numbers" in rig.end(victim).message
    assert rig.end(bystander).usage.generated_tokens == 10


def test_a_surprise_in_one_requests_sampler_spares_the_others(monkeypatch):
    monkeypatch.setattr("app.engine.sampling.stages.top_k", lambda *_, k: 1 / 0)
    rig = Rig()
    victim, bystander = (rig.submit([1], job(sampling=s)) for s in (Sampling(top_k=2), GREEDY))
    rig.drain()
    assert "ZeroDivisionError" in rig.end(victim).message
    assert rig.end(bystander).usage.generated_tokens == 8


def test_a_shift_that_keeps_nothing_still_keeps_the_first_token():
    rig = Rig(context=32)
    rig.run([7, 1], job(stopping=Stopping(max_tokens=100, ignore_eos=True, shift_keep=0)))
    assert {cells[0][1] for cells in rig.runner.slots if cells} == {7}


@pytest.mark.parametrize("memory", MEMORIES)
def test_followers_do_not_wait_for_a_leader_whose_context_has_shifted(memory):
    rig = Rig(FakeRunner(memory, batch_tokens=64), context=61)
    endless = Stopping(ignore_eos=True, shift_keep=3)
    job_id = rig.submit(SYSTEM, job(stopping=endless, n=2))
    rig.step(10)
    assert rig.deltas(job_id, 1)


def test_a_long_literal_is_fed_over_several_steps():
    rig = Rig(FakeRunner(cells=1024, batch_tokens=512))
    grammar = Grammar('start: /[cd]/ "' + "ab" * 200 + '"', "grammar")
    job_id = rig.run([1], job(500, grammar=grammar))
    assert rig.text(job_id)[1:] == "ab" * 200
    assert rig.end(job_id).usage.forced_tokens == 400
    assert max(len(entry) for batch in rig.runner.batches for entry in batch) < 100


def test_replies_without_end_give_up_their_slots_at_each_shift():
    rig = Rig(FakeRunner(slots=2), context=32)
    rig.submit([1], job(n=2, stopping=Stopping(ignore_eos=True, shift_keep=1)))
    late = rig.submit([2])
    rig.step(60)
    assert isinstance(rig.end(late), Finished)


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [([10] * 7, 7), ([200, 200, 20], 3), ([200] * 6, 4), ([200, 10, 10, 10, 10, 10], 6)],
    ids=["short chats", "two agents and a title", "many agents", "an agent among chats"],
)
def test_where_idle_cells_cost_time_they_are_limited_by_cells(monkeypatch, lengths, kept):
    monkeypatch.setattr("app.engine.kv.cache._IDLE_CELLS", 80)
    rig = Rig(FakeRunner(cells=2000), limits_idle_cells=True)
    for letter, length in enumerate(lengths):
        rig.run([letter] * length, job(1))
    assert rig.cache.used_cells == sum(lengths[-kept:])
