"""Chooses one sequence's tokens from its logits."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, Protocol

import numpy as np

from app.core.sampling import SamplerName, Sampling
from app.engine.runner import Logits
from app.engine.sampling import candidates as cuts
from app.engine.sampling.candidates import Candidates
from app.engine.sampling.penalties import Penalties
from app.engine.vocabulary import Vocabulary

Stage = Callable[[Candidates], Candidates]
NativeName = Literal["dry", "top_n_sigma", "typ_p", "xtc", "mirostat"]

# The others never change which token is best.
_AFFECT_GREEDY = ("penalties", "dry", "typ_p", "xtc")


class StatefulStage(Protocol):
    def __call__(self, candidates: Candidates) -> Candidates: ...

    def accept(self, token: int) -> None: ...


class NativeSamplers(Protocol):
    def __call__(self, name: NativeName, sampling: Sampling, seed: int) -> StatefulStage:
        """One of llama.cpp's samplers. Mirostat leaves a single candidate."""


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        choice: int,
        prompt: list[int],
        vocabulary: Vocabulary,
        native: NativeSamplers,
    ) -> None:
        self._sampling = sampling
        self._native = native
        self._is_greedy = sampling.temperature == 0
        self._seed = None if sampling.seed is None else [sampling.seed % 2**64, choice]
        self._listeners: list[StatefulStage] = []
        names = [name for name in dict.fromkeys(sampling.samplers) if self._is_active(name)]
        self._stages = [self._stage(name, prompt, vocabulary) for name in names]
        if sampling.mirostat and not self._is_greedy:
            self._stages.append(self._native_stage("mirostat"))
        # The highest logit wins, whatever the others are.
        self.is_argmax = self._is_greedy and not self._stages

    @cached_property
    def _random(self) -> "np.random.Generator":
        return np.random.default_rng(self._seed)

    def sample(self, row: Logits) -> int:
        best = cuts.best_token(row)
        if self.is_argmax:
            return best
        candidates = Candidates(row)
        for stage in self._stages:
            candidates = stage(candidates)
        if self._is_greedy:
            return candidates.token(int(candidates.logits.argmax()))
        return cuts.draw(candidates, self._random.random())

    def accept(self, token: int) -> None:
        for listener in self._listeners:
            listener.accept(token)

    def _is_active(self, name: SamplerName) -> bool:
        s = self._sampling
        if self._is_greedy and name not in _AFFECT_GREEDY:
            return False
        return {
            "penalties": (s.repeat_penalty, s.frequency_penalty, s.presence_penalty) != (1, 0, 0),
            "dry": s.dry_multiplier > 0,
            "temperature": s.temperature != 1,
            "top_n_sigma": s.top_n_sigma > 0,
            "top_k": s.top_k > 0,
            "tfs_z": s.tfs_z < 1,
            "typ_p": s.typical_p < 1,
            "top_p": s.top_p < 1,
            "min_p": s.min_p > 0,
            "xtc": s.xtc_probability > 0,
        }[name]

    def _stage(self, name: SamplerName, prompt: list[int], vocabulary: Vocabulary) -> Stage:
        s = self._sampling
        match name:
            case "temperature":
                return lambda candidates: cuts.temperature(candidates, s.temperature)
            case "top_k":
                return lambda candidates: cuts.top_k(candidates, s.top_k)
            case "top_p":
                return lambda candidates: cuts.top_p(candidates, s.top_p)
            case "min_p":
                return lambda candidates: cuts.min_p(candidates, s.min_p)
            case "tfs_z":
                return lambda candidates: cuts.tail_free(candidates, s.tfs_z)
            case "penalties":
                return self._listen(Penalties(s, _text_only(prompt), vocabulary.newline_id))
            case "dry":
                dry = self._native_stage(name)
                for token in _text_only(prompt):
                    dry.accept(token)
                return self._listen(dry)
            case _:
                return self._native_stage(name)

    def _native_stage(self, name: NativeName) -> StatefulStage:
        return self._native(name, self._sampling, int(self._random.integers(2**31)))

    def _listen(self, stage: StatefulStage) -> StatefulStage:
        self._listeners.append(stage)
        return stage


def _text_only(tokens: list[int]) -> list[int]:
    return [token for token in tokens if token >= 0]
