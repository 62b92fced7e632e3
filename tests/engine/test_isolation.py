"""Under any arrivals, ranks, cancels and cache sizes, a request yields what it yields alone."""

import tempfile
from dataclasses import dataclass, replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from app.core.events import Finished
from app.core.jobs import Generate
from app.core.loading import SpillStore
from app.core.prompt import Boundary
from app.core.sampling import Grammar, Sampling, Stopping, Thinking
from app.worker.spill import DiskStore
from tests.engine.rig import GREEDY, Rig, job
from tests.fakes.runner import END, FakeRunner, FakeShortlister, fake_image

BUDGET = Thinking(opens=("b",), closes=("hgfe",), closing="hgfe", budget=3)
CONTEXT = 80
STEMS = [[], [0, 1, 2, 3] * 3, [0, 1, 2, 3] * 3 + [7, 6, 5] * 6, [5] * 25]
NUCLEUS = Sampling(temperature=0.6, top_k=5, top_p=0.9, seed=7)
PENALISED = Sampling(top_k=3, top_p=0.9, presence_penalty=0.7, logit_bias={2: -1.5}, seed=7)
SAMPLINGS = [GREEDY, Sampling(temperature=0.4, seed=7), NUCLEUS, PENALISED]
GRAMMAR = Grammar('start: "ab" (/[a-d]{1,5}/ "hgfe")+', "grammar")


@dataclass
class Arrival:
    tokens: list
    job: Generate
    media: dict
    # Steps to run afterwards, and then whether to cancel it.
    steps: int
    cancel: bool
    # Continue the last conversation as far as it has got, with only the end of `tokens`.
    follows: bool
    # If so, first drop this many tokens from its end, as an edit does.
    edit: int
    boundaries: list
    # It is work ahead for the last conversation, which it continues whatever `follows` says.
    is_ahead: bool


@st.composite
def arrivals(draw):
    tokens, media = list(draw(st.sampled_from(STEMS))), {}
    image = draw(st.sampled_from([None, None, None, 0, 1]))
    if image is not None:
        media[len(tokens)] = fake_image(image)
        tokens += fake_image(image).ids
    tokens += draw(st.lists(st.integers(0, END - 1), min_size=1, max_size=20))
    scored = not media and draw(st.integers(0, 4)) == 0
    stopping = Stopping(
        max_tokens=draw(st.integers(0, 60)),
        ignore_eos=draw(st.booleans()),
        strings=draw(st.sampled_from([(), (), ("dab", "hh")])),
        shift_keep=None if media else draw(st.sampled_from([None, 5])),
    )
    spec = job(
        stopping=stopping,
        n=draw(st.sampled_from([1, 1, 1, 3])),
        sampling=draw(st.sampled_from(SAMPLINGS)),
        grammar=draw(st.sampled_from([None, None, GRAMMAR])),
        thinking=draw(st.sampled_from([None, None, BUDGET])),
        prediction=draw(st.sampled_from(["", "", "abcdhgfeabahgfe" * 3])),
        logprobs=1 if scored else None,
        score_from=draw(st.integers(0, len(tokens))) if scored else None,
        adapter=draw(st.sampled_from([None, None, None, "x", "y"])),
        tenant=draw(st.sampled_from("pq")),
        background=draw(st.sampled_from([False, False, True])),
    )
    rarely = st.sampled_from([False, False, False, True])
    offsets = sorted(draw(st.sets(st.integers(0, len(tokens)), max_size=6)))
    boundaries = [Boundary(offset, n, draw(rarely)) for n, offset in enumerate(offsets)]
    steps, edit = draw(st.integers(0, 12)), draw(st.sampled_from([0, 0, 7, 20]))
    cancel, follows, is_ahead = draw(rarely), draw(st.booleans()), draw(rarely)
    return Arrival(tokens, spec, media, steps, cancel, follows, edit, boundaries, is_ahead)


@pytest.mark.parametrize("memory", ["attention", "sliding_window", "recurrent"])
@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    traffic=st.lists(arrivals(), min_size=2, max_size=8),
    cells=st.integers(CONTEXT, 2 * CONTEXT),
    slots=st.integers(1, 8),
    batch=st.integers(8, 40),
    drafts=st.sampled_from(["none", "lookup", "model"]),
    max_idle=st.sampled_from([None, None, 0, 1]),
    overlap=st.booleans(),
    hold=st.sampled_from([0, 3]),
    stable_shapes=st.booleans(),
    shortlists=st.booleans(),
    takes_ragged=st.sampled_from([True, True, True, False]),
    # A checkpoint of the fake runner's takes 8 bytes.
    checkpoint_bytes=st.sampled_from([1000, 1000, 24, 8, 4, 0]),
    refusals=st.lists(st.booleans(), max_size=3),
)
def test_each_request_yields_what_it_yields_alone(
    memory,
    traffic,
    cells,
    slots,
    batch,
    drafts,
    max_idle,
    checkpoint_bytes,
    refusals,
    overlap,
    hold,
    stable_shapes,
    shortlists,
    takes_ragged,
):
    runner = FakeRunner(memory, cells=cells, slots=slots, batch_tokens=batch, outputs=max(slots, 6))
    runner.capacity = replace(runner.capacity, takes_ragged=takes_ragged)
    runner.partial_refusals = iter(refusals)
    draft_runner = FakeRunner(cells=CONTEXT, slots=2) if drafts == "model" else None
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("app.engine.kv.cache.MIN_SPILL_TOKENS", 8),
        mock.patch("app.engine.scheduling.admission._MIN_AHEAD_TOKENS", 2),
        mock.patch("app.engine.kv.checkpoints._MIN_SPACING", 3),
        mock.patch("app.engine.sampling.batch._FEWEST_SHORTLISTED", 1),
    ):
        store = DiskStore(SpillStore(folder, 4000), "key", rewinds=memory == "attention")
        rig = Rig(
            runner,
            context=CONTEXT,
            drafts=drafts != "none",
            draft_runner=draft_runner,
            max_idle=max_idle,
            store=store,
            overlap=overlap,
            hold=hold,
            stable_shapes=stable_shapes,
            shortlister=FakeShortlister(runner) if shortlists else None,
            checkpoint_bytes=checkpoint_bytes,
        )
        submitted = play(rig, traffic, checkpoint_bytes)
        store.close()

    assert rig.cache.active_cells == 0
    for job_id, arrival in submitted.items():
        if arrival.job.ahead_of is not None and not rig.deltas(job_id):
            assert isinstance(rig.end(job_id), Finished)
            continue
        alone = Rig(FakeRunner(cells=1000, batch_tokens=100, outputs=100), context=CONTEXT)
        expected = alone.run(
            arrival.tokens, structs.replace(arrival.job, ahead_of=None), arrival.media
        )
        end = rig.end(job_id)
        assert isinstance(end, Finished)
        choices = range(arrival.job.n)
        counted = sum(delta.tokens for c in choices for delta in rig.deltas(job_id, c))
        assert end.usage.generated_tokens == counted
        for choice in choices:
            assert alone.text(expected, choice).startswith(rig.text(job_id, choice))
        if not end.cancelled:
            assert [rig.text(job_id, c) for c in choices] == [
                alone.text(expected, c) for c in choices
            ]
            assert rig.logprobs(job_id) == alone.logprobs(expected)
            assert counted == alone.end(expected).usage.generated_tokens


def play(rig, traffic, checkpoint_bytes):
    submitted = {}
    schedule = rig.scheduler.schedule

    def people_first():
        batch = schedule()
        people = any(not each.background for each in rig.engine._lifecycle.owners)
        assert not batch or {each.background for each in batch.sequences} == {not people}
        assert batch or not rig.engine._lifecycle.owners
        return batch

    rig.scheduler.schedule = people_first
    for arrival in traffic:
        earlier = [job_id for job_id in submitted if not submitted[job_id].media]
        is_ahead = arrival.is_ahead and earlier and not arrival.media
        if is_ahead:
            rig.drain()
        if is_ahead or (arrival.follows and earlier and not arrival.media):
            reply = rig.builder.vocabulary.encode_fragment(rig.text(earlier[-1]))
            history = submitted[earlier[-1]].tokens + reply
            kept = history[: min(CONTEXT - 20, len(history) - arrival.edit)]
            arrival.tokens = [*kept, 6, *arrival.tokens[-12:]]
            arrival.boundaries = [b for b in arrival.boundaries if b.offset < len(arrival.tokens)]
        if is_ahead and (record := rig.end(earlier[-1]).prompt_record):
            last = submitted[earlier[-1]].job
            arrival.job = job(1, ahead_of=record.end, background=True, adapter=last.adapter)
            arrival.boundaries.append(Boundary(len(arrival.tokens)))
        job_id = rig.submit(arrival.tokens, arrival.job, arrival.media, arrival.boundaries)
        submitted[job_id] = arrival
        rig.step(arrival.steps)
        assert rig.cache.checkpoints.bytes <= checkpoint_bytes
        if arrival.cancel:
            rig.cancel(job_id)
    rig.drain()
    return submitted
