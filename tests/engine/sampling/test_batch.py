"""The fused, batched and threaded paths give the tokens that the stages give one by one."""

from types import SimpleNamespace

import numpy as np
import pytest

from app.core.sampling import Sampling, Stopping
from app.engine.runner import SHORTLIST_TOKENS
from app.engine.sampling.batch import BatchSampler
from app.engine.sampling.candidates import InvalidLogitsError
from app.engine.sampling.sampler import LogitBias, Sampler, SamplerChain
from tests.engine.rig import VOCABULARY, Rig, job
from tests.fakes.runner import FakeRunner, FakeShortlister, shortlists_of

USUAL = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
KINDS = [USUAL] * 3 + [{"top_k": 256, "top_p": 0.5}, {"temperature": 0}, {}, {"top_k": 5}, USUAL]


def sampler(fields, seed, *, fused=True):
    sampling = Sampling(**{"logit_bias": {3: 4.0, 5: -100}, **fields}, seed=seed)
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


LOWERED = {"logit_bias": {3: -2.0, 5: -100}}
# Each with whether it may use a shortlist.
SHORTLISTED = [
    (USUAL | LOWERED, True),
    (USUAL | LOWERED | {"top_k": 100, "top_p": 0.999, "min_p": 0, "temperature": 3}, True),
    (USUAL | LOWERED | {"presence_penalty": 2, "repeat_penalty": 1.5}, True),
    (USUAL | {"logit_bias": dict.fromkeys(range(150), -100)}, True),
    (LOWERED | {"temperature": 0}, True),
    (LOWERED | {"temperature": 0, "repeat_penalty": 50, "repeat_last_n": -1}, True),
    (USUAL | LOWERED | {"frequency_penalty": -2}, False),
    (USUAL | LOWERED | {"repeat_penalty": 0.1}, False),
    (USUAL | {"logit_bias": {4000: 30}}, False),
    (USUAL | LOWERED | {"top_k": 200}, False),
    (LOWERED | {"top_p": 0.9}, False),
    (LOWERED, False),
]


def with_shortlists(logits):
    found = shortlists_of(logits, SHORTLIST_TOKENS)
    return BatchSampler(shortlister=SimpleNamespace(collect=lambda _: found))


@pytest.mark.parametrize("has_ties", [False, True])
def test_shortlists_give_what_whole_rows_give(has_ties):
    """A GPU's logits may have half precision. The stages have no rule for ties."""
    random, count = np.random.default_rng(0), len(SHORTLISTED)
    ours = [sampler(fields, seed) for seed, (fields, _) in enumerate(SHORTLISTED)]
    whole = [sampler(fields, n, fused=has_ties) for n, (fields, _) in enumerate(SHORTLISTED)]
    assert [each.takes_shortlist for each in ours] == [takes for _, takes in SHORTLISTED]
    for step in range(100):
        logits = random.standard_normal((count, 5000), np.float32)
        # The tokens that are banned or have been written come to fill the shortlists.
        logits[:, :150] += 6 * (step % 4 > 0)
        logits = np.round(logits * 2) if has_ties else logits
        expected = {row: each.sample(logits[row].copy(), step) for row, each in enumerate(whole)}
        draws = [(row, each, step) for row, each in enumerate(ours)]
        assert with_shortlists(logits).sample(logits, draws) == expected
        for row, token in expected.items():
            ours[row].accept(token)
            whole[row].accept(token)


@pytest.mark.parametrize("fields", [USUAL, {"temperature": 0}])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_that_a_shortlist_misses_still_fails_its_row(fields, value):
    logits = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    ids, _ = shortlists_of(logits, SHORTLIST_TOKENS)
    logits[1, logits[1].argmin()] = value
    found = shortlists_of(logits, SHORTLIST_TOKENS)._replace(ids=ids)
    batch = BatchSampler(shortlister=SimpleNamespace(collect=lambda _: found))
    tokens = batch.sample(logits, [(row, sampler(fields | LOWERED, row), 0) for row in range(3)])
    assert [type(tokens[row]) for row in range(3)] == [int, InvalidLogitsError, int]


@pytest.mark.parametrize(("greedy", "others", "asks"), [(8, 2, True), (7, 3, False)])
def test_shortlists_are_asked_for_only_if_enough_streams_can_use_them(greedy, others, asks):
    runner = FakeRunner(cells=2000, slots=10)
    rig = Rig(runner, shortlister=(shortlister := FakeShortlister(runner)))
    for index in range(greedy + others):
        rig.submit([index % 8, index // 8], job(logprobs=None if index < greedy else 1))
    rig.drain()
    assert bool(shortlister.collected) == asks


def test_tied_tokens_rank_alike_alone_and_in_a_batch():
    logits = np.round(np.random.default_rng(0).standard_normal((20, 50_000), np.float32))
    alone = {row: sampler(USUAL, row).sample(logits[row].copy(), 0) for row in range(20)}
    assert BatchSampler().sample(logits, [(row, sampler(USUAL, row), 0) for row in alone]) == alone
