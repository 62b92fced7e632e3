import ctypes
from collections import Counter
from unittest import mock

import llama_cpp
import numpy as np
import pytest

from app.core.loading import LoadOptions
from app.core.sampling import Sampling
from app.engine.sampling import stages
from app.engine.sampling.candidates import Candidates, draw
from app.engine.sampling.chance import Mirostat, Xtc
from app.engine.sampling.penalties import Penalties
from app.engine.sampling.sampler import SamplerChain
from app.llama import library
from app.llama.loaded_model import LoadedModel
from app.llama.samplers import _TOKEN_DATA, LlamaSamplers, NativeStage


@pytest.fixture(scope="module")
def make_sampler(tiny_model):
    library.start()
    model = LoadedModel(str(tiny_model), LoadOptions())
    native = LlamaSamplers(model.vocabulary, 2048)
    yield lambda prompt=(), **fields: SamplerChain(
        Sampling(seed=1, **fields), 0, list(prompt), model.vocabulary, native
    )
    model.close()


def random_logits(seed):
    return np.random.default_rng(seed).normal(0, 3, 20_000).astype(np.float32)


def row_of(*odds):
    row = np.full(288, -np.inf, np.float32)
    row[: len(odds)] = np.log(odds)
    return row


def drawn(sampler, row, count=400):
    return Counter(sampler.sample(row.copy()) for _ in range(count))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "value"),
    [("top_k", 1), ("top_k", 40), ("top_k", 900), ("top_p", 0.5), ("top_p", 0.9), ("min_p", 0.05)],
)
def test_our_cuts_keep_the_tokens_that_llama_cpps_keep(name, value, seed):
    arguments = (value,) if name == "top_k" else (value, 1)
    theirs = NativeStage(getattr(llama_cpp, f"llama_sampler_init_{name}")(*arguments))
    ours = getattr(stages, name)(Candidates(random_logits(seed)), value)
    disputed = set(ours.ids) ^ set(theirs(Candidates(random_logits(seed))).ids)
    # Rounding may move a sum of hundreds of probabilities across the line by one token.
    assert len(disputed) <= (name == "top_p")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("threshold", [0.001, 0.02, 0.6])
def test_our_xtc_keeps_the_tokens_that_llama_cpps_keeps(threshold, seed):
    theirs = NativeStage(llama_cpp.llama_sampler_init_xtc(1, threshold, 1, 0))
    ours = Xtc(Sampling(xtc_probability=1, xtc_threshold=threshold), 0)
    ids = np.arange(20_000)
    kept = (set(each(Candidates(random_logits(seed), ids)).ids) for each in (ours, theirs))
    assert next(kept) == next(kept)


@pytest.mark.parametrize("version", [1, 2])
def test_our_mirostat_cuts_where_llama_cpps_does_over_a_reply(version):
    """Ours is made to choose what theirs chose, so that the two must steer alike."""
    init = llama_cpp.llama_sampler_init_mirostat_v2
    theirs = (
        init(0, 3, 0.2)
        if version == 2
        else llama_cpp.llama_sampler_init_mirostat(20_000, 0, 3, 0.2, 100)
    )
    ours = Mirostat(Sampling(mirostat=version, mirostat_tau=3, mirostat_eta=0.2), 20_000, 0)
    sizes = set()
    for step in range(40):
        data = np.zeros(20_000, _TOKEN_DATA)
        data["id"], data["logit"] = np.arange(20_000), random_logits(step)
        pointer = data.ctypes.data_as(llama_cpp.llama_token_data_p)
        left = llama_cpp.llama_token_data_array(pointer, len(data), -1, False)
        llama_cpp.llama_sampler_apply(theirs, ctypes.byref(left))
        with mock.patch("app.engine.sampling.chance.draw") as choose:
            choose.return_value = data["id"][left.selected]
            ours(Candidates(random_logits(step)))
        assert set(choose.call_args.args[0].ids) == set(data["id"][: left.size])
        sizes.add(left.size)
    llama_cpp.llama_sampler_free(theirs)
    assert len(sizes) > 5


def test_our_penalties_equal_llama_cpps_over_a_reply():
    sampling = Sampling(repeat_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.7)
    ours = Penalties(sampling, [], None)
    theirs = NativeStage(llama_cpp.llama_sampler_init_penalties(20_000, 64, 1.3, 0.4, 0.7))
    for token in [5, 9, 5, 5, 12, 700]:
        ours.accept(token)
        theirs.accept(token)
    expected = theirs(Candidates(random_logits(0))).logits
    np.testing.assert_allclose(ours(Candidates(random_logits(0))).logits, expected, atol=1e-5)


def test_the_repeat_penalty_sees_only_its_window_and_can_spare_the_newline():
    sampling = Sampling(repeat_penalty=2, repeat_last_n=3, penalize_nl=False)
    penalties = Penalties(sampling, [0, 1, 2, 3], newline=2)
    penalties.accept(4)
    assert penalties(Candidates(np.ones(5, np.float32))).logits.tolist() == [1, 1, 1, 0.5, 0.5]
    narrowed = Candidates(np.ones(2, np.float32), np.array([4, 0]))
    assert penalties(narrowed).logits.tolist() == [0.5, 1]


def test_draws_follow_the_probabilities_across_blocks():
    logits = np.full(1000, -np.inf, np.float32)
    logits[[3, 255, 256, 999]] = np.log([0.1, 0.2, 0.3, 0.4])
    quantiles = (np.arange(100) + 0.5) / 100
    counts = Counter(draw(Candidates(logits), quantile) for quantile in quantiles)
    assert counts == {3: 10, 255: 20, 256: 30, 999: 40}
    assert [draw(Candidates(logits), edge) for edge in (0.0, 1.0)] == [3, 999]


@pytest.mark.parametrize(
    ("fields", "survivors"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"temperature": 1e-30}, {0}),
        ({"top_p": 0.0}, {0}),
        ({"tfs_z": 0.7}, {0}),
        ({"typical_p": 0.2}, {1}),
        ({"top_n_sigma": 1.0}, {0, 1}),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.2}, {1, 2, 3, 4}),
        ({"mirostat": 2, "mirostat_tau": 0.3, "mirostat_eta": 0.001}, {0}),
        ({"temperature": 5, "top_p": 0.7}, {0, 1, 2, 3}),
        ({"temperature": 5, "top_p": 0.7, "samplers": ("top_p", "temperature")}, {0, 1}),
    ],
)
def test_each_sampler_leaves_the_tokens_that_it_should(make_sampler, fields, survivors):
    assert set(drawn(make_sampler(**fields), row_of(0.5, 0.25, 0.1, 0.08, 0.07))) == survivors


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_is_more_varied_at_a_higher_target(make_sampler, version):
    row = -1.1 * np.log(np.arange(1, 289, dtype=np.float32))
    low, high = (drawn(make_sampler(mirostat=version, mirostat_tau=tau), row) for tau in (1.5, 6))
    assert 3 * len(low) < len(high)


def test_dry_breaks_a_loop_that_began_in_the_prompt(make_sampler):
    loop, row = [2, 3, 4, 0, 2, 3, 4], row_of(0.6, 0.4)
    assert make_sampler(loop, temperature=0).sample(row.copy()) == 0
    assert make_sampler(loop, temperature=0, dry_multiplier=1).sample(row.copy()) == 1


@pytest.mark.parametrize("cut", [{}, {"top_p": 0.9}, {"min_p": 0.1}, {"temperature": 1e-9}])
def test_dry_leaves_a_token_when_its_penalty_overflows_for_all(make_sampler, cut):
    prompt = [*[2] * 30, 0, *[2] * 30, 1, *[2] * 30]
    sampler = make_sampler(prompt, dry_multiplier=100, dry_base=100, **cut)
    assert set(drawn(sampler, row_of(0.6, 0.4), 20)) <= {0, 1}


def test_the_repeat_penalty_can_look_at_everything():
    penalties = Penalties(Sampling(repeat_penalty=2, repeat_last_n=-1), [0] + [1] * 100, None)
    penalties.accept(3)
    assert penalties(Candidates(np.ones(4, np.float32))).logits.tolist() == [0.5, 0.5, 1, 0.5]
