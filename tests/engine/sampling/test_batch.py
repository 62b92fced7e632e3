"""The fused, batched and threaded paths give the tokens that the stages give one by one."""

import numpy as np
import pytest

from app.core.sampling import Sampling, Stopping
from app.engine.sampling.batch import BatchSampler
from app.engine.sampling.bias import LogitBias
from app.engine.sampling.candidates import InvalidLogitsError
from app.engine.sampling.sampler import Sampler, SamplerChain
from tests.engine.rig import VOCABULARY

USUAL = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
KINDS = [USUAL] * 3 + [{"top_k": 256, "top_p": 0.5}, {"temperature": 0}, {}, {"top_k": 5}, USUAL]


def sampler(fields, seed, *, fused=True):
    sampling = Sampling(**fields, seed=seed, logit_bias={3: 4.0, 5: -100})
    chain = SamplerChain(sampling, 0, [], VOCABULARY, None)
    if not fused:
        chain.nucleus = None
    return Sampler(chain, LogitBias(sampling, Stopping(), VOCABULARY), None)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [9, 288, 4096, 151_936])
def test_a_batch_gives_what_the_stages_give(size, threads):
    random, batch = np.random.default_rng(size), BatchSampler(threads)
    ours = [sampler(fields, seed) for seed, fields in enumerate(KINDS)]
    staged = [sampler(fields, seed, fused=False) for seed, fields in enumerate(KINDS)]
    assert sum(each.chain.nucleus is not None for each in ours) == 5
    # Row 2 stands for a draft's, which no sampler takes.
    rows = [0, 1, *range(3, len(KINDS) + 1)]
    for step in range(12):
        logits = random.standard_normal((len(KINDS) + 1, size), np.float32) * (1 + step % 4)
        # The likely tokens may all lie in the last, partial fold, or be all that a grammar allows.
        logits[:, -30:] += 8 * (step % 3 == 1)
        logits[:, 7:] += -np.inf if step % 6 == 5 else 0
        pairs = zip(rows, staged, strict=True)
        expected = {row: each.sample(logits[row].copy(), step) for row, each in pairs}
        draws = [(row, each, step) for row, each in zip(rows, ours, strict=True)]
        assert batch.sample(logits, draws) == expected


@pytest.mark.parametrize("fields", [USUAL, {}])
@pytest.mark.parametrize("place", [0, 4999])
def test_a_row_that_is_not_numbers_fails_alone(fields, place):
    logits = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    logits[1, place] = np.nan
    tokens = BatchSampler().sample(logits, [(row, sampler(fields, row), 0) for row in range(3)])
    assert [type(tokens[row]) for row in range(3)] == [int, InvalidLogitsError, int]
