import threading

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from app.core.events import Failed, Finished, Vectors
from app.engine.encoder import EncoderEngine, EncoderInput, EncoderRequest
from app.engine.runner import Capacity, StepError


class SummingEncoder:
    capacity = Capacity(cells=64, slots=8, batch_tokens=64, outputs=64, memory="attention")

    def __init__(self):
        self.passes = []

    def encode(self, inputs):
        self.passes.append([len(each.tokens) for each in inputs])
        return [np.array([sum(each.tokens)], np.float32) for each in inputs]


class Lane(SummingEncoder):
    capacity = Capacity(cells=16, slots=4, batch_tokens=16, outputs=16, memory="attention")

    def __init__(self, before=lambda inputs: None):
        super().__init__()
        self._before = before
        self._lock = threading.Lock()

    def encode(self, inputs):
        assert self._lock.acquire(blocking=False), "a context ran two passes at once"
        try:
            assert sum(len(each.tokens) for each in inputs) <= self.capacity.batch_tokens
            self._before(inputs)
            return super().encode(inputs)
        finally:
            self._lock.release()


def drain(engine):
    while engine.is_busy:
        engine.step()


def submit(engine, job_id, *inputs):
    engine.submit(EncoderRequest(job_id, list(map(EncoderInput, inputs)), False, "", 0, 0))


def sums(engine):
    vectors = (event for event in engine.events if isinstance(event, Vectors))
    return {e.job: np.frombuffer(b"".join(e.vectors), "<f4").tolist() for e in vectors}


def test_a_burst_of_single_texts_runs_as_a_few_passes():
    encoder = SummingEncoder()
    engine = EncoderEngine(encoder, pass_tokens=32)
    for job_id in range(16):
        submit(engine, job_id, [job_id] * 4)
    drain(engine)
    assert encoder.passes == [[4] * 8] * 2
    assert sums(engine) == {job_id: [4 * job_id] for job_id in range(16)}


def test_a_small_request_passes_a_large_one_whose_order_is_kept():
    engine = EncoderEngine(SummingEncoder(), pass_tokens=32)
    submit(engine, 0, *([index] * 10 for index in range(20)))
    submit(engine, 1, [1] * 60)
    engine.step()
    engine.step()
    assert sums(engine) == {1: [60]}
    drain(engine)
    assert sums(engine)[0] == [10 * index for index in range(20)]


def test_a_cancelled_request_is_charged_for_what_ran():
    engine = EncoderEngine(SummingEncoder(), pass_tokens=20)
    submit(engine, 0, *[[1] * 10] * 9)
    engine.step()
    engine.cancel(0)
    _scheduled, end = engine.events
    assert isinstance(end, Finished)
    assert (end.cancelled, end.usage.prompt_tokens, engine.step()) == (True, 20, None)


def test_the_rest_of_a_pass_is_filled_without_delaying_the_next_in_line():
    encoder = SummingEncoder()
    engine = EncoderEngine(encoder, pass_tokens=32)
    for job_id, length in enumerate([20, 30, 4, 11, 25]):
        submit(engine, job_id, [1] * length)
    drain(engine)
    assert encoder.passes == [[20, 11], [30], [4, 25]]


def test_a_lone_pass_and_a_long_input_get_all_threads():
    encoder, lanes = SummingEncoder(), [Lane(), Lane()]
    engine = EncoderEngine(encoder, 16, lanes)
    submit(engine, 0, [1] * 8, [2] * 8)
    drain(engine)
    submit(engine, 1, [1] * 40, [2] * 40)
    drain(engine)
    assert encoder.passes == [[8, 8], [40], [40]]
    assert lanes[0].passes == lanes[1].passes == []


def test_a_lane_goes_on_while_the_other_is_held_up():
    last_began = threading.Event()

    def hold(inputs):
        assert last_began.wait(30)

    lanes = [Lane(hold), Lane(lambda inputs: inputs[0].tokens[0] == 4 and last_began.set())]
    engine = EncoderEngine(SummingEncoder(), 16, lanes)
    submit(engine, 0, *([index] * 10 for index in range(5)))
    drain(engine)
    assert [len(lane.passes) for lane in lanes] == [1, 4]
    assert sums(engine) == {0: [0, 10, 20, 30, 40]}


def test_lanes_rest_while_the_model_is_down_to_one_thread():
    encoder = SummingEncoder()
    engine = EncoderEngine(encoder, 16, [Lane(), Lane()])
    engine.uses_lanes = False
    submit(engine, 0, *[[1] * 10] * 3)
    drain(engine)
    assert encoder.passes == [[10]] * 3


@settings(deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(1, 24), min_size=1, max_size=6),
            st.integers(0, 2),
            st.sampled_from(["none", "none", "cancel", "fail"]),
        ),
        max_size=8,
    )
)
def test_with_lanes_each_request_ends_once_and_gets_its_own_vectors(traffic):
    def fail(inputs):
        if any(each.tokens[0] < 0 for each in inputs):
            raise StepError

    engine = EncoderEngine(SummingEncoder(), 16, [Lane(fail), Lane(fail)])
    expected = {}
    for job_id, (lengths, steps, fault) in enumerate(traffic):
        token = -1 if fault == "fail" else job_id
        submit(engine, job_id, *([token] * length for length in lengths))
        expected[job_id] = [token * length for length in lengths]
        for _ in range(steps):
            engine.step()
        if fault == "cancel":
            engine.cancel(job_id)
    drain(engine)
    ends = [event for event in engine.events if isinstance(event, Finished | Failed)]
    assert sorted(end.job for end in ends) == list(expected)
    whole = [end.job for end in ends if isinstance(end, Finished) and not end.cancelled]
    assert sums(engine) == {job_id: expected[job_id] for job_id in whole}


def test_background_inputs_wait_for_people_here_and_on_other_models():
    engine = EncoderEngine(SummingEncoder(), pass_tokens=32)
    engine.submit(EncoderRequest(0, [EncoderInput([1] * 4)] * 20, False, "", 0, 0, background=True))
    assert engine.step().background
    submit(engine, 1, [2] * 4)
    engine.hold_background(True)
    step = engine.step()
    assert (step.background, step.sequences, engine.can_step) == (False, 1, False)
    engine.hold_background(False)
    drain(engine)
    assert sums(engine) == {0: [4] * 20, 1: [8]}
