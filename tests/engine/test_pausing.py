"""A request that moves from engine to engine yields what it yields in one."""

import itertools
from time import perf_counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from app.core.errors import WorkerError
from app.core.events import Accepted, Delta, Finished, Paused, PromptLogprobs, Scheduled
from app.core.sampling import Sampling, Stopping
from tests.engine.rig import Rig, job
from tests.engine.test_isolation import CONTEXT, arrivals
from tests.fakes.runner import FakeRunner

STATEFUL = [
    Sampling(temperature=0, repeat_penalty=1.5, repeat_last_n=9, frequency_penalty=0.3),
    Sampling(temperature=2, xtc_probability=0.5, xtc_threshold=0.05, seed=1),
    Sampling(temperature=2, mirostat=1, mirostat_tau=2, mirostat_eta=0.5, seed=2),
    Sampling(temperature=2, mirostat=2, mirostat_tau=2, mirostat_eta=0.5, seed=3),
]


@pytest.fixture(autouse=True)
def clock_that_counts(monkeypatch):
    """Each reading takes a second, so that a turn's length follows the work and not the machine."""
    clock = itertools.count(perf_counter()).__next__
    for module in ("generator", "lifecycle", "progress"):
        monkeypatch.setattr(f"app.engine.{module}.perf_counter", clock)
    monkeypatch.setattr("tests.engine.rig.perf_counter", clock)
    return clock


def in_turns(new_rig, tokens, spec, turns, media=None):
    """All the job's events, when each engine is asked for it back after so many steps."""
    events = []
    for steps in itertools.islice(turns, 500):
        rig = new_rig()
        job_id = rig.submit(tokens, spec, media)
        rig.step(steps)
        rig.engine.pause(job_id)
        rig.drain()
        assert rig.cache.active_cells == 0
        events += rig.events[job_id]
        if not isinstance(events[-1], Paused):
            return events
        spec = replace(spec, progress=events[-1].progress)
    raise AssertionError("the reply is making no progress")


def meaning(events):
    """What a client can tell from a job's events."""
    choices = {}
    for delta in (event for event in events if isinstance(event, Delta)):
        text, logprobs, stops = choices.setdefault(delta.choice, ([], [], []))
        text += [(letter, piece.special) for piece in delta.pieces for letter in piece.text]
        logprobs += delta.logprobs or []
        stops += [(delta.stop, delta.stop_string)] if delta.stop else []
    once = [type(e) if isinstance(e, Scheduled) else e for e in events if isinstance(e, ONCE)]
    usage = events[-1].usage
    return choices, once, usage.prompt_tokens, usage.generated_tokens, usage.forced_tokens


ONCE = Accepted | Scheduled | PromptLogprobs


@pytest.mark.parametrize("memory", ["attention", "sliding_window", "recurrent"])
@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    arrival=arrivals(),
    sampling=st.sampled_from([None, None, *STATEFUL]),
    turns=st.lists(st.integers(0, 15), min_size=1, max_size=4),
    slots=st.integers(1, 4),
    options=st.fixed_dictionaries(
        {"drafts": st.booleans(), "overlap": st.booleans(), "hold": st.sampled_from([0, 3])}
    ),
)
def test_a_paused_request_loses_nothing(memory, arrival, sampling, turns, slots, options):
    def new_rig():
        runner = FakeRunner(memory, cells=2 * CONTEXT, slots=slots, batch_tokens=12, outputs=6)
        return Rig(runner, context=CONTEXT, **options)

    spec = replace(arrival.job, sampling=sampling or arrival.job.sampling)
    paused = in_turns(new_rig, arrival.tokens, spec, itertools.cycle(turns), arrival.media)
    alone = Rig(FakeRunner(cells=1000, batch_tokens=100, outputs=100), context=CONTEXT)
    assert meaning(paused) == meaning(alone.events[alone.run(arrival.tokens, spec, arrival.media)])


def test_turns_that_are_shorter_than_the_prompt_still_get_a_reply_written():
    def new_rig():
        return Rig(FakeRunner(cells=1000, batch_tokens=10))

    events = in_turns(new_rig, [1, 2, 3] * 100, job(200), itertools.repeat(0))
    assert events[-1].usage.generated_tokens == 200
    # Each turn writes for as long as it took to read the prompt again.
    assert 2 < sum(isinstance(event, Paused) for event in events) < 20


def paused_after(steps, spec, rig=None):
    rig = rig or Rig()
    job_id = rig.submit([1, 2, 3], spec)
    rig.step(steps)
    rig.engine.pause(job_id)
    rig.drain()
    return replace(spec, progress=rig.events[job_id][-1].progress)


def test_a_pause_counts_towards_no_time_limit_and_no_timing(clock_that_counts):
    spec = job(stopping=Stopping(max_tokens=20, ignore_eos=True, max_seconds=5000))
    spec = paused_after(5, spec)
    for _ in range(10_000):
        clock_that_counts()
    rig = Rig()
    end = rig.end(rig.run([1, 2, 3], spec))
    assert isinstance(end, Finished)
    assert end.usage.generated_tokens == 20
    assert end.timings.decode < 5000


def test_a_context_that_has_become_too_short_is_named():
    spec = paused_after(30, job(60))
    with pytest.raises(WorkerError, match="came back with a context of 20"):
        Rig(context=20).submit([1, 2, 3], spec)
