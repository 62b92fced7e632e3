"""The stages that a sampler can run. `STAGES` says when each applies, and how it is made.

Temperature, top-k, top-p and min-p use numpy on the logits where they lie. llama.cpp's versions
give the same sets, but first copy the vocabulary into structs, which outlasts a GPU's step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from app.core.sampling import SamplerName, Sampling
from app.engine.runner import Vocabulary
from app.engine.sampling.candidates import BLOCK, Candidates
from app.engine.sampling.chance import Mirostat, Xtc
from app.engine.sampling.penalties import Penalties

Stage = Callable[[Candidates], Candidates]


class StatefulStage(Protocol):
    """A stage that is told of each token written."""

    def __call__(self, candidates: Candidates) -> Candidates: ...

    def accept(self, token: int) -> None: ...


class NativeSamplers(Protocol):
    """llama.cpp's own samplers, for the stages that numpy would not make faster."""

    def make(self, name: str, *arguments: float) -> Stage:
        """The result of `llama_sampler_init_NAME(*arguments)`."""

    def dry(self, sampling: Sampling, prompt: list[int]) -> StatefulStage: ...


@dataclass(frozen=True, slots=True)
class StageContext:
    """What a stage may need, besides the request's parameters."""

    # For a stateful stage: the prompt's tokens, without its images.
    prompt: list[int]
    vocabulary: Vocabulary
    native: NativeSamplers
    # For a stage that draws its own random numbers.
    seed: int


class StageSpec(NamedTuple):
    """One row of `STAGES`."""

    is_active: Callable[[Sampling], bool]
    make: Callable[[Sampling, StageContext], Stage]
    # It can change which token is best, so it applies at temperature 0 too.
    affects_greedy: bool = False
    # It is a `StatefulStage`.
    is_stateful: bool = False
    # It gets a seed.
    is_seeded: bool = False


def temperature(candidates: Candidates, value: float) -> Candidates:
    logits = candidates.logits
    # Below this the result is greedy anyway, and float32 would overflow.
    logits *= 1 / max(value, 1e-6)
    return candidates


def top_k(candidates: Candidates, k: int) -> Candidates:
    logits = candidates.logits
    if k >= len(logits):
        return candidates
    blocks = len(logits) // BLOCK
    if k <= blocks:
        # At least k logits reach the k-th highest block maximum, and few others do.
        peaks = np.maximum.reduceat(logits[: blocks * BLOCK], np.arange(blocks) * BLOCK)
        candidates = candidates.keep(np.flatnonzero(logits >= np.partition(peaks, -k)[-k]))
    return candidates.keep(np.argpartition(candidates.logits, -k)[-k:])


def top_p(candidates: Candidates, p: float) -> Candidates:
    weights = candidates.weights()
    total = float(weights.sum())
    # Tokens under this weight hold less than 1 - p between them, so they need no sorting.
    likely = np.flatnonzero(weights >= min(1.0, (1 - p) * total / len(weights)))
    likely = likely[np.argsort(-weights[likely])]
    count = int(np.searchsorted(np.cumsum(weights[likely]), p * total)) + 1
    return candidates.keep(likely[:count])


def min_p(candidates: Candidates, p: float) -> Candidates:
    logits = candidates.logits
    return candidates.keep(np.flatnonzero(logits >= logits.max() + math.log(p)))


def tail_free(candidates: Candidates, z: float) -> Candidates:
    """Cut where the sorted probabilities have done the share `z` of their bending."""
    possible = np.count_nonzero(candidates.logits > -np.inf)
    ranked = candidates.keep(np.argsort(-candidates.logits)[:possible])
    bends = np.abs(np.diff(ranked.weights(), n=2))
    if not bends.sum() > 0:
        return candidates
    count = int(np.searchsorted(np.cumsum(bends), z * bends.sum(), side="right"))
    return ranked.keep(np.arange(max(1, count))) if count < len(bends) else ranked


STAGES: dict[SamplerName, StageSpec] = {
    "penalties": StageSpec(
        lambda s: (s.repeat_penalty, s.frequency_penalty, s.presence_penalty) != (1, 0, 0),
        lambda s, context: Penalties(s, context.prompt, context.vocabulary.newline_id),
        affects_greedy=True,
        is_stateful=True,
    ),
    "dry": StageSpec(
        lambda s: s.dry_multiplier > 0,
        lambda s, context: context.native.dry(s, context.prompt),
        affects_greedy=True,
        is_stateful=True,
        is_seeded=True,
    ),
    "temperature": StageSpec(
        lambda s: s.temperature != 1, lambda s, _: partial(temperature, value=s.temperature)
    ),
    "top_n_sigma": StageSpec(
        lambda s: s.top_n_sigma > 0,
        lambda s, context: context.native.make("top_n_sigma", s.top_n_sigma),
        is_seeded=True,
    ),
    "top_k": StageSpec(lambda s: s.top_k > 0, lambda s, _: partial(top_k, k=s.top_k)),
    "tfs_z": StageSpec(lambda s: s.tfs_z < 1, lambda s, _: partial(tail_free, z=s.tfs_z)),
    "typ_p": StageSpec(
        lambda s: s.typical_p < 1,
        lambda s, context: context.native.make("typical", s.typical_p, 1),
        affects_greedy=True,
        is_seeded=True,
    ),
    "top_p": StageSpec(lambda s: s.top_p < 1, lambda s, _: partial(top_p, p=s.top_p)),
    "min_p": StageSpec(lambda s: s.min_p > 0, lambda s, _: partial(min_p, p=s.min_p)),
    "xtc": StageSpec(
        lambda s: s.xtc_probability > 0,
        lambda s, context: Xtc(s, context.seed),
        affects_greedy=True,
        is_seeded=True,
    ),
}
# Mirostat leaves a single candidate, so it always runs last and has no name in the order.
MIROSTAT = StageSpec(
    lambda s: s.mirostat > 0, lambda s, c: Mirostat(s, c.vocabulary.size, c.seed), is_seeded=True
)
