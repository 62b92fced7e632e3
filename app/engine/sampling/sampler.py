"""Chooses one completion's tokens from its logits."""

from array import array
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from app.core.sampling import SamplerName, Sampling, Stopping
from app.engine.runner import SHORTLIST_TOKENS, Logits, Vocabulary
from app.engine.sampling.candidates import (
    BLOCK,
    Candidates,
    Ids,
    InvalidLogitsError,
    best_token,
    draw,
)
from app.engine.sampling.chance import Mirostat, Xtc
from app.engine.sampling.constraint import Constraint
from app.engine.sampling.nucleus import BEST, INVALID, Nucleus
from app.engine.sampling.penalties import Penalties
from app.engine.sampling.stages import (
    MIROSTAT,
    STAGES,
    NativeSamplers,
    Stage,
    StageContext,
    StatefulStage,
)

_BANNING_BIAS = -100
_FUSED_ORDER = ["temperature", "top_k", "top_p", "min_p"]

# The rest of a shortlist stands in for tokens that are banned or penalised.
_LONGEST_SHORTLISTED = SHORTLIST_TOKENS - 24


class LogitBias:
    """`logit_bias`, and the bans that follow from it, `ignore_eos` and `min_tokens`."""

    def __init__(self, sampling: Sampling, stopping: Stopping, vocabulary: Vocabulary) -> None:
        biases = {token: b for token, b in sampling.logit_bias.items() if b > _BANNING_BIAS}
        self._biased = np.array(list(biases), np.int64)
        self._biases = np.array(list(biases.values()), np.float32)
        self.only_lowers = not (self._biases > 0).any()
        banned = {*vocabulary.suppressed_ids, *(sampling.logit_bias.keys() - biases.keys())}
        if stopping.ignore_eos:
            banned |= vocabulary.end_ids
        self._min_tokens = stopping.min_tokens
        self._banned = np.fromiter(banned, np.int64)
        early = {*banned, *vocabulary.end_ids, *stopping.token_ids}
        self._banned_early = np.fromiter(early, np.int64)

    def add(self, row: Logits) -> None:
        if len(self._biased):
            row[self._biased] += self._biases

    def banned(self, generated: int) -> Ids:
        return self._banned_early if generated < self._min_tokens else self._banned


def ban(row: Logits, tokens: Ids, *, is_masked: bool) -> None:
    """Rule tokens out, unless nothing else is left: a grammar outranks a ban."""
    if is_masked or len(tokens) == len(row):
        before = row[tokens]
        row[tokens] = -np.inf
        if row.max() == -np.inf:
            row[tokens] = before
    else:
        row[tokens] = -np.inf


class Luck(NamedTuple):
    """The part of a chain's state that does not follow from the tokens that it has accepted."""

    random: "np.random.Generator"
    # By their places in the chain.
    stages: dict[int, Stage]


class SamplerChain:
    """The stages that a request's parameters turn on, in its order, and then a random draw."""

    def __init__(
        self,
        sampling: Sampling,
        index: int,
        prompt: list[int],
        vocabulary: Vocabulary,
        native: NativeSamplers,
    ) -> None:
        self._is_greedy = sampling.temperature == 0
        self._seed = None if sampling.seed is None else [sampling.seed % 2**64, index]
        self._stages: list[Stage] = []
        self._stateful: list[StatefulStage] = []
        for spec in [*(STAGES[name] for name in dict.fromkeys(sampling.samplers)), MIROSTAT]:
            if spec.is_active(sampling) and (spec.affects_greedy or not self._is_greedy):
                text = [token for token in prompt if token >= 0] if spec.is_stateful else []
                seed = int(self._random.integers(2**31)) if spec.is_seeded else 0
                stage = spec.make(sampling, StageContext(text, vocabulary, native, seed))
                self._stages.append(stage)
                if spec.is_stateful:
                    self._stateful.append(cast(StatefulStage, stage))
        active = [
            name for name in dict.fromkeys(sampling.samplers) if STAGES[name].is_active(sampling)
        ]
        # These edit the row in place, so the stages that follow them can still run as one.
        self.penalties = None
        if active[:1] == ["penalties"]:
            self.penalties, active = cast(Penalties, self._stages[0]), active[1:]
        # Set if they can.
        self.nucleus = None if self._is_greedy else _fused(sampling, active)
        # The highest logit wins, whatever the others are.
        self.is_argmax = self._is_greedy and not self._stages
        # Set if the chain reads nothing of a penalised row but its top k.
        is_best = self._is_greedy and len(self._stages) == bool(self.penalties)
        self.top = BEST if is_best else self.nucleus
        self.is_stateful = bool(self._stateful)

    @cached_property
    def _random(self) -> "np.random.Generator":
        return np.random.default_rng(self._seed)

    def uniform(self) -> float:
        return self._random.random()

    def penalize(self, row: Logits) -> None:
        if self.penalties:
            self.penalties(Candidates(row))

    def sample(self, row: Logits) -> int:
        if self.nucleus:
            self.penalize(row)
            (token,) = self.nucleus.sample(row[None], [self.uniform()])
            if token == INVALID:
                raise InvalidLogitsError
            return token
        best = best_token(row)
        if self.is_argmax:
            return best
        return self.pick(self.narrow(row))

    def narrow(self, row: Logits) -> Candidates:
        """The distribution that is left after every stage."""
        candidates = Candidates(row)
        for stage in self._stages:
            candidates = stage(candidates)
        if self._is_greedy:
            return candidates.keep(candidates.logits.argmax(0, keepdims=True))
        return candidates

    def pick(self, candidates: Candidates) -> int:
        return candidates.token(0) if self._is_greedy else draw(candidates, self.uniform())

    def accept(self, token: int) -> None:
        for stage in self._stateful:
            stage.accept(token)

    def save(self) -> Luck:
        stages = enumerate(self._stages)
        return Luck(self._random, {at: s for at, s in stages if isinstance(s, Xtc | Mirostat)})

    def restore(self, luck: Luck) -> None:
        self._random = luck.random
        for at, stage in luck.stages.items():
            self._stages[at] = stage


def _fused(sampling: Sampling, active: list[SamplerName]) -> Nucleus | None:
    """These stages as one pass, if they can be. Top-p is needed: it fixes the order of the draw."""
    fits = active == [name for name in _FUSED_ORDER if name in active] and not sampling.mirostat
    if fits and "top_p" in active and "top_k" in active and sampling.top_k <= BLOCK:
        temperature = sampling.temperature if "temperature" in active else 1.0
        min_p = sampling.min_p if "min_p" in active else 0.0
        return Nucleus(temperature, sampling.top_k, sampling.top_p, min_p)
    return None


class Sampler:
    """Applies the logit bias, the grammar's mask and the bans, and then runs the chain."""

    def __init__(self, chain: SamplerChain, bias: LogitBias, constraint: Constraint | None) -> None:
        self.chain = chain
        self._bias = bias
        self.constraint = constraint
        # The reply's tokens, if the state depends on them. Native state cannot be copied out, so
        # after a pause they are accepted again.
        self.written = array("i")
        # No edit may lift a token from outside a shortlist, and a mask seldom leaves enough of one.
        only_lowers = bias.only_lowers and (not chain.penalties or chain.penalties.only_lowers)
        is_narrow = chain.top is not None and chain.top.top_k <= _LONGEST_SHORTLISTED
        self.takes_shortlist = is_narrow and only_lowers and constraint is None

    def sample(self, row: Logits, generated: int) -> int:
        """Edits `row`. End tokens are banned until `generated` reaches the request's minimum."""
        self._bias.add(row)
        if self.constraint and self.chain.is_argmax:
            best = best_token(row)
            # Checking one token is far cheaper than masking the vocabulary.
            if best not in self._bias.banned(generated) and self.constraint.allows([best]):
                return best
        self._rule_out(row, generated)
        return self.chain.sample(row)

    def sample_openly(self, row: Logits, generated: int) -> int:
        """Like `sample`, but leaves in `row` the logits that the token was drawn from."""
        self.restrict(row, generated)
        best_token(row)
        left = self.chain.narrow(row.copy())
        row.fill(-np.inf)
        row[slice(None) if left.ids is None else left.ids] = left.logits
        return self.chain.pick(left)

    def restrict(self, row: Logits, generated: int) -> None:
        """All that `sample` does before the chain, for a caller that runs the chain itself."""
        self._bias.add(row)
        self._rule_out(row, generated)

    def prepare(self) -> None:
        """Do what needs no logits, while the model computes them."""
        if self.constraint and not self.chain.is_argmax:
            self.constraint.prepare_mask()

    def _rule_out(self, row: Logits, generated: int) -> None:
        if self.constraint:
            self.constraint.mask(row)
        if len(banned := self._bias.banned(generated)):
            ban(row, banned, is_masked=self.constraint is not None)

    def accept(self, token: int) -> None:
        """Record a token of the reply, whether it was sampled or forced."""
        if self.constraint or self.chain.is_stateful:
            self.written.append(token)
            self.chain.accept(token)
        if self.constraint:
            self.constraint.accept(token)

    def save(self) -> tuple[Luck, "array[int]"]:
        return self.chain.save(), self.written

    def restore(self, saved: tuple[Luck, "array[int]"]) -> None:
        luck, written = saved
        self.chain.restore(luck)
        for token in written:
            self.accept(token)
