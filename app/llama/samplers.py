"""llama.cpp's samplers, as stages of the engine's."""

import ctypes
import weakref
from functools import lru_cache

import llama_cpp
import numpy as np

from app.core.sampling import Sampling
from app.engine.sampling.candidates import Candidates
from app.llama.vocabulary import LlamaVocabulary

_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
# Further down a probability rounds to zero, which turns an entropy or a surprise into NaN.
_NONZERO_REACH = 70.0
# Low enough to lose to any other token, yet finite under any temperature and penalty.
_DRY_FLOOR = -1e12


class NativeStage:
    """Owns one of llama.cpp's samplers, and applies it to candidates."""

    def __init__(self, handle: "llama_cpp.llama_sampler_p", reach: float = np.inf) -> None:
        self._handle = handle
        # It sees only the logits within this distance of the highest.
        self._reach = reach
        weakref.finalize(self, llama_cpp.llama_sampler_free, handle)

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._handle, token)

    def __call__(self, candidates: Candidates) -> Candidates:
        logits = candidates.logits
        within = np.flatnonzero(logits.max() - logits < self._reach)
        if len(within) < 2:
            return candidates.keep(within)
        candidates = candidates.keep(within)
        data = np.zeros(len(candidates.logits), _TOKEN_DATA)
        data["id"], data["logit"] = candidates.ids, candidates.logits
        array = llama_cpp.llama_token_data_array(
            data.ctypes.data_as(llama_cpp.llama_token_data_p), len(data), -1, False
        )
        llama_cpp.llama_sampler_apply(self._handle, ctypes.byref(array))
        # A sampler may drop the leading candidates by moving the pointer.
        start = (ctypes.addressof(array.data[0]) - data.ctypes.data) // data.itemsize
        left = data[start : start + array.size]
        return Candidates(left["logit"].copy(), left["id"])


class _DryStage(NativeStage):
    def clone(self) -> "_DryStage":
        return _DryStage(llama_cpp.llama_sampler_clone(self._handle))

    def __call__(self, candidates: Candidates) -> Candidates:
        """The penalty grows exponentially, and may overflow for every token that is left."""
        candidates = super().__call__(candidates)
        np.maximum(candidates.logits, _DRY_FLOOR, out=candidates.logits)
        return candidates


class LlamaSamplers:
    """The engine's `NativeSamplers`, for one model."""

    def __init__(self, vocabulary: LlamaVocabulary, context: int) -> None:
        self._vocabulary = vocabulary
        self._context = context
        # Making a DRY sampler scans the vocabulary for each breaker; cloning one does not.
        self._dry = lru_cache(maxsize=8)(self._make_dry)

    def make(self, name: str, *arguments: float) -> NativeStage:
        handle = getattr(llama_cpp, f"llama_sampler_init_{name}")(*arguments)
        # Top-n-sigma takes the deviation of all logits, and works with no probabilities.
        return NativeStage(handle, np.inf if name == "top_n_sigma" else _NONZERO_REACH)

    def dry(self, sampling: Sampling, prompt: list[int]) -> NativeStage:
        s = sampling
        window = min(s.dry_penalty_last_n, self._context)
        window = self._context if window < 0 else window
        stage = self._dry(
            s.dry_multiplier, s.dry_base, s.dry_allowed_length, window, s.dry_sequence_breakers
        ).clone()
        for token in prompt:
            stage.accept(token)
        return stage

    def _make_dry(
        self, multiplier: float, base: float, allowed: int, window: int, breakers: tuple[str, ...]
    ) -> _DryStage:
        texts = (ctypes.c_char_p * len(breakers))(*(each.encode() for each in breakers))
        return _DryStage(
            llama_cpp.llama_sampler_init_dry(
                self._vocabulary.handle, multiplier, base, allowed, window, texts, len(breakers)
            )
        )
