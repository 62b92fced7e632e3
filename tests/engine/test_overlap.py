"""The next pass is launched before the last one's output is sent, and short steps share deltas."""

import numpy as np
import pytest

from app.core.events import Failed, Scheduled
from app.core.sampling import Grammar, Sampling, Stopping
from app.engine.pacing import Pacing
from app.engine.runner import StepError
from app.engine.sampling.constraint import Constraint
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner


def test_the_first_token_is_sent_before_the_next_pass_and_later_ones_during_it():
    rig = Rig(overlap=True, hold=0)
    job_id = rig.submit([1, 2], job(20))
    rig.step()
    assert (len(rig.text(job_id)), len(rig.runner.batches)) == (1, 1)
    rig.step()
    assert (len(rig.text(job_id)), len(rig.runner.batches)) == (2, 3)


def test_a_prompt_is_reported_as_running_before_its_first_pass():
    rig, sent = Rig(), []
    rig.run([1] * 9, job(1))
    rig.submit([1] * 9 + [2] * 9)

    def send():
        (event,) = rig.engine.events
        occupancy, passes = rig.engine.occupancy(), len(rig.runner.batches)
        sent.append(
            (type(event), event.source.cached, occupancy.running, occupancy.waiting, passes)
        )

    rig.engine.step(send)
    assert sent == [(Scheduled, 9, 1, 0, 1)]


def test_no_pass_is_wasted_on_a_reply_that_a_stop_string_has_ended():
    plain = Rig()
    text = plain.text(plain.run([1], job(20)))
    rig = Rig(overlap=True, hold=3)
    stopping = Stopping(ignore_eos=True, strings=(text[4:9],))
    usage = rig.end(rig.run([1], job(stopping=stopping))).usage
    assert len(rig.runner.batches) == usage.generated_tokens <= 9


def test_a_cancel_during_a_pass_ends_the_request_with_that_pass():
    rig = Rig(overlap=True, hold=3)
    gone, kept = rig.submit([1], job(50)), rig.submit([2], job(50))
    rig.step(3)
    assert rig.runner.launched is not None
    rig.cancel(gone)
    rig.step()
    assert rig.end(gone).cancelled
    assert rig.end(gone).usage.generated_tokens == len(rig.text(gone)) == 4
    assert len(rig.runner.batches[-1]) == 1
    rig.drain()
    assert len(rig.text(kept)) == 50


def test_preemption_loses_no_held_token():
    texts = []
    for options in ({}, {"overlap": True, "hold": 5}):
        rig = Rig(FakeRunner(cells=300), **options)
        ids = [rig.submit([letter] * 5, job(200)) for letter in range(4)]
        rig.drain()
        assert rig.scheduler.admission.preemptions > 0
        texts.append([rig.text(each) for each in ids])
    assert texts[0] == texts[1]


def test_shutdown_collects_the_pass_in_flight():
    rig = Rig(overlap=True)
    rig.submit([1], job(50))
    rig.step(3)
    rig.engine.spill()
    assert (rig.engine.is_busy, rig.runner.launched, rig.cache.active_cells) == (False, None, 0)


def test_masks_are_built_while_the_pass_runs(monkeypatch):
    rig, prepare, during = Rig(overlap=True), Constraint.prepare_mask, []

    def spy(constraint):
        if constraint._forbidden is None:
            during.append(rig.runner.launched is not None)
        return prepare(constraint)

    monkeypatch.setattr(Constraint, "prepare_mask", spy)
    rig.run([1], job(10, sampling=Sampling(seed=1), grammar=Grammar("start: /[a-d]+/", "grammar")))
    assert during == [False] * 2 + [True] * 8


def test_held_tokens_share_a_delta_and_every_pass_is_reported():
    rig = Rig(hold=3)
    job_id = rig.run([1], job(11))
    assert [delta.tokens for delta in rig.deltas(job_id)] == [1, 4, 4, 2]
    reports = [(each.passes, each.decode_tokens) for each in rig.reports if each]
    assert reports == [(1, 0), (4, 4), (4, 4), (2, 2)]


def test_nothing_is_held_behind_a_prompt():
    rig = Rig(hold=100)
    job_id = rig.submit([1], job(50))
    rig.step(4)
    rig.submit([2] * 100)
    rig.step()
    assert len(rig.text(job_id)) == len(rig.runner.batches) == 4


@pytest.mark.parametrize(
    ("step", "streams", "held"),
    [(0.001, 1, True), (0.006, 1, False), (0.015, 32, True), (0.03, 256, False)],
)
def test_deltas_are_held_only_while_the_next_step_would_end_in_time(step, streams, held):
    pacing = Pacing()
    pacing.flushed(100)
    assert pacing.should_hold(100 + step, step, streams) == held


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fault", ["launch", "logits"])
def test_held_tokens_are_sent_before_a_failure(overlap, fault):
    rig = Rig(overlap=overlap, hold=100)
    job_id = rig.submit([1], job(50))
    rig.step(5)

    def fail(entries):
        raise StepError("the device was lost")

    if fault == "launch":
        rig.runner.launch = fail
    else:
        rig.runner.collect = lambda collect=rig.runner.collect: collect() * np.nan
    rig.drain()
    assert isinstance(rig.end(job_id), Failed)
    # A pass that was in flight before a failed launch still yields its token.
    assert len(rig.text(job_id)) == 5 + (overlap and fault == "launch")


@pytest.mark.parametrize("waits", [False, True])
def test_a_cancelled_replys_held_passes_are_not_reported_as_the_next_prefill(waits):
    rig = Rig(hold=100)
    gone = rig.submit([1], job(50))
    rig.step(5)
    if waits:
        rig.submit([2] * 9, job(1))
    rig.cancel(gone)
    if not waits:
        rig.submit([2] * 9, job(1))
    rig.drain()
    assert (rig.reports[-1].prefill_tokens, rig.reports[-1].passes) == (9, 1)


def test_a_stream_that_cannot_be_held_does_not_hurry_the_others():
    rig = Rig(hold=3)
    scored, plain = rig.submit([1], job(9, logprobs=0)), rig.submit([2], job(9))
    rig.drain()
    assert [len(rig.deltas(each)) for each in (scored, plain)] == [9, 3]
