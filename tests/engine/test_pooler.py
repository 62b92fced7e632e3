import numpy as np

from app.core.events import Finished, Vectors
from app.engine.pooler import Input, Pooler, PoolingRequest
from app.engine.runner import Capacity


class SummingEncoder:
    capacity = Capacity(cells=64, slots=8, batch_tokens=64, outputs=64, memory="attention")

    def __init__(self):
        self.passes = []

    def encode(self, inputs):
        self.passes.append([len(each.tokens) for each in inputs])
        return [np.array([sum(each.tokens)], np.float32) for each in inputs]


def submit(pooler, job_id, *inputs):
    pooler.submit(PoolingRequest(job_id, list(map(Input, inputs)), False, "", 0, 0))


def sums(pooler):
    vectors = (event for event in pooler.events if isinstance(event, Vectors))
    return {e.job: np.frombuffer(b"".join(e.vectors), "<f4").tolist() for e in vectors}


def test_a_burst_of_single_texts_runs_as_a_few_passes():
    encoder = SummingEncoder()
    pooler = Pooler(encoder, pass_tokens=32)
    for job_id in range(16):
        submit(pooler, job_id, [job_id] * 4)
    while pooler.is_busy:
        pooler.step()
    assert encoder.passes == [[4] * 8] * 2
    assert sums(pooler) == {job_id: [4 * job_id] for job_id in range(16)}


def test_a_small_request_passes_a_large_one_whose_order_is_kept():
    pooler = Pooler(SummingEncoder(), pass_tokens=32)
    submit(pooler, 0, *([index] * 10 for index in range(20)))
    submit(pooler, 1, [1] * 60)
    pooler.step()
    pooler.step()
    assert sums(pooler) == {1: [60]}
    while pooler.is_busy:
        pooler.step()
    assert sums(pooler)[0] == [10 * index for index in range(20)]


def test_a_cancelled_request_is_charged_for_what_ran():
    pooler = Pooler(SummingEncoder(), pass_tokens=20)
    submit(pooler, 0, *[[1] * 10] * 9)
    pooler.step()
    pooler.cancel(0)
    (end,) = pooler.events
    assert isinstance(end, Finished)
    assert (end.cancelled, end.usage.prompt_tokens, pooler.step()) == (True, 20, None)
