"""llama.cpp's samplers, as stages of the engine's."""

import ctypes
import weakref
from functools import lru_cache

import llama_cpp
import numpy as np

from app.core.sampling import Sampling
from app.engine.sampling.candidates import Candidates
from app.engine.sampling.sampler import NativeName
from app.llama.vocabulary import LlamaVocabulary

_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
# How many tokens Mirostat 1 uses to estimate the distribution's shape, as in its paper.
_MIROSTAT_SAMPLE = 100
# Further down a probability rounds to zero, which turns an entropy or a surprise into NaN.
_NONZERO_REACH = 70.0
# Low enough to lose to any other token, yet finite under any temperature and penalty.
_DRY_FLOOR = -1e12


class NativeStage:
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
        if array.selected >= 0:
            left = left[array.selected : array.selected + 1]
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
    def __init__(self, vocabulary: LlamaVocabulary, context: int) -> None:
        self._vocabulary = vocabulary
        self._context = context
        # Making a DRY sampler scans the vocabulary for each breaker; cloning one does not.
        self._dry = lru_cache(maxsize=8)(self._make_dry)

    def __call__(self, name: NativeName, sampling: Sampling, seed: int) -> NativeStage:
        s = sampling
        match name:
            case "dry":
                window = min(s.dry_penalty_last_n, self._context)
                return self._dry(
                    s.dry_multiplier,
                    s.dry_base,
                    s.dry_allowed_length,
                    self._context if window < 0 else window,
                    s.dry_sequence_breakers,
                ).clone()
            case "top_n_sigma":
                return NativeStage(llama_cpp.llama_sampler_init_top_n_sigma(s.top_n_sigma))
            case "typ_p":
                handle = llama_cpp.llama_sampler_init_typical(s.typical_p, 1)
            case "xtc":
                handle = llama_cpp.llama_sampler_init_xtc(
                    s.xtc_probability, s.xtc_threshold, 1, seed
                )
            case "mirostat" if s.mirostat == 1:
                handle = llama_cpp.llama_sampler_init_mirostat(
                    self._vocabulary.size, seed, s.mirostat_tau, s.mirostat_eta, _MIROSTAT_SAMPLE
                )
            case _:
                handle = llama_cpp.llama_sampler_init_mirostat_v2(
                    seed, s.mirostat_tau, s.mirostat_eta
                )
        return NativeStage(handle, _NONZERO_REACH)

    def _make_dry(
        self, multiplier: float, base: float, allowed: int, window: int, breakers: tuple[str, ...]
    ) -> _DryStage:
        texts = (ctypes.c_char_p * len(breakers))(*(each.encode() for each in breakers))
        return _DryStage(
            llama_cpp.llama_sampler_init_dry(
                self._vocabulary.handle, multiplier, base, allowed, window, texts, len(breakers)
            )
        )
